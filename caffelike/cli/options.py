"""Flags that several commands share."""

import math
import re
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from caffelike.cli.gflags import Switch
from caffelike.files import expand_home
from caffelike.paths import Paths

if TYPE_CHECKING:
    from caffelike.formats.blobs import Array

_LARGEST_FLOAT32 = 3.4028235e38

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def stacked(*decorators: Decorator) -> Decorator:
    """Several decorators as one, in the order in which they would be written."""
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def split_pairs(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[tuple[str, str]]:
    pairs = [value.partition("=") for value in values]
    for left, equals, _ in pairs:
        if not (left and equals):
            raise click.BadParameter(f"{left!r} is not of the form {option.metavar}")
    return [(left, right) for left, _, right in pairs]


def repeatable_option(*names: str, help: str, **settings: Any) -> Decorator:
    return click.option(*names, multiple=True, help=f"{help} Repeatable.", **settings)


def refuse_flags(names: Container[str | None], reason: str) -> None:
    """Stop if the flag of one of these parameters is typed."""
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {reason}")


def split_names(text: str | None) -> list[str]:
    return text.split(",") if text else []


def integer_in(least: int, most: int = 2**31 - 1) -> Callable[[str], Any]:
    """A flag's type, whose limits --help does not show."""
    return lambda text: click.IntRange(least, most)(text)


def at_least(least: float, *, infinite: bool = False) -> Callable[..., float | None]:
    """A callback. click's own FloatRange lets NaN through."""

    def check(context: click.Context, option: click.Parameter, value: float | None) -> Any:
        if value is None or (value >= least and (infinite or value < math.inf)):
            return value
        raise click.BadParameter(f"give a number of {least:g} or more")

    return check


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

path_map_option = repeatable_option(
    "--path-map",
    "paths",
    metavar="OLD=NEW",
    type=_PathMapping(),
    envvar=PATH_MAP_VARIABLE,
    show_envvar=True,
    callback=lambda *flag: Paths({old: expand_home(new) for old, new in split_pairs(*flag)}),
    help="Read paths that begin with OLD as beginning with NEW.",
)

overrides_option = repeatable_option(
    "--set",
    "overrides",
    metavar="FIELD=VALUE",
    callback=split_pairs,
    help="Override a solver field.",
)

PHASE = click.Choice(["TRAIN", "TEST"], case_sensitive=False)

# Each command says in `help` what these mean to it.
count_option = partial(click.option, type=integer_in(1), metavar="N")
mean_option = partial(click.option, "--mean", metavar="FILE|B,G,R", callback=finite_mean)
scale_option = partial(click.option, "--scale", type=float, callback=finite)
tolerance_option = partial(click.option, type=float, metavar="X", callback=at_least(0))

phase_option = click.option("--phase", type=PHASE, default="TRAIN", help="The net's phase.")
batch_size_option = count_option("--batch-size", help="Use this batch size, not the net's own.")
json_option = click.option("--json", "as_json", cls=Switch, help="Print JSON in place of the text.")
replay_dropout_option = click.option(
    "--replay-dropout",
    cls=Switch,
    default=None,
    help="Give Dropout the masks of Caffe's CPU mode, even where a GPU is asked for. "
    "--noreplay-dropout gives it torch's, which are the fastest on a GPU.",
)
seed_option = click.option(
    "--seed", type=int, metavar="N", help="Seed the random draws, so that a run can be repeated."
)


def parse_dims(text: str, flag: str) -> tuple[int, ...]:
    dims = re.split("[,x ]+", text.strip("[]() "))
    if not all(re.fullmatch(r"\d{1,10}", dim) and 0 < int(dim) < 2**31 for dim in dims):
        raise click.UsageError(f"{flag} {text}: give positive whole numbers, with commas between")
    return tuple(map(int, dims))


def read_mean(flag: str | None, paths: Paths) -> "Array | None":
    """--mean gives a number for each channel, or a file."""
    import numpy as np

    from caffelike.data import preprocessing

    try:
        return np.array(flag.split(","), np.float32).reshape(-1, 1, 1) if flag else None
    except ValueError:
        return np.array(preprocessing.read_mean(paths.mapped(flag or "")))
