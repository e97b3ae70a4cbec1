"""Flags and commands that bring in the user's own Python."""

import logging
import os
import runpy
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, open_log
from caffelike.cli.dialects import dialect_option
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import path_map_option
from caffelike.cli.shell_script import run_shell_script
from caffelike.errors import CaffelikeError, require
from caffelike.formats.origins import MATCAFFE
from caffelike.paths import Paths
from caffelike.projects.launchers import on_path
from caffelike.projects.listing import is_shell_script


def plugin_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add --plugin and --dialect. An error in users' code ends the command with its traceback."""

    @click.option(
        "--plugin",
        "plugins",
        metavar="FILE|MODULE",
        multiple=True,
        help="Load layer types made with caffelike.register_layer. Repeatable.",
    )
    @dialect_option
    @wraps(command)
    def with_plugins(plugins: tuple[str, ...], **others: Any) -> None:
        with _showing_tracebacks():
            for plugin in plugins:
                _load_plugin(plugin)
            command(**others)

    return with_plugins


def python_path_option(command: Callable[..., None]) -> Callable[..., None]:
    def extend(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
        folders = [folder for value in values for folder in value.split(os.pathsep) if folder]
        for folder in folders:
            require(os.path.exists(folder), f"--python-path {folder}: there is no such folder")
        sys.path[:0] = map(os.path.abspath, folders)

    def choose(context: click.Context, option: click.Parameter, version: str | None) -> None:
        if version:
            from caffelike.compat.project import choosing

            context.with_resource(choosing(version))

    command = click.option(
        "--python",
        type=click.Choice(["2", "3"]),
        expose_value=False,
        callback=choose,
        help="The Python that the project's code is written for. By default its files decide.",
    )(command)
    return click.option(
        "--python-path",
        metavar="DIR",
        multiple=True,
        expose_value=False,
        callback=extend,
        help="Look here first for the modules of Python layers. Repeatable.",
    )(command)


def _load_plugin(name: str) -> None:
    from caffelike.layers.user_code import user_code

    is_file = name.endswith(".py") or os.sep in name or os.path.isfile(name)
    require(not is_file or os.path.isfile(name), f"--plugin {name}: there is no such file")
    with user_code(f"--plugin {name}"):
        if is_file:
            sys.path.append(os.path.dirname(os.path.abspath(name)))  # For the modules beside it.
            runpy.run_path(name, run_name="caffelike_plugin")
        else:
            import_module(name)


@contextmanager
def _showing_tracebacks() -> Iterator[None]:
    try:
        yield
    except CaffelikeError as error:
        from caffelike.layers.user_code import UserCodeError

        if isinstance(error, UserCodeError):
            glog.say("user_code.py:0", f"In {error.place}:", error.traceback(), level=logging.ERROR)
        raise


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, metavar="[ARGS]...")
@device_options
@path_map_option
@plugin_option
@python_path_option
@click.option(
    "--replay-dropout",
    cls=Switch,
    default=None,
    help="Give Dropout the masks of Caffe's CPU mode, even where a GPU is asked for. "
    "--noreplay-dropout gives it torch's, which are the fastest on a GPU.",
)
@click.option(
    "--shell", cls=Switch, help="Run a notebook's shell lines. By default they are skipped."
)
@click.option("--overwrite", cls=Switch, help="Replace models and logs without a backup.")
@log_options
def run(
    script: str,
    arguments: tuple[str, ...],
    device_name: str | None,
    paths: Paths,
    replay_dropout: bool | None,
    shell: bool,
    overwrite: bool,
    logs: LogFiles,
) -> None:
    """Run a pycaffe script, notebook or shell script, with caffelike in the place of Caffe.

    Flags before SCRIPT are caffelike's, and all that follows it is the script's. --gpu and --device
    overrule the script's own choice.
    """
    require(os.path.isfile(script), f"{script}: there is no such file")
    require(not script.endswith(".m"), f"{script} is for MATLAB: {MATCAFFE}")
    if is_shell_script(Path(script)):
        click.get_current_context().exit(run_shell_script(script, arguments))
    is_notebook = script.lower().endswith(".ipynb")
    require(is_notebook or not shell, "--shell is for notebooks")
    require(not (is_notebook and arguments), "a notebook takes no arguments; flags go before it")
    from caffelike import pycaffe
    from caffelike.devices import demand_device
    from caffelike.layers.user_code import user_code
    from caffelike.pycaffe import process

    device = demand_device(device_name) if device_name else None
    if logs.file or logs.folder:
        open_log(logs, device or demand_device("cpu"), overwrite=overwrite)
    process.state = process.State(
        paths, overwrite, forced_device=device, replay_dropout=replay_dropout
    )
    pycaffe.install(replace=True)
    # Or a script that sets up logging of its own would show each of our lines twice.
    glog.logger.propagate = False
    # As under Python. With our handler, a bare `except:` in the script would outlive a kill.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with computing(for_script=True):
        if is_notebook:
            from caffelike.projects.notebook import run_notebook

            run_notebook(script, shell=shell, overwrite=overwrite)
        else:
            with user_code(script):
                _become(script, arguments)


def _become(script: str, arguments: Sequence[str]) -> None:
    """Unlike runpy, this leaves it as __main__, so that files it never closes are flushed."""
    from caffelike.compat.project import open_script

    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    source = Path(script).read_bytes()
    project = open_script(script)
    with on_path() if project.choice.version == 2 else nullcontext():
        project.execute(project.compile(source, main.__file__), vars(main))
    if getattr(sys.stdout, "softspace", 0):  # Python 2 ended the line of a last `print x,`.
        print()


COMMANDS = [run]
