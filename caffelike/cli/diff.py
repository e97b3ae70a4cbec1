"""`caffelike diff`."""

import json
import re
from typing import TYPE_CHECKING, Any

import click

from caffelike.cli.log_tools import read_logs, table_options
from caffelike.cli.options import (
    Decorator,
    at_least,
    json_option,
    refuse_flags,
    repeatable_option,
    tolerance_option,
)
from caffelike.cli.outputs import overwrite_option, picture_option, spare, with_diffs_exit_codes
from caffelike.errors import require
from caffelike.logs.tolerances import Tolerances

if TYPE_CHECKING:
    from caffelike.logs import Log

# Snapshots of 2014 end in their iteration, and our backups in a number.
_MODEL_NAME = re.compile(r"(\.caffemodel|\.h5|\.hdf5|_iter_\d+)(\.bak\d+)?$", re.IGNORECASE)
_PROTOTXT = re.compile(r"\.(proto?txt|pbtxt|proto|pt)(\.txt|\.bak\d*|\.orig)?$", re.IGNORECASE)
_EXIT_CODES = {"consistent": 0, "different": 1, "inconclusive": 5}


def _tolerance(flag: str, name: str, text: str, least: float = 0) -> Decorator:
    default = getattr(Tolerances, name)
    return tolerance_option(flag, name, default=default, callback=at_least(least), help=text)


def _run_option(side: str) -> Decorator:
    text = f"Take this run of the log {side.upper()}, counted from 1, in place of the last."
    return click.option(f"--run-{side}", type=click.IntRange(1), metavar="N", help=text)


@click.command()
@click.argument("a")
@click.argument("b")
@repeatable_option(
    "--reference",
    "references",
    metavar="LOG",
    help="A run like A with another seed, which shows how far two seeds differ.",
)
@_run_option("a")
@_run_option("b")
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
    run_a: int | None,
    run_b: int | None,
    as_json: bool,
    plot: str | None,
    overwrite: bool,
    **limits: Any,
) -> int:
    """Say whether two logs or tables tell of the same training, two prototxts mean the same, or
    two models hold the same weights. A log and a prototxt are compared by their settings.

    The exit code is 0 if they are consistent, 1 if they differ, 2 on trouble, and 5 if two logs
    share too little to tell.
    """
    kinds = _kind(a), _kind(b)
    kind = "prototxt" if set(kinds) == {"log", "prototxt"} else kinds[0]
    if "model" in kinds and kinds[0] != kinds[1]:
        raise click.UsageError(f"give two files of one kind, not a {kinds[0]} and a {kinds[1]}")
    for name, own in zip(("run_a", "run_b"), kinds, strict=True):
        refuse_flags([] if own == "log" else [name], f"is for a log, not a {own}")
    for_logs = {"references", "plot", *limits} - {"weights"}
    refuse_flags([] if kind == "log" else for_logs, f"is for two logs, not a {kind}")
    refuse_flags([] if kind == "model" else ["weights"], f"is for models, not a {kind}")
    layout = {name: limits.pop(name) for name in ("columns", "epoch_size", "first_epoch")}
    tolerances = Tolerances(**limits)
    from caffelike import logs

    result: Any
    if kind == "log":
        first, second, *others = read_logs([a, b, *references], layout)
        result = logs.compare(_chosen(first, run_a), _chosen(second, run_b), others, tolerances)
    elif kind == "model":
        result = logs.compare_weights(a, b, tolerances.weights)
    else:
        x, y = (
            _chosen(logs.read_log(path), run, needs_rows=False) if _kind(path) == "log" else path
            for path, run in ((a, run_a), (b, run_b))
        )
        result = logs.compare_prototxts(x, y)
    if plot:
        spare([a, b, *references], [plot])
        logs.save_plot(logs.plot_comparison(result), plot, overwrite=overwrite)
    data = result.as_json()
    click.echo(json.dumps(data, indent=2) if as_json else result.as_text().rstrip("\n"))
    return _EXIT_CODES[data["verdict"]]


def _chosen(log: "Log", run: int | None, *, needs_rows: bool = True) -> "Log":
    if run is None:
        return log
    log = log.up_to_run(run)
    has_rows = run - 1 in log.train.run or run - 1 in log.test.run
    require(has_rows or not needs_rows, f"{log.path}: run {run} shows no loss or test result")
    return log


def _kind(path: str) -> str:
    if re.search(r"\.solverstate(\.h5)?$", path):
        raise click.UsageError(f"{path} is a solver's state; give the .caffemodel of that snapshot")
    return "model" if _MODEL_NAME.search(path) else "prototxt" if _PROTOTXT.search(path) else "log"
