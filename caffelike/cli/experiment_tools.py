"""Commands for experiments."""

import click

from caffelike.cli.zoo import zoo

COMMANDS: list[click.Command] = [zoo]
