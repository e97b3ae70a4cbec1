"""What commands share about where they write."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product

import click

from caffelike.cli.gflags import Switch
from caffelike.errors import MachineError, error_context, require
from caffelike.files import expand_home

overwrite_option = click.option("--overwrite", cls=Switch, help="Replace files without a backup.")


def picture_name(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Checked before the logs are read, which may take long."""
    if path is not None and not path.lower().endswith((".png", ".svg", ".pdf")):
        raise click.BadParameter(f"{path!r} does not end in .png, .svg or .pdf")
    return path


def spare(inputs: Iterable[str], outputs: Iterable[str]) -> None:
    for source, target in product(inputs, outputs):
        with suppress(OSError):
            require(not os.path.samefile(source, target), f"{target} would replace {source}")


def expand_homes(group: click.Group) -> None:
    """Give ~ its meaning in every path of every command, but not in a script's arguments."""
    for command in group.commands.values():
        for param in command.params:
            is_path = isinstance(param, click.Argument) and param.name != "arguments"
            is_path |= (param.metavar or "").startswith(("FILE", "DIR", "PATH", "LOG"))
            if is_path and param.type is click.STRING:
                param.type = click.types.convert_type(expand_home)


@contextmanager
def reporting_system_errors() -> Iterator[None]:
    """A full disk behind stdout or the temporary folder, or a path that the system refuses."""
    try:
        yield
    except SystemExit:  # A script's.
        _flush_stdout()
        raise
    except OSError as error:
        if error.filename:
            with error_context(error.filename):
                raise
        raise MachineError(
            f"cannot write to stdout or to the temporary folder: {error.strerror or error}"
        ) from None
    _flush_stdout()


def _flush_stdout() -> None:
    try:
        if sys.stdout and not sys.stdout.closed:
            sys.stdout.flush()
    except OSError as error:
        raise MachineError(f"cannot write to stdout: {error.strerror}") from None
