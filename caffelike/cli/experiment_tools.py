"""Commands for experiments."""

import click

COMMANDS: list[click.Command] = []
