"""The flag that names a net's fork."""

import os

import click

from caffelike.formats.recognition import NAMES, VARIABLE


def _choose(context: click.Context, option: click.Parameter, name: str | None) -> None:
    """Through the environment, so that a script's child processes follow it too."""
    if name is None:
        return
    before, os.environ[VARIABLE] = os.environ.get(VARIABLE, ""), name
    context.call_on_close(lambda: os.environ.update({VARIABLE: before}))


dialect_option = click.option(
    "--dialect",
    type=click.Choice(NAMES, case_sensitive=False),
    metavar="NAME",
    expose_value=False,
    callback=_choose,
    help=f"Read layers as this fork does, whatever the net shows: {', '.join(NAMES)}.",
)
