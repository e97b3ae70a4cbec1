"""Commands that look into a net on one batch: gradcheck and inspect."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.devices import computing, open_device
from caffelike.cli.net_options import net_options
from caffelike.cli.options import (
    batch_size_option,
    count_option,
    json_option,
    phase_option,
    repeatable_option,
    stacked,
    tolerance_option,
)
from caffelike.cli.outputs import overwrite_option, picture_option, say_wrote
from caffelike.errors import require
from caffelike.net_source import NetSource
from caffelike.progress import progress_bar
from caffelike.strings import json_text
from caffelike.tables import json_number, short_paths, table

if TYPE_CHECKING:
    from caffelike.experiments.gradcheck import BlobCheck
    from caffelike.experiments.probe import Probe
    from caffelike.experiments.responses import Response

_VERDICTS = {"ok": "ok", "caffe": "CAFFE", "wrong": "WRONG", "unchecked": "unchecked"}


_seed_option = click.option(
    "--seed", default=1, metavar="N", help="Seed the fillers, the crops and Dropout's masks."
)
_probe_options = stacked(batch_size_option, phase_option, _seed_option, json_option)


def _load(
    source: NetSource, device: str | None, *, is_copy: bool = False, **settings: Any
) -> "Probe":
    from caffelike.experiments.probe import load_probe

    chosen = open_device(device)
    if is_copy:  # The first net has given the warnings.
        glog.logger.setLevel("ERROR")
    return load_probe(source, chosen, **settings)


@click.command()
@count_option("--samples", default=10, help="How many values of each blob to check.")
@tolerance_option(
    "--tolerance", help="The largest relative error allowed. By default 1e-6, or 1e-3 on a GPU."
)
@_probe_options
@net_options("prototxt weights state gpu device")
def gradcheck(
    source: NetSource, samples: int, tolerance: float | None, as_json: bool, **settings: Any
) -> None:
    """Compare each layer's gradients with finite differences, in float64.

    CAFFE marks where Caffe's own gradient, which training follows, is not the true one. The exit
    code is 1 if any other gradient is wrong or cannot be checked.

    With --gpu, give each layer the same inputs on that GPU and on the CPU instead, and name those
    whose outputs or gradients differ.
    """
    gpu = None if source.device == "cpu" else source.device
    if tolerance is None:
        tolerance = 1e-3 if gpu else 1e-6
    from caffelike.experiments.device_check import DeviceCheck
    from caffelike.experiments.gradcheck import GradientCheck

    findings: list[BlobCheck] = []
    load: Callable[..., Probe] = partial(_load, source, **settings)
    check: DeviceCheck | GradientCheck
    with computing():
        if gpu:
            copy = partial(load, "cpu", is_copy=True)
            check = DeviceCheck(load(gpu), copy(), copy(double=True), tolerance)
        else:
            check = GradientCheck(load("cpu", double=True), samples, tolerance, settings["seed"])
        with progress_bar("Layers", len(check.steps)) as show:
            for done, step in enumerate(check.steps, start=1):
                findings += check.check(step)
                show(done)
    require(findings, f"{source.model}: no layer of it has a gradient")
    counts = Counter(finding.verdict for finding in findings)
    passed = not (counts["wrong"] or counts["unchecked"])
    if as_json:
        click.echo(json_text({"ok": passed, "gradients": list(map(asdict, findings))}, indent=2))
    elif gpu:
        _print_findings(findings, "Compared")
        vague = sum(bool(finding.vague) for finding in findings)
        click.echo(
            f"\nOf {len(findings)} outputs and gradients, {counts['ok'] - vague} agree with the "
            + (f"CPU's, and {vague} are too vague to tell." if vague else "CPU's.")
        )
        for verdict, title in ("wrong", f"Different on {gpu}"), ("unchecked", "Unchecked"):
            if layers := dict.fromkeys(f.layer for f in findings if f.verdict == verdict):
                click.echo(glog.one_line(f"{title}: {', '.join(layers)}"))
    else:
        _print_findings(findings, "Gradient for")
        click.echo(
            f"\nOf {len(findings)} gradients, {counts['ok']} agree, {counts['caffe']} are Caffe's "
            f"own and not the true ones, {counts['wrong']} are wrong"
            + (f", {counts['unchecked']} are unchecked." if counts["unchecked"] else ".")
        )
    if not passed:
        raise click.exceptions.Exit(1)


def _print_findings(findings: list["BlobCheck"], heading: str) -> None:
    rows = []
    for x in findings:
        verdict = _VERDICTS[x.verdict] + (f": {x.note}" if x.note else "")
        rows.append([x.layer, x.type, x.blob, x.error, x.samples, x.vague or None, verdict])
    titles = ["Layer", "Type", heading, "Error", "Values", "Vague", "Verdict"]
    click.echo("\n".join(table(titles, rows, ".1e")))


@click.command()
@repeatable_option("--model", "models", metavar="FILE", required=True, help="A net.")
@click.option("--weights", metavar="FILE", multiple=True, help="A .caffemodel for each --model.")
@repeatable_option("--type", "types", metavar="TYPE", help="Show only layers of this type.")
@picture_option("--output", "-o", default="inspect.png", help="The plot: .png, .svg or .pdf.")
@overwrite_option
@_probe_options
@net_options("state gpu device")
def inspect(
    source: NetSource,
    models: tuple[str, ...],
    types: tuple[str, ...],
    output: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Show the mean and standard deviation of each layer's response and gradient on a batch."""
    weights = source.weights
    if len(models) == 1:
        models *= len(weights) or 1
    if len(weights) not in (0, len(models)):
        raise click.UsageError("give one --weights for each --model, or none")
    from caffelike.check.summary import show_shape
    from caffelike.experiments.responses import measure, plot_responses
    from caffelike.logs.plot import save_plot

    names = list(weights if len(set(models)) < len(models) and weights else models)
    if len(set(names)) < len(names):
        raise click.UsageError("one net is given twice")
    nets = {}
    with computing():
        for at, (name, model) in enumerate(zip(names, models, strict=True)):
            one = replace(source, model=model, weights=weights[at : at + 1])
            nets[name] = measure(_load(one, source.device, **settings), types)
    labels = short_paths(names)
    figure = plot_responses({labels[name]: rows for name, rows in nets.items()})
    save_plot(figure, output, overwrite=overwrite)
    if as_json:
        click.echo(json.dumps({k: list(map(_as_json, rows)) for k, rows in nets.items()}, indent=2))
        return
    titles = ["Layer", "Type", "Top", "Shape", "Mean", "Std", "Gradient mean", "Gradient std"]
    for name, rows in nets.items():
        cells = [(*row[:3], show_shape(row.shape), *row[4:]) for row in rows]
        click.echo("\n".join([glog.one_line(name), *table(titles, cells, ".4g"), ""]))
    say_wrote(output)


def _as_json(row: "Response") -> dict[str, Any]:
    return {k: json_number(v) if isinstance(v, float) else v for k, v in row._asdict().items()}
