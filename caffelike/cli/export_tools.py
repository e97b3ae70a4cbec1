"""Commands that take a net out of Caffe."""

import click

COMMANDS: list[click.Command] = []
