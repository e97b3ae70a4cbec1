"""What commands share about their output: files and exit codes."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, wraps
from itertools import product
from typing import Any

import click
from click.shell_completion import CompletionItem

from caffelike.cli.gflags import Switch
from caffelike.errors import CaffelikeError, MachineError, error_context, require
from caffelike.files import expand_home, write_whole

overwrite_option = click.option("--overwrite", cls=Switch, help="Replace files without a backup.")


def _picture_name(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Checked before the logs are read, which may take long."""
    if path is not None and not path.lower().endswith((".png", ".svg", ".pdf")):
        raise click.BadParameter(f"{path!r} does not end in .png, .svg or .pdf")
    return path


picture_option = partial(click.option, metavar="FILE", callback=_picture_name)
folder_option = partial(click.option, "--output", "-o", "folder", metavar="DIR")


def spare(inputs: Iterable[str], outputs: Iterable[str]) -> None:
    for source, target in product(inputs, outputs):
        with suppress(OSError):
            require(not os.path.samefile(source, target), f"{target} would replace {source}")


def write_into(folder: str, files: Mapping[str, Iterable[Any]], overwrite: bool) -> None:
    with error_context(folder):
        os.makedirs(folder, exist_ok=True)
    write_whole(files, overwrite=overwrite)


def say_wrote(*paths: str) -> None:
    for path in paths:
        click.echo(f"Wrote {click.format_filename(path)}")


class _Path(click.types.StringParamType):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return expand_home(value)

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def mark_paths(group: click.Group) -> None:
    """Every path of every command takes ~, and is completed. A script's arguments stay as typed."""
    for command in group.commands.values():
        for param in command.params:
            is_path = isinstance(param, click.Argument) and param.name != "arguments"
            is_path |= (param.metavar or "").startswith(("FILE", "DIR", "PATH", "LOG"))
            if is_path and param.type is click.STRING:
                param.type = _Path()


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


def with_diffs_exit_codes(command: Callable[..., Any]) -> Callable[..., Any]:
    """As in diff(1), 1 is kept for a difference, and an error gives 2."""

    @wraps(command)
    def wrapped(**options: Any) -> Any:
        try:
            with reporting_system_errors():
                return command(**options)
        except CaffelikeError as error:
            error.exit_code = 2
            raise
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception:  # Python's own code for it would be 1.
            traceback.print_exc()
            click.get_current_context().exit(2)

    return wrapped


def _flush_stdout() -> None:
    try:
        if sys.stdout and not sys.stdout.closed:
            sys.stdout.flush()
    except OSError as error:
        raise MachineError(f"cannot write to stdout: {error.strerror}") from None
