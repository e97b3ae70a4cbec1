"""`caffelike run`."""

import builtins
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, open_log
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.net_options import PYTHON_PATH, project_options
from caffelike.cli.options import PATH_MAP_VARIABLE, refuse_flags, replay_dropout_option
from caffelike.cli.outputs import overwrite_option
from caffelike.cli.signals import exit_code, handling
from caffelike.compat import environments, interpreters
from caffelike.compat.cells import is_notebook, read_notebook
from caffelike.compat.syntax import can_parse
from caffelike.compat.version import read_facts
from caffelike.errors import refuse_on_windows, require
from caffelike.formats.lint import MATCAFFE
from caffelike.paths import Paths
from caffelike.projects.calls import Script
from caffelike.projects.launchers import PROGRAMS, PythonCall, on_path, read_call
from caffelike.projects.listing import head, is_shell_script

_PASSED_ON = {"script", "arguments", "python", "device", "paths", "record"}
_MAPPED_COMMANDS = ("[", "test", "cd", "mkdir", "cat", "tee")
_RUN_NOTEBOOK = """import sys
del sys.path[0]
from caffelike_startup import notebook
notebook.run(sys.argv[1])"""
_RUN_CHECKED = "__import__('caffelike_startup.division').division.run_script()"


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
@click.option("--nocompile", is_flag=True, help="Keep a long run on a GPU from being compiled.")
@click.option(
    "--shell", cls=Switch, help="Run a notebook's shell lines. By default they are skipped."
)
@click.option(
    "--record",
    metavar="DIR",
    help="Keep a few inputs of each net, and find their preprocessing, for export and others.",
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
    nocompile: bool,
    shell: bool,
    record: str | None,
    overwrite: bool,
    logs: LogFiles,
) -> None:
    """Run a pycaffe script, notebook or shell script, with caffelike in the place of Caffe.

    Flags before SCRIPT are caffelike's, and all that follows it is the script's. --gpu and --device
    overrule the script's own choice.
    """
    context, call = click.get_current_context(), read_call([script, *arguments])
    require(call.kind or call.file, f"{call.target}: there is no such file")
    require(not script.endswith(".m"), f"{script} is for MATLAB: {MATCAFFE}")
    if record:
        from caffelike.data.recording import recording_into

        require(call.file and not call.flags, "--record takes a script, without Python's flags")
        context.with_resource(recording_into(record, partial(click.echo, err=True)))
    if call.file and not call.flags and not call.kind and _is_for_shell(call.file):
        context.exit(_run_shell_script(script, arguments))
    is_book = is_notebook(Path(script))
    require(is_book or not shell, "--shell is for notebooks")
    require(not (is_book and arguments), "a notebook takes no arguments; flags go before it")
    if call.kind == "-c" and not os.getenv(interpreters.VARIABLE):
        context.with_resource(interpreters.choosing(str(read_facts(call.target).version or "")))
    python = interpreters.for_script(call.file)
    settings = {
        "mapping": paths.absolute_mapping(),
        "device": device_name,
        "overwrite": overwrite,
        "replay_dropout": replay_dropout,
        "precision": precision,
        "compile": False if nocompile else None,
    }
    os.environ[environments.SETTINGS] = json.dumps(settings)
    job = context.with_resource(_notebook_job(script, shell, overwrite)) if is_book else None

    def prepare() -> None:
        from caffelike.pycaffe import process

        process.follow_settings()
        if logs.file or logs.folder:
            open_log(logs, process.state.device, overwrite=overwrite)
        stack.enter_context(computing(for_script=True))

    with ExitStack() as stack:
        if python.name != interpreters.TODAY:
            code = _run_apart(python, call, job, prepare)
            context.exit(exit_code(-code) if code < 0 else code)
        if call.kind or call.flags:
            _become_python(call)
        prepare()
        _run_here(call, job)


@contextmanager
def _notebook_job(path: str, shell: bool, overwrite: bool) -> Iterator[str]:
    """A file that tells the notebook's Python what to run."""
    job = {"path": os.path.abspath(path), "cells": read_notebook(path).cells}
    with TemporaryDirectory(prefix="caffelike-") as folder:
        file = Path(folder, "job.json")
        file.write_text(json.dumps(job | {"shell": shell, "overwrite": overwrite}))
        yield str(file)


def _run_apart(
    python: interpreters.Interpreter, call: PythonCall, job: str | None, prepare: Callable[[], None]
) -> int:
    """The script gets a process of its own, and this one serves its nets."""
    if job:
        call = PythonCall([], "-c", _RUN_NOTEBOOK, [job])
    elif python.is_guess and not call.kind:
        call = PythonCall(call.flags, "-c", _RUN_CHECKED, [call.target, *call.arguments])
    with on_path():
        program, variables = python.prepared()
        from caffelike.pycaffe import remote  # Another system than Linux was refused by now.

        return remote.run_script(program, *_command(call, variables), prepare)


def _become_python(call: PythonCall) -> None:
    """Python's own flags need a new process."""
    if not call.kind:
        again = ["run", call.target, *call.arguments]
        call = PythonCall([*call.flags, "-P"], "-m", "caffelike", again)
    words, variables = _command(call, dict(os.environ))
    os.execve(sys.executable, [sys.executable, *words], environments.with_startup(variables))


def _command(call: PythonCall, variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """A new Python's arguments and variables. -E, -I and -S would keep out our sitecustomize."""
    if any(re.match(r"-[^QWX-]*[EI]", flag) for flag in call.flags):
        variables = {name: text for name, text in variables.items() if name[:6] != "PYTHON"}
    plain = str.maketrans("I", "s", "ES")
    flags = [re.sub(r"^-[^QWX-]*", lambda at: at[0].translate(plain), flag) for flag in call.flags]
    context = click.get_current_context()
    folders = [*context.meta.get(PYTHON_PATH, ()), variables.get("PYTHONPATH", "")]
    variables |= _flag_variables(context) | {"PYTHONPATH": os.pathsep.join(folders)}
    return call._replace(flags=[flag for flag in flags if flag != "-"]).words, variables


def _run_here(call: PythonCall, job: str | None) -> None:
    """Unlike runpy, this leaves it as __main__, so that files it never closes are flushed."""
    from caffelike import pycaffe
    from caffelike.layers.user_code import user_code
    from caffelike.pycaffe.client import caffelike_startup

    pycaffe.install(replace=True)
    os.environ.update(_flag_variables(click.get_current_context()))
    caffelike_startup.install(dict(pycaffe.process.state.paths.mapping))
    # Or a script that sets up logging of its own would show each of our lines twice.
    glog.logger.propagate = False
    # As under Python. With our handler, a bare `except:` in the script would outlive a kill.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if job:
        from caffelike.pycaffe.client.caffelike_startup import notebook

        with on_path():
            notebook.run(job)
        return
    sys.argv = call.words
    sys.path.insert(0, os.path.dirname(os.path.realpath(call.target)))
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = file = os.path.abspath(call.target)
    vars(main)["__builtins__"] = builtins
    with on_path(with_pythons=False), user_code(call.target):
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _is_for_shell(file: Path) -> bool:
    """A shell also runs a program without a #! line, and sh may start Python on its own file."""
    text = head(file)
    if is_shell_script(file):
        return not ("$0" in text and can_parse(text))
    return not (file.suffix or text.startswith("#!") or can_parse(text))


def _run_shell_script(script: str, arguments: Sequence[str]) -> int:
    """With the shell that its first line names, though it may have lost its mode of a program."""
    refuse_on_windows("a shell script", "it needs sh")
    context = click.get_current_context()
    others = {option.name for option in context.command.params} - _PASSED_ON
    refuse_flags(others, "cannot reach a shell script's programs")
    text = head(Path(script))
    first = text.partition("\n")[0]
    named = first[2:].split() if first.startswith("#!") else []
    shell = named if named and os.path.exists(named[0]) else ["bash"]
    own = _absent_programs(Path(script)) + _mapped_commands(text, context.params["paths"])
    if own and re.search(r"\b(ba|da)?sh\b", " ".join(shell)):
        shell = ["bash", *shell[2 if shell[0].endswith("/env") else 1 :], "-c", f'{own}. "$0"']
        script = os.path.join(os.curdir, script)  # Or `.` would look for it on the PATH.
    command, variables = [*shell, script, *arguments], _flag_variables(context)
    if found := re.search(r"/usr/include/python(2\.7|3\.6)", text):
        # It builds an extension, which our Python of that version will import.
        home = environments.interpreter(found[1]).parents[1]
        headers = [*home.glob("include/python*"), *home.glob("lib/*/*/numpy/core/include")]
        variables["CPATH"] = ":".join(map(str, filter(None, [os.getenv("CPATH"), *headers])))
    with (
        on_path(),
        subprocess.Popen(command, env=os.environ | variables) as child,
        # Ctrl-C reaches its programs directly, and they may take a while to write a snapshot.
        handling(["SIGINT"], signal.SIG_IGN),
        handling(["SIGTERM"], lambda number, _: child.send_signal(number)),
    ):
        code = child.wait()
    return exit_code(-code) if code < 0 else code


def _absent_programs(script: Path) -> str:
    """bash's functions, named as the paths at which the script calls Caffe's programs in vain."""
    return "".join(
        f'function {name} {{ {call.program} "$@"; }}; '
        for call in set(Script(script.absolute(), Path.cwd()).calls())
        if call.program in PROGRAMS and not call.place.exists()
        for name in (call.place, os.path.relpath(call.place), f"./{os.path.relpath(call.place)}")
        if re.fullmatch(r"[\w./-]*/[\w.]+", str(name))
    )


def _mapped_commands(text: str, paths: Paths) -> str:
    """bash's functions that apply --path-map to the script's absent paths. None removes a file."""
    mapping = paths.absolute_mapping()
    cases = "".join(
        f"{old}/*) word={shlex.quote(mapping[written])}${{word#{old}}};; "
        for written in sorted(mapping, key=len, reverse=True)
        if re.match("/.", written) and written.rstrip("/") in text
        for old in [shlex.quote(written.rstrip("/"))]
    )
    mapped = f'for word; do [[ -e $word ]] || case $word/ in {cases}esac; words+=("$word"); done'
    body = f'local word words=(); {mapped}; command "$FUNCNAME" "${{words[@]}}"'
    return cases and "".join(f"function {name} {{ {body}; }}; " for name in _MAPPED_COMMANDS)


def _flag_variables(context: click.Context) -> dict[str, str]:
    """They carry --device and --path-map to the script's programs, wherever they start."""
    mapping = context.params["paths"].absolute_mapping()
    flags = {
        "CAFFELIKE_DEVICE": context.params["device"],
        PATH_MAP_VARIABLE: ";".join(f"{old}={new}" for old, new in mapping.items()),
    }
    return {name: value for name, value in flags.items() if value}
