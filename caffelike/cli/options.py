"""Flags that several commands share."""

import re
from collections.abc import Callable
from contextlib import suppress

import click

from caffelike.errors import error_context, require
from caffelike.files import expand_home
from caffelike.paths import Paths
from caffelike.strings import for_message

_LARGEST_FLOAT32 = 3.4028235e38


def split_pairs(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[tuple[str, str]]:
    pairs = [value.partition("=") for value in values]
    for left, equals, _ in pairs:
        if not (left and equals):
            raise click.BadParameter(f"{left!r} is not of the form {option.metavar}")
    return [(left, right) for left, _, right in pairs]


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not abs(value) <= _LARGEST_FLOAT32:
        raise click.BadParameter("give a finite number")
    return value


def finite_mean(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    with suppress(ValueError):  # It names a file.
        for number in list(map(float, (value or "").split(","))):
            finite(context, option, number)
    return value


class _PathMapping(click.types.StringParamType):
    envvar_list_splitter = ";"  # An old path may hold spaces, or a drive's colon.


PATH_MAP_VARIABLE = "CAFFELIKE_PATH_MAP"

path_map_option = click.option(
    "--path-map",
    "paths",
    metavar="OLD=NEW",
    type=_PathMapping(),
    multiple=True,
    envvar=PATH_MAP_VARIABLE,
    show_envvar=True,
    callback=lambda *flag: Paths({old: expand_home(new) for old, new in split_pairs(*flag)}),
    help="Read paths that begin with OLD as beginning with NEW. Repeatable.",
)

overrides_option = click.option(
    "--set",
    "overrides",
    metavar="FIELD=VALUE",
    multiple=True,
    callback=split_pairs,
    help="Override a solver field. Repeatable.",
)

PHASE = click.Choice(["TRAIN", "TEST"], case_sensitive=False)

model_option = click.option("--model", metavar="FILE", required=True, help="The net's prototxt.")
seed_option = click.option(
    "--seed", type=int, metavar="N", help="Seed the random draws, so that a run can be repeated."
)


def state_options(command: Callable[..., None]) -> Callable[..., None]:
    level = click.IntRange(-(2**31), 2**31 - 1)
    command = click.option(
        "--level", type=level, metavar="N", help="The net's level, for its include rules."
    )(command)
    return click.option(
        "--stage",
        metavar="NAMES",
        type=for_message,
        default="",
        help="The net's stages, for its include rules: a,b.",
    )(command)


def net_and_weights(
    model: str | None, solver: str | None, weights: list[str], paths: Paths
) -> tuple[str | None, list[str]]:
    """A .caffemodel serves as both, whichever flag names it."""
    from caffelike.formats.binary import is_model

    if (model and solver) or not (model or solver or weights):
        raise click.UsageError("give either --model or --solver, or a .caffemodel as --weights")
    if model and not weights and is_model(paths.mapped(model)):
        return model, [model]
    if not (model or solver):
        with error_context("weights"):
            model = paths.find(weights[0])
        require(is_model(model), f"{model}: this is not a caffemodel")
    return model, weights


def parse_dims(text: str, flag: str) -> tuple[int, ...]:
    dims = re.split("[,x ]+", text.strip("[]() "))
    if not all(re.fullmatch(r"\d{1,10}", dim) and 0 < int(dim) < 2**31 for dim in dims):
        raise click.UsageError(f"{flag} {text}: give positive whole numbers, with commas between")
    return tuple(map(int, dims))
