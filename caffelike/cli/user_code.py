"""Flags and commands that bring in the user's own Python."""

from collections.abc import Callable

import click


def plugin_option(command: Callable[..., None]) -> Callable[..., None]:
    return command


def python_path_option(command: Callable[..., None]) -> Callable[..., None]:
    return command


COMMANDS: list[click.Command] = []
