"""`caffelike diff`."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from caffelike.cli.gflags import Switch
from caffelike.cli.outputs import overwrite_option, picture_name, reporting_system_errors, spare
from caffelike.errors import CaffelikeError
from caffelike.logs.tolerances import Tolerances

# Snapshots of 2014 end in their iteration, and our backups in a number.
_MODEL_NAME = re.compile(r"(\.caffemodel|\.h5|\.hdf5|_iter_\d+)(\.bak\d+)?$", re.IGNORECASE)


class _TroubleError(CaffelikeError):
    """As in diff(1), 1 is kept for a difference."""

    exit_code = 2


def _tolerance(flag: str, name: str, text: str, least: float = 0) -> Callable[[Any], Any]:
    def check(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
        if value is not None and not least <= value < math.inf:
            raise click.BadParameter(f"give a number of {least:g} or more")
        return value

    default = getattr(Tolerances, name)
    return click.option(
        flag, name, type=float, metavar="X", callback=check, help=f"{text}  [default: {default:g}]"
    )


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--reference",
    "references",
    metavar="LOG",
    multiple=True,
    help="A run like A with another seed, to fit the band to. Repeatable.",
)
@click.option("--json", "as_json", cls=Switch, help="Report in JSON.")
@click.option("--plot", metavar="FILE", callback=picture_name, help="Also draw both runs.")
@_tolerance("--tolerance", "level", "The relative gap between two seeds' curves, noise apart.")
@_tolerance("--sigmas", "sigmas", "The standard errors of the curves' noise allowed on top.")
@_tolerance("--pace", "pace", "How many times faster one seed may learn.", least=1)
@_tolerance("--lockstep-tolerance", "lockstep", "The relative gap of losses in lockstep.")
@_tolerance("--rate-tolerance", "rate", "The relative gap between equal learning rates.")
@_tolerance("--weight-tolerance", "weights", "The relative distance between equal blobs.")
@overwrite_option
def diff(
    a: str,
    b: str,
    references: tuple[str, ...],
    as_json: bool,
    plot: str | None,
    overwrite: bool,
    **limits: float | None,
) -> int:
    """Say whether two logs tell of the same training, or two models hold the same weights.

    The exit code is 0 if they are consistent, 1 if they differ, and 2 on trouble.
    """
    given = {name: value for name, value in limits.items() if value is not None}
    tolerances = replace(Tolerances(), **given)
    are_models = {bool(_MODEL_NAME.search(path)) for path in (a, b)}
    if len(are_models) > 1:
        raise click.UsageError("give two logs or two .caffemodel files, not one of each")
    if True in are_models and (references or plot or given.keys() - {"weights"}):
        raise click.UsageError("models take only --weight-tolerance and --json")
    if False in are_models and "weights" in given:
        raise click.UsageError("--weight-tolerance is for models; logs take --tolerance")
    try:
        if True in are_models:
            consistent, text, data = _models(a, b, tolerances)
        else:
            consistent, text, data = _logs([a, b, *references], tolerances, plot, overwrite)
        with reporting_system_errors():
            click.echo(json.dumps(data, indent=2) if as_json else text.rstrip("\n"))
    except CaffelikeError as error:
        raise _TroubleError(str(error)) from None
    return 0 if consistent else 1


def _models(a: str, b: str, tolerances: Tolerances) -> tuple[bool, str, dict[str, Any]]:
    from caffelike.logs.weights import compare_weights

    result = compare_weights(a, b, tolerances.weights)
    return result.consistent, result.as_text(), result.as_json()


def _logs(
    paths: list[str], tolerances: Tolerances, picture: str | None, overwrite: bool
) -> tuple[bool, str, dict[str, Any]]:
    from caffelike.logs import compare, read_log, report

    a, b, *references = map(read_log, paths)
    result = compare(a, b, references, tolerances)
    if picture:
        from caffelike.logs import plot_comparison, save_plot

        spare(paths, [picture])
        save_plot(plot_comparison(result), picture, overwrite=overwrite)
    return result.consistent, report.as_text(result), report.as_json(result)
