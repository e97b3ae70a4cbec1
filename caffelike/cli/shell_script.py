"""What `caffelike run` does with a shell script."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from caffelike.cli.options import PATH_MAP_VARIABLE
from caffelike.cli.signals import exit_code
from caffelike.errors import refuse_on_windows
from caffelike.projects.launchers import on_path
from caffelike.projects.listing import head

_PASSED_ON = ("script", "arguments", "python", "device", "paths")


def run_shell_script(script: str, arguments: Sequence[str]) -> int:
    """With the shell that its first line names, though it may have lost its mode of a program."""
    refuse_on_windows("a shell script", "it needs sh")
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if is_given and option.name not in _PASSED_ON:
            raise click.UsageError(f"{option.opts[0]} cannot reach a shell script's programs")
    first = head(Path(script), 200).partition("\n")[0]
    named = first[2:].split() if first.startswith("#!") else []
    shell = named if named and os.path.exists(named[0]) else ["bash"]
    command = [*shell, script, *arguments]
    with on_path(), subprocess.Popen(command, env=_environment(context)) as child:
        # Ctrl-C reaches its programs directly, and they may take a while to write a snapshot.
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminate = signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        code = child.wait()
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
    return exit_code(signal.Signals(-code)) if code < 0 else code


def _environment(context: click.Context) -> dict[str, str]:
    """It carries --device and --path-map to the script's programs, wherever they start."""
    mapping = context.params["paths"].mapping
    flags = {
        "CAFFELIKE_DEVICE": context.params["device"],
        PATH_MAP_VARIABLE: ";".join(f"{old}={os.path.abspath(mapping[old])}" for old in mapping),
    }
    return os.environ | {name: value for name, value in flags.items() if value}
