"""Commands that read logs."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import click

from caffelike import glog
from caffelike.cli.gflags import Switch
from caffelike.cli.options import integer_in, repeatable_option, split_pairs, stacked
from caffelike.cli.outputs import overwrite_option, picture_option, say_wrote, spare, write_into
from caffelike.errors import did_you_mean, require

if TYPE_CHECKING:
    from caffelike.logs.parsed import Log


def _size(context: click.Context, option: click.Parameter, size: float | None) -> float | None:
    if size is not None and not 1 <= size <= 1e9:
        raise click.BadParameter("give a number from 1 to 1e9")
    return size


# The command gets the keywords of `read_log`.
table_options = stacked(
    repeatable_option(
        "--column",
        "columns",
        metavar="USUAL=OWN",
        callback=lambda *flag: dict(split_pairs(*flag)),
        help="Read a table's column OWN as iteration, epoch, loss, lr, val_acc...",
    ),
    click.option(
        "--epoch-size", type=float, metavar="N", callback=_size, help="Iterations in an epoch."
    ),
    click.option(
        "--first-epoch", type=click.IntRange(0, 1), help="The number of a table's first epoch."
    ),
)


def read_logs(paths: Sequence[str], layout: dict[str, Any]) -> list["Log"]:
    from caffelike.logs import read_log

    logs = [read_log(path, **layout) for path in paths]
    _require_used(logs, layout)
    return logs


def _require_used(logs: Sequence["Log"], layout: dict[str, Any]) -> None:
    headings = [heading for log in logs for heading in log.columns]
    for own in layout["columns"].values():
        require(own in headings, f"--column: no table has {own!r}{did_you_mean(own, headings)}")
    is_given = layout["epoch_size"] or layout["first_epoch"] is not None
    require(headings or not is_given, "--epoch-size and --first-epoch are for tables, not logs")


def _delimiter(context: click.Context, option: click.Parameter, value: str) -> str:
    value = value.replace(r"\t", "\t")
    if len(value) != 1 or value.isalnum() or value in '.+-"\r\n' or "\ud800" <= value <= "\udfff":
        raise click.BadParameter("give one character that no number holds, such as ';' or '\\t'")
    return value


@click.command("parse-log")
@click.argument("log")
@click.argument("folder", metavar="DIR")
@click.option(
    "--delimiter", default=",", callback=_delimiter, help="The character between the CSV columns."
)
@click.option("--json", "as_json", cls=Switch, help="Write LOG.json in place of the CSV files.")
@click.option("--prototxt", cls=Switch, help="Also write the solver and nets that the log shows.")
@click.option("--verbose", cls=Switch, help="Name the files written.")
@table_options
@overwrite_option
def parse_log(
    log: str,
    folder: str,
    delimiter: str,
    as_json: bool,
    prototxt: bool,
    verbose: bool,
    overwrite: bool,
    **layout: Any,
) -> None:
    """Write a log's displays and tests into DIR, as the CSV files LOG.train and LOG.test."""
    from caffelike.logs import export
    from caffelike.logs.columns import Layout
    from caffelike.logs.reading import Reader

    if as_json and delimiter != ",":
        raise click.UsageError("--delimiter is for CSV, so it does not go with --json")
    reader = Reader(log, Layout(**layout))
    stem = os.path.join(folder, os.path.basename(os.path.abspath(log)))
    with tempfile.TemporaryFile() as train_file, tempfile.TemporaryFile() as test_file:
        train, test = export.Spool(train_file), export.Spool(test_file)
        for train_part, test_part in reader:
            train.add(train_part)
            test.add(test_part)
        found = reader.log
        _require_used([found], layout)
        _warn(log, found.warnings)
        _warn(log, [] if train.parts or test.parts else ["it has no loss or test line"])
        _warn(log, (f"a run failed: {run.failure}" for run in found.runs if run.failure))
        files: export.Files = {f"{stem}.json": export.json_chunks(found, train, test)}
        if not as_json:
            tables = {"train": train, "test": test}
            files = {f"{stem}.{end}": export.csv_chunks(t, delimiter) for end, t in tables.items()}
        if prototxt:
            echoes, gaps = export.prototxt_files(found.runs, stem)
            _warn(log, gaps if echoes else ["it shows no solver or net"])
            files |= echoes
        spare([log], files)
        write_into(folder, files, overwrite)
    if verbose:
        say_wrote(*files)


@click.command()
@click.argument("paths", metavar="LOG...", nargs=-1, required=True)
@picture_option("--output", "-o", default="plot.png", help="A .png, .svg or .pdf file.")
@click.option(
    "--x",
    type=click.Choice(["iterations", "time"]),
    default="iterations",
    help="What the horizontal axis shows.",
)
@click.option(
    "--smooth",
    type=integer_in(0, 10**9),
    metavar="N",
    help="Average train curves over N displays; 1 for none. By default, a fiftieth of the run.",
)
@click.option(
    "--scale",
    type=click.Choice(["linear", "log"]),
    help="The scale of the loss axis. By default, the losses' range decides.",
)
@repeatable_option("--label", "labels", help="A name for each log in turn.")
@click.option("--title", default="", show_default=False, help="The picture's title.")
@table_options
@overwrite_option
def plot(
    paths: tuple[str, ...],
    output: str,
    x: Literal["iterations", "time"],
    smooth: int | None,
    scale: str | None,
    labels: tuple[str, ...],
    title: str,
    overwrite: bool,
    **layout: Any,
) -> None:
    """Draw the losses, accuracies and learning rates of one or more runs."""
    from caffelike.logs import plot_logs, save_plot

    spare(paths, [output])
    logs = read_logs(paths, layout)
    for log in logs:
        _warn(log.path, log.warnings)
    log_scale = None if scale is None else scale == "log"
    figure = plot_logs(logs, labels, x=x, smooth=smooth, log_scale=log_scale, title=title)
    save_plot(figure, output, overwrite=overwrite)
    say_wrote(output)


def _warn(log: str, warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        glog.warn(f"{log}: {warning}")
