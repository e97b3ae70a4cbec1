"""The flags that tell the log commands how to read another program's table."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from caffelike.errors import did_you_mean, require

if TYPE_CHECKING:
    from caffelike.logs.records import Log


def _columns(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, str]:
    pairs = [text.partition("=")[::2] for text in given]
    if not all(map(all, pairs)):
        raise click.BadParameter("give a usual name and the table's own, as in loss=cost")
    return dict(pairs)


def _size(context: click.Context, option: click.Parameter, size: float | None) -> float | None:
    if size is not None and (math.isnan(size) or not 1 <= size <= 1e9):
        raise click.BadParameter("give a number from 1 to 1e9")
    return size


def table_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets the keywords of `read_log`."""
    options = [
        click.option(
            "--column",
            "columns",
            metavar="USUAL=OWN",
            multiple=True,
            callback=_columns,
            help="Read a table's column OWN as iteration, epoch, loss, lr, val_acc... Repeatable.",
        ),
        click.option(
            "--epoch-size", type=float, metavar="N", callback=_size, help="Iterations in an epoch."
        ),
        click.option(
            "--first-epoch", type=click.IntRange(0, 1), help="The number of a table's first epoch."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def read_logs(paths: Sequence[str], layout: dict[str, Any]) -> list["Log"]:
    from caffelike.logs import read_log

    logs = [read_log(path, **layout) for path in paths]
    require_used(logs, layout)
    return logs


def require_used(logs: Sequence["Log"], layout: dict[str, Any]) -> None:
    headings = [heading for log in logs for heading in log.columns]
    for own in layout["columns"].values():
        require(own in headings, f"--column: no table has {own!r}{did_you_mean(own, headings)}")
    is_given = layout["epoch_size"] or layout["first_epoch"] is not None
    require(headings or not is_given, "--epoch-size and --first-epoch are for tables, not logs")
