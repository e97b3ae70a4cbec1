"""Flags that several commands share."""

import click

from caffelike.paths import Paths


def split_pairs(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[tuple[str, str]]:
    pairs = [value.partition("=") for value in values]
    for left, equals, _ in pairs:
        if not (left and equals):
            raise click.BadParameter(f"{left!r} is not of the form {option.metavar}")
    return [(left, right) for left, _, right in pairs]


path_map_option = click.option(
    "--path-map",
    "paths",
    metavar="OLD=NEW",
    multiple=True,
    callback=lambda *arguments: Paths(dict(split_pairs(*arguments))),
    help="Read paths that begin with OLD as beginning with NEW. Repeatable.",
)
