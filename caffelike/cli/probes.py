"""Commands that look into a net on one batch: gradcheck and inspect."""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options
from caffelike.cli.gflags import Switch
from caffelike.cli.options import PHASE, model_option, path_map_option, state_options
from caffelike.cli.outputs import overwrite_option, picture_name
from caffelike.cli.progress import progress_bar
from caffelike.cli.run import plugin_option, python_path_option
from caffelike.errors import require
from caffelike.tables import aligned
from caffelike.logs.wording import json_number
from caffelike.strings import json_text

if TYPE_CHECKING:
    from caffelike.experiments.gradcheck import Finding
    from caffelike.experiments.probe import Probe
    from caffelike.experiments.responses import Response

_VERDICTS = {"ok": "ok", "caffe": "CAFFE", "wrong": "WRONG", "unchecked": "unchecked"}


def _probe_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--json", "as_json", cls=Switch, help="Print JSON in place of the table."),
        python_path_option,
        plugin_option,
        path_map_option,
        click.option(
            "--seed",
            default=1,
            metavar="N",
            help="Seed the fillers, the crops and Dropout's masks.",
        ),
        state_options,
        click.option(
            "--phase", type=PHASE, default="TRAIN", show_default=True, help="The net's phase."
        ),
        click.option(
            "--batch-size",
            type=click.IntRange(1, 2**31 - 1),
            metavar="N",
            help="Use this batch size in place of the net's own.",
        ),
    ):
        command = option(command)
    return command


def _load(
    model: str,
    weights: str | None,
    device: str,
    *,
    double: bool = False,
    is_copy: bool = False,
    stage: str,
    **settings: Any,
) -> "Probe":
    import torch

    from caffelike.devices import demand_device
    from caffelike.experiments.probe import load_probe

    glog.logger.setLevel("ERROR" if is_copy else "WARNING")
    require(demand_device(device).type != "meta", f"--device {device} cannot compute")
    return load_probe(
        model,
        weights,
        stages=stage.split(","),
        device=demand_device(device),
        dtype=torch.float64 if double else torch.float32,
        **settings,
    )


@click.command()
@model_option
@click.option("--weights", metavar="FILE", help="A .caffemodel. By default, the fillers' values.")
@click.option(
    "--samples",
    type=click.IntRange(min=1),
    default=10,
    show_default=True,
    help="How many values of each blob to check.",
)
@click.option(
    "--tolerance",
    type=float,
    help="The largest relative error allowed. By default 1e-6, or 1e-3 on a GPU.",
)
@_probe_options
@device_options
def gradcheck(
    model: str,
    weights: str | None,
    samples: int,
    tolerance: float | None,
    as_json: bool,
    device_name: str | None,
    **settings: Any,
) -> None:
    """Compare each layer's gradients with finite differences, in float64.

    CAFFE marks where Caffe's own gradient, which training follows, is not the true one. The exit
    code is 1 if any other gradient is wrong or cannot be checked.

    With --gpu, give each layer the same inputs on that GPU and on the CPU instead, and name those
    whose outputs or gradients differ.
    """
    gpu = None if device_name == "cpu" else device_name
    if tolerance is None:
        tolerance = 1e-3 if gpu else 1e-6
    if not 0 <= tolerance < math.inf:
        raise click.BadParameter("give a number of 0 or more", param_hint="--tolerance")
    from caffelike.experiments.device_check import DeviceCheck
    from caffelike.experiments.gradcheck import GradientCheck

    findings: list[Finding] = []
    load: Callable[..., Probe] = partial(_load, model, weights, **settings)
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
    require(findings, f"{model}: no layer of it has a gradient")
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


def _print_findings(findings: list["Finding"], heading: str) -> None:
    rows = [["Layer", "Type", heading, "Error", "Values", "Vague", "Verdict"]]
    for found in findings:
        error = "" if found.error is None else f"{found.error:.1e}"
        verdict = _VERDICTS[found.verdict] + (f": {found.note}" if found.note else "")
        counts = str(found.samples), str(found.vague or "")
        rows.append([found.layer, found.type, found.blob, error, *counts, verdict])
    click.echo("\n".join(aligned(rows, "<<<>>><")))


@click.command()
@click.option(
    "--model", "models", metavar="FILE", multiple=True, required=True, help="A net. Repeatable."
)
@click.option("--weights", metavar="FILE", multiple=True, help="A .caffemodel for each --model.")
@click.option(
    "--type",
    "types",
    metavar="TYPE",
    multiple=True,
    help="Show only layers of this type. Repeatable.",
)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    default="inspect.png",
    show_default=True,
    callback=picture_name,
    help="The plot: a .png, .svg or .pdf file.",
)
@overwrite_option
@_probe_options
@device_options
def inspect(
    models: tuple[str, ...],
    weights: tuple[str, ...],
    types: tuple[str, ...],
    output: str,
    overwrite: bool,
    as_json: bool,
    device_name: str | None,
    **settings: Any,
) -> None:
    """Show the mean and standard deviation of each layer's response and gradient on a batch."""
    if len(models) == 1:
        models *= len(weights) or 1
    if len(weights) not in (0, len(models)):
        raise click.UsageError("give one --weights for each --model, or none")
    from caffelike.experiments.responses import measure, plot_responses
    from caffelike.experiments.sweep.labels import short_paths
    from caffelike.logs.plot import save_plot

    names = list(weights if len(set(models)) < len(models) and weights else models)
    if len(set(names)) < len(names):
        raise click.UsageError("one net is given twice")
    nets = {}
    with computing():
        for name, model, file in zip(names, models, weights or [None] * len(names), strict=True):
            probe = _load(model, file, device_name or "cpu", **settings)
            nets[name] = measure(probe, types)
    labels = short_paths(names)
    figure = plot_responses({labels[name]: rows for name, rows in nets.items()})
    save_plot(figure, output, overwrite=overwrite)
    if as_json:
        click.echo(json.dumps({k: list(map(_as_json, rows)) for k, rows in nets.items()}, indent=2))
        return
    for name, rows in nets.items():
        click.echo("\n".join([glog.one_line(name), *_table(rows), ""]))
    click.echo(f"Wrote {click.format_filename(output)}")


def _as_json(row: "Response") -> dict[str, Any]:
    return {k: json_number(v) if isinstance(v, float) else v for k, v in asdict(row).items()}


def _table(responses: list["Response"]) -> list[str]:
    from caffelike.check.summary import show_shape

    rows = [["Layer", "Type", "Top", "Shape", "Mean", "Std", "Gradient mean", "Gradient std"]]
    for row in responses:
        numbers = row.mean, row.std, row.gradient_mean, row.gradient_std
        shown = ["" if number is None else f"{number:.4g}" for number in numbers]
        rows.append([row.layer, row.type, row.top, show_shape(row.shape), *shown])
    return list(aligned(rows, "<<<<>>>>"))
