"""Commands for experiments."""

import click

from caffelike.cli.sweep import sweep
from caffelike.cli.sweep_workers import sweep_cell
from caffelike.cli.zoo import zoo

COMMANDS: list[click.Command] = [zoo, sweep, sweep_cell]
