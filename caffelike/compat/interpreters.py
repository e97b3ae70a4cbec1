"""Which interpreter runs a script, a notebook or a Python layer."""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from caffelike import glog
from caffelike.compat import environments, version
from caffelike.errors import InputError, MachineError, require

VARIABLE = "CAFFELIKE_PYTHON"  # What --python sets, so that child processes follow it.
TODAY = "today"
_DIVISION_VARIABLE = "CAFFELIKE_CHECK_DIVISION"  # caffelike_startup reads it.
_OLD_BEFORE = date(2022, 1, 1)  # Python 3.6 had just reached its end of life.
# By a project's root: what its script or its first layer got, which its other layers get too.
_in_use: dict[Path, "Interpreter"] = {}


class Interpreter(NamedTuple):
    # "2.7", "3.6", "today" for this process, or the path of the user's own.
    name: str
    reason: str
    # The code is old, but shows neither version, so a division that they do differently stops it.
    is_guess: bool = False

    @property
    def title(self) -> str:
        if self.name == TODAY:
            return "today's Python 3"
        return f"Python {self.name}" if self.name in environments.PACKAGES else self.name

    def prepared(self) -> tuple[Path, dict[str, str]]:
        """Its program and variables. This installs an old Python that is not there yet."""
        check = {_DIVISION_VARIABLE: "1" if self.is_guess else ""}
        if self.name in environments.PACKAGES:
            return environments.interpreter(self.name), environments.variables() | check
        if sys.platform != "linux":
            raise MachineError("--python PATH works only on Linux; a container or WSL can run it")
        return Path(self.name), os.environ | check


@contextmanager
def choosing(flag: str) -> Iterator[None]:
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = _checked(flag)
    try:
        yield
    finally:
        os.environ[VARIABLE] = before


def _checked(flag: str) -> str:
    if flag in ("", "2", "3", TODAY, *environments.PACKAGES):
        return flag
    if program := shutil.which(os.path.expanduser(flag)):
        return os.path.abspath(program)  # A link stays, since it is what makes a venv.
    raise InputError(f"--python {flag}: give 2, 3, 2.7, 3.6, {TODAY} or the path of an interpreter")


def choose(script: Path | None, usual: Interpreter | None = None) -> Interpreter:
    """Proof decides between 2 and 3, and age between 3.6 and today's.

    Without a script, the project in the working folder decides. `usual` stands for the project.
    """
    flag = _checked(os.getenv(VARIABLE, ""))
    if flag not in ("", "3"):
        return Interpreter("2.7" if flag == "2" else flag, f"--python {flag} was given")
    root = version.find_root(script.resolve().parent if script else os.curdir)
    files = version.reached(script.resolve(), root) if script else {}
    proof = {3: "--python 3 was given"} if flag else version.proof_in(files, root)
    new = next((file for file in files if files[file].needs_today), None)
    if new:
        proof[3] = f"{version.name_in(root, new)} {files[new].needs_today}"
    elif usual and len(proof) < 2 and (not proof or (2 in proof) == (usual.name == "2.7")):
        return usual
    proof = proof or version.proof_in_project(root)
    require(
        len(proof) < 2,
        f"{', but '.join(proof.values())}; choose with --python 2 or --python 3, "
        f"or with {VARIABLE} in the environment",
    )
    if 2 in proof or new:
        return Interpreter(TODAY, proof[3]) if new else Interpreter("2.7", proof[2])
    written = _first_written(files or [*root.glob("*.py"), *root.glob("*/*.py")], root)
    reason = f"{proof.get(3, 'no file shows a version')}, and it dates from {written}"
    if written >= _OLD_BEFORE:
        return Interpreter(TODAY, reason)
    return Interpreter("3.6" if proof else "2.7", reason, is_guess=not proof)


def _first_written(files: Collection[Path], root: Path) -> date:
    """git's dates come first, since a clone has new file times. A later edit makes no code new."""
    times: list[float] = []
    if files and any((folder / ".git").exists() for folder in (root, *root.parents)):
        command = ["git", "--literal-pathspecs", "log", "--no-show-signature", "--format=%at", "--"]
        inside = [file for file in files if file.is_relative_to(root)]
        with suppress(OSError):
            log = subprocess.run([*command, *inside], cwd=root, capture_output=True)
            times += map(float, log.stdout.split())
    times = times or [file.stat().st_mtime for file in files if file.exists()]
    return date.fromtimestamp(min(times)) if times else date.today()


def for_script(script: Path | None, usual: Interpreter | None = None) -> Interpreter:
    """`choose`, with a line in the log."""
    chosen = choose(script, usual)
    if chosen != usual:
        _in_use[version.find_root(script.resolve().parent if script else os.curdir)] = chosen
        level = logging.DEBUG if chosen.name == TODAY else logging.INFO
        glog.note(f"Running {script or 'the code'} on {chosen.title}: {chosen.reason}", level)
    return chosen


def for_layer(module: str) -> tuple[Path, dict[str, str]] | None:
    """The program and variables for a Python layer's module, or None for this process."""
    if module in sys.modules:
        return None
    path = environments.python_path(map(os.path.abspath, sys.path))
    file = next(version.files_of([module], path.split(os.pathsep)), None)
    if not file and os.getenv(VARIABLE, "") in ("", "3"):
        return None
    chosen = for_script(file, _in_use.get(version.find_root(file.parent if file else os.curdir)))
    if chosen.name == TODAY:
        return None
    program, variables = chosen.prepared()
    return program, variables | {"PYTHONPATH": path}
