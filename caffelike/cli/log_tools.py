"""Commands that read logs."""

import click

COMMANDS: list[click.Command] = []
