"""Pictures of training curves."""

import io
import os
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from caffelike.errors import require, require_choice
from caffelike.files import write_whole
from caffelike.logs.curves import Curve, Curves, Floats
from caffelike.logs.diff_report import LogComparison
from caffelike.logs.parsed import Log, blob_of
from caffelike.tables import brief, printable, short_paths

FORMATS = ("png", "svg", "pdf")
_KINDS = ("loss", "accuracy", "other", "rate")
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_MOST_POINTS, _MOST_PANELS, _MOST_HOLES = 4000, 9, 20
# Beyond this, matplotlib's arithmetic on an axis overflows. Float32 ends before it.
_LARGEST = 1e39


@contextmanager
def _plain_text() -> Iterator[None]:
    """Names from logs are drawn as they are, and a glyph that the font lacks is no fault."""
    with matplotlib.rc_context({"text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def plot_text(text: str, longest: int = 70) -> str:
    """Matplotlib would read what stands between dollars as a formula."""
    return brief(printable(text), longest).replace("$", r"\$")


def plot_logs(
    logs: Sequence[Log],
    labels: Sequence[str] | None = None,
    *,
    x: Literal["iterations", "time"] = "iterations",
    smooth: int | None = None,
    log_scale: bool | None = None,
    title: str = "",
    underlay: bool | None = None,
) -> Figure:
    """A panel for each quantity, and a colour for each log.

    `smooth` is the number of displays in the running mean of train curves. By default it, and
    `log_scale` for the losses, follow from the data. With `underlay`, by default for two logs, the
    first is drawn wider, so that it still shows under an equal one.
    """
    require_choice("x", x, ("iterations", "time"))
    labels = labels or _short_names(logs)
    require(len(labels) == len(logs), f"there are {len(logs)} logs, but {len(labels)} labels")
    runs = [Curves(log) for log in logs]
    for curves in runs:
        path, drawn = curves.log.path, [c for lines in _panels([curves]).values() for _, c in lines]
        require(
            any(curve.kind != "rate" for curve in drawn), f"{path}: it has no loss or test line"
        )
        is_timed = any(np.isfinite(curve.seconds).any() for curve in drawn)
        require(is_timed or x != "time", f"{path}: it has no time stamps, so plot it by iterations")
    panels = _panels(runs)
    longest = max(np.nan_to_num(c.seconds).max() for lines in panels.values() for _, c in lines)
    unit, seconds = next(unit for unit in _TIME_UNITS if longest >= 3 * unit[1] or unit[1] == 1)
    colours, underlay = _colours(len(runs)), len(runs) == 2 if underlay is None else underlay
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows, legend_columns = -(-len(panels) // columns), min(len(runs), columns)
    height = 3.6 * rows + 0.25 * -(-len(runs) // legend_columns) + 0.4 * bool(title)
    with _plain_text():
        figure = Figure(figsize=(max(5 * columns, 7), height), layout="constrained")
        first = None
        for number, (name, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, sharex=first)
            first = first or axes
            window = _window([curve for _, curve in lines], smooth)
            for run, curve in lines:
                width = 2.8 if run == 0 and underlay else 1.3
                xs = curve.seconds / seconds if x == "time" else curve.iteration.astype(float)
                _draw(axes, xs, curve, window, colours[run], width)
            smoothings = {run: _smoothing(curve, runs[run], window) for run, curve in lines}
            _label_smoothing(axes, smoothings, colours)
            _set_scale(axes, [curve for _, curve in lines], log_scale)
            axes.set(title=plot_text(name, 50), xlabel=unit if x == "time" else "iteration")
            axes.grid(alpha=0.3)
            axes.locator_params("x", nbins=5)
        keys = [Line2D([], [], color=colour, linewidth=2) for colour in colours]
        figure.legend(
            keys,
            list(map(plot_text, labels)),
            loc="outside lower center",
            ncols=legend_columns,
            frameon=False,
        )
        if title:
            figure.suptitle(textwrap.fill(plot_text(title, 160), max(45 * columns, 65)))
    return figure


def plot_comparison(result: LogComparison) -> Figure:
    """Both runs, with the windows outside the band shaded and the first difference marked."""
    logs = [result.a, result.b, *result.references]
    roles = ["A", "B", *["reference"] * len(result.references)]
    title = ": ".join(filter(None, [result.verdict.capitalize(), result.cause or result.reason]))
    labels = [f"{role}: {name}" for role, name in zip(roles, _short_names(logs), strict=True)]
    figure = plot_logs(logs, labels, title=title, underlay=True)
    runs = [Curves(log) for log in logs]
    windows = {(pair.a.phase, pair.a.net, pair.a.name): pair.windows for pair in result.curves}
    for axes, lines in zip(figure.axes, _panels(runs).values(), strict=True):
        run, curve = lines[0]
        is_compared = run == 0 and (curve.phase == "test" or curve is runs[0].loss)
        for window in windows.get((curve.phase, curve.net, curve.name), []) if is_compared else []:
            if window.deviation > 1:
                axes.axvspan(window.first, window.last, color="mistyrose", zorder=0)
        if result.first_iteration is not None:
            axes.axvline(result.first_iteration, color="firebrick", linestyle="--", linewidth=1)
    return figure


def save_plot(figure: Figure, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """The ending gives the format. A file in the way becomes a numbered backup."""
    path = os.fspath(path)
    kind = os.path.splitext(path)[1].removeprefix(".").lower()
    require(kind in FORMATS, f"{path}: a picture's name must end in .png, .svg or .pdf")
    write_whole({path: [rendered(figure, kind, dpi=110)]}, overwrite=overwrite)


def rendered(figure: Figure, kind: str = "png", dpi: int = 100) -> bytes:
    with _plain_text():
        figure.savefig(picture := io.BytesIO(), format=kind, dpi=dpi)
    return picture.getvalue()


def _short_names(logs: Sequence[Log]) -> list[str]:
    names = short_paths(list({log.path for log in logs}))
    return [names[log.path] for log in logs]


def _colours(count: int) -> list[ColorType]:
    if count <= 10:
        return [matplotlib.colormaps["tab10"](index) for index in range(count)]
    return [matplotlib.colormaps["turbo"](index / (count - 1)) for index in range(count)]


def _panels(runs: list[Curves]) -> dict[str, list[tuple[int, Curve]]]:
    """Curves by title, each with the number of its run. The least useful are left out."""
    panels: dict[str, list[tuple[int, Curve]]] = {}
    for kind in _KINDS:
        for run, curves in enumerate(runs):
            for curve in (curves.loss, *curves.tests, *curves.other_train_outputs, curves.rate):
                if curve.kind == kind and len(curve) and blob_of(curve.name) == curve.name:
                    panels.setdefault(_panel_title(curve, curves), []).append((run, curve))
    by_priority = sorted(panels, key=lambda title: _priority(*panels[title][0], runs))
    return {title: lines for title, lines in panels.items() if title in by_priority[:_MOST_PANELS]}


def _panel_title(curve: Curve, curves: Curves) -> str:
    if curve.kind == "rate":
        return "learning rate"
    is_named_loss = (curve.phase, curve.name) == ("train", "loss")
    if is_named_loss and curve is not curves.loss and len(curves.loss):
        return "train loss (the output)"
    # Runs name their one accuracy in many ways, and should still share a panel.
    peers = (*curves.tests, *curves.train_outputs)
    alike = [c for c in peers if (c.phase, c.net, c.kind) == (curve.phase, curve.net, curve.kind)]
    is_plain = curve.kind != "other" and re.fullmatch(r"(?i)acc\w*|score_\d|loss", curve.name)
    return curve.title_for(curve.kind) if len(alike) == 1 and is_plain else curve.title


def _priority(run: int, curve: Curve, runs: list[Curves]) -> tuple[bool, ...]:
    is_basic = curve is runs[run].loss or curve.kind == "rate"
    return not is_basic, curve.kind == "other", curve.phase == "train", curve.kind == "loss"


def _window(curves: list[Curve], smooth: int | None) -> int:
    """One for the whole panel, since a smoother line looks like a steadier run."""
    if curves[0].phase == "test" or curves[0].kind == "rate":
        return 1
    return min(map(len, curves)) // 50 | 1 if smooth is None else smooth


def _smoothing(curve: Curve, curves: Curves, window: int) -> str:
    step = np.median(np.diff(curve.iteration)) if len(curve) > 1 else 0
    parts = [f"mean of {window} displays at display {step:g}"] if window > 1 else []
    if curve is curves.loss and (curves.average_loss or 1) > 1:
        parts.append(f"average_loss {curves.average_loss}")
    return "; ".join(parts) or "not smoothed"


def _label_smoothing(axes: Axes, smoothings: dict[int, str], colours: list[ColorType]) -> None:
    if len(set(smoothings.values())) > 1:
        keys = [Line2D([], [], color=colours[run], label=text) for run, text in smoothings.items()]
        axes.legend(handles=keys, fontsize="x-small", loc="upper right")


def _draw(
    axes: Axes, x: Floats, curve: Curve, smooth: int, colour: ColorType, width: float
) -> None:
    finite = np.abs(curve.value) < _LARGEST
    y = np.where(finite, curve.value, np.nan)
    # The line breaks where part of the log is cut out.
    steps = np.diff(curve.iteration)
    holes = np.flatnonzero(steps > 10 * np.median(steps if len(steps) else 0)) + 1
    holes = holes[:_MOST_HOLES]
    for xs, ys in zip(np.split(x, holes), np.split(y, holes), strict=True):
        if smooth > 1:
            axes.plot(*_thinned(xs, ys), color=colour, alpha=0.2, linewidth=0.7)
            ys = running_mean(ys, smooth)
        marker = "o" if len(curve) <= 30 or len(xs) == 1 else ""
        axes.plot(*_thinned(xs, ys), color=colour, linewidth=width, marker=marker, markersize=3)
    if not finite.all():
        place = axes.get_xaxis_transform()
        at = x[np.argmin(finite)]
        axes.plot([at], [0.96], color=colour, marker="x", transform=place)
        axes.text(
            at, 0.96, f"  {curve.value[~finite][0]:g}", color=colour, va="center", transform=place
        )


def running_mean(values: Floats, window: int) -> Floats:
    """Centred, and narrower towards the ends, so that it neither lags nor moves the start."""
    index = np.arange(len(values))
    room = np.minimum(index, index[::-1] + window // 4)
    start = index - np.minimum(window // 2, room)
    stop = np.minimum(index + np.minimum((window - 1) // 2, room) + 1, len(values))
    sums, counts = (np.append(0, np.nancumsum(v)) for v in (values, np.isfinite(values)))
    means = (sums[stop] - sums[start]) / np.maximum(counts[stop] - counts[start], 1)
    return np.where(np.isnan(values), np.nan, means)


def _thinned(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The lowest and highest point of each few, which draw the same picture."""
    size = 2 * len(x) // _MOST_POINTS
    if size < 3:
        return x, y
    groups = np.resize(y, (len(y) // size, size))
    starts = np.arange(len(groups)) * size
    ends = [0, len(y) - 1]
    kept = np.unique(np.r_[starts + groups.argmin(axis=1), starts + groups.argmax(axis=1), ends])
    return x[kept], y[kept]


def _set_scale(axes: Axes, curves: list[Curve], log_scale: bool | None) -> None:
    values = np.concatenate([curve.value for curve in curves])
    positive = values[(values > 0) & (values < _LARGEST)]
    if len(positive) < 2 or (values < 0).any():
        return
    low, high = np.quantile(positive, 0.1), positive.max()
    if curves[0].kind == "loss" and (high > 15 * low if log_scale is None else log_scale):
        axes.set_yscale("log", nonpositive="mask")
    elif curves[0].kind == "rate" and high > 50 * np.quantile(positive, 0.2):
        axes.set_yscale("log", nonpositive="mask")  # Or the later steps would look alike.
