"""`caffelike diff`."""

import json
import re
from typing import Any

import click

from caffelike.cli.log_tools import read_logs, table_options
from caffelike.cli.options import (
    Decorator,
    at_least,
    json_option,
    repeatable_option,
    tolerance_option,
)
from caffelike.cli.outputs import overwrite_option, picture_option, spare, with_diffs_exit_codes
from caffelike.logs.tolerances import Tolerances

# Snapshots of 2014 end in their iteration, and our backups in a number.
_MODEL_NAME = re.compile(r"(\.caffemodel|\.h5|\.hdf5|_iter_\d+)(\.bak\d+)?$", re.IGNORECASE)
_PROTOTXT = re.compile(r"\.(proto?txt|pbtxt|proto|pt)(\.txt|\.bak\d*|\.orig)?$", re.IGNORECASE)
_EXIT_CODES = {"consistent": 0, "different": 1, "inconclusive": 5}


def _tolerance(flag: str, name: str, text: str, least: float = 0) -> Decorator:
    """Without a default of its own, so that `diff` sees whether the flag is given."""
    text += f"  [default: {getattr(Tolerances, name):g}]"
    return tolerance_option(flag, name, callback=at_least(least), help=text)


@click.command()
@click.argument("a")
@click.argument("b")
@repeatable_option(
    "--reference",
    "references",
    metavar="LOG",
    help="A run like A with another seed, which shows how far two seeds differ.",
)
@json_option
@picture_option("--plot", help="Also draw both runs.")
@_tolerance("--tolerance", "level", "The relative gap allowed between two seeds, beyond noise.")
@_tolerance("--sigmas", "sigmas", "How many standard errors of noise are allowed on top of that.")
@_tolerance("--pace", "pace", "How many times faster one seed may learn.", least=1)
@_tolerance(
    "--lockstep-tolerance",
    "lockstep",
    "The relative gap allowed between the losses of runs with one seed.",
)
@_tolerance("--rate-tolerance", "rate", "The relative gap allowed between learning rates.")
@_tolerance(
    "--weight-tolerance", "weights", "The relative distance allowed between two models' blobs."
)
@table_options
@overwrite_option
@with_diffs_exit_codes
def diff(
    a: str,
    b: str,
    references: tuple[str, ...],
    as_json: bool,
    plot: str | None,
    overwrite: bool,
    **limits: Any,
) -> int:
    """Say whether two logs or tables tell of the same training, two prototxts mean the same, or
    two models hold the same weights.

    The exit code is 0 if they are consistent, 1 if they differ, 2 on trouble, and 5 if two logs
    share too little to tell.
    """
    layout = {name: limits.pop(name) for name in ("columns", "epoch_size", "first_epoch")}
    given = {name: value for name, value in limits.items() if value is not None}
    tolerances = Tolerances(**given)
    kind, other_kind = _kind(a), _kind(b)
    is_for_logs = references or plot or given.keys() - {"weights"} or any(layout.values())
    if kind != other_kind:
        raise click.UsageError(f"give two files of one kind, not a {kind} and a {other_kind}")
    if kind == "model" and is_for_logs:
        raise click.UsageError("models take only --weight-tolerance and --json")
    if kind == "prototxt" and (is_for_logs or given):
        raise click.UsageError("prototxts take only --json")
    if kind == "log" and "weights" in given:
        raise click.UsageError("--weight-tolerance is for models; logs take --tolerance")
    from caffelike import logs
    from caffelike.logs import diff_report

    if kind == "log":
        first, second, *others = read_logs([a, b, *references], layout)
        runs = logs.compare(first, second, others, tolerances)
        if plot:
            spare([a, b, *references], [plot])
            logs.save_plot(logs.plot_comparison(runs), plot, overwrite=overwrite)
        text, data = diff_report.as_text(runs), diff_report.as_json(runs)
    elif kind == "model":
        weights = logs.compare_weights(a, b, tolerances.weights)
        text, data = weights.as_text(), weights.as_json()
    else:
        settings = logs.compare_prototxts(a, b)
        text, data = settings.as_text(), settings.as_json()
    click.echo(json.dumps(data, indent=2) if as_json else text.rstrip("\n"))
    return _EXIT_CODES[data["verdict"]]


def _kind(path: str) -> str:
    if re.search(r"\.solverstate(\.h5)?$", path):
        raise click.UsageError(f"{path} is a solver's state; give the .caffemodel of that snapshot")
    return "model" if _MODEL_NAME.search(path) else "prototxt" if _PROTOTXT.search(path) else "log"
