"""`caffelike run`."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, open_log
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.net_options import project_options
from caffelike.cli.options import PATH_MAP_VARIABLE, refuse_flags, replay_dropout_option
from caffelike.cli.outputs import overwrite_option
from caffelike.cli.signals import exit_code, handling
from caffelike.errors import refuse_on_windows, require
from caffelike.formats.lint import MATCAFFE
from caffelike.paths import Paths
from caffelike.projects.launchers import on_path
from caffelike.projects.listing import head, is_shell_script

_PASSED_ON = {"script", "arguments", "python", "device", "paths"}


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, metavar="[ARGS]...")
@device_options
@project_options
@replay_dropout_option
@click.option(
    "--precision",
    type=click.Choice(["float32", "tf32-train"]),
    help="Of solvers' iterations. Without a seed, a GPU with TF32 takes tf32-train by default.",
)
@click.option(
    "--shell", cls=Switch, help="Run a notebook's shell lines. By default they are skipped."
)
@overwrite_option
@log_options
def run(
    script: str,
    arguments: tuple[str, ...],
    device_name: str | None,
    paths: Paths,
    replay_dropout: bool | None,
    precision: str | None,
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
        click.get_current_context().exit(_run_shell_script(script, arguments))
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
        paths, overwrite, forced_device=device, replay_dropout=replay_dropout, precision=precision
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


def _run_shell_script(script: str, arguments: Sequence[str]) -> int:
    """With the shell that its first line names, though it may have lost its mode of a program."""
    refuse_on_windows("a shell script", "it needs sh")
    context = click.get_current_context()
    others = {option.name for option in context.command.params} - _PASSED_ON
    refuse_flags(others, "cannot reach a shell script's programs")
    first = head(Path(script), 200).partition("\n")[0]
    named = first[2:].split() if first.startswith("#!") else []
    shell = named if named and os.path.exists(named[0]) else ["bash"]
    command = [*shell, script, *arguments]
    with (
        on_path(),
        subprocess.Popen(command, env=_environment(context)) as child,
        # Ctrl-C reaches its programs directly, and they may take a while to write a snapshot.
        handling(["SIGINT"], signal.SIG_IGN),
        handling(["SIGTERM"], lambda number, _: child.send_signal(number)),
    ):
        code = child.wait()
    return exit_code(-code) if code < 0 else code


def _environment(context: click.Context) -> dict[str, str]:
    """It carries --device and --path-map to the script's programs, wherever they start."""
    mapping = context.params["paths"].mapping
    flags = {
        "CAFFELIKE_DEVICE": context.params["device"],
        PATH_MAP_VARIABLE: ";".join(f"{old}={os.path.abspath(mapping[old])}" for old in mapping),
    }
    return os.environ | {name: value for name, value in flags.items() if value}
