"""Running a notebook without Jupyter."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from caffelike import glog
from caffelike.compat.project import Project, open_project
from caffelike.files import write_whole
from caffelike.layers.user_code import user_code
from caffelike.projects.cells import AROUND_PYTHON, RUNNER, Cell, read_notebook
from caffelike.projects.interpreter import run_cell
from caffelike.projects.launchers import on_path
from caffelike.projects.outputs import Outputs

# These set up Jupyter itself.
_IDLE = (
    *("aimport", "autoreload", "autosave", "config", "gui", "load_ext", "matplotlib", "pdb"),
    *("precision", "reload_ext", "xmode"),
)
_COMMANDS = ("cat", "conda", "cp", "ls", "mkdir", "mv", "pip", "rm", "rmdir")
_SHELLS = ("bash", "sh", "system", "sx")
_PYLAB = "import numpy, matplotlib; from matplotlib import pylab, pyplot; np, plt = numpy, pyplot"
_FIELD = re.compile(r"\$([A-Za-z_]\w*)|\$?\{([^{}]+)\}")


def run_notebook(path: str, *, shell: bool = False, overwrite: bool = False) -> None:
    """In its own folder, as Jupyter does. It stops at the first error."""
    file, (cells, choice) = Path(path).absolute(), read_notebook(path)
    sys.argv = [path]
    sys.path[:0] = ["", str(file.parent)]
    sys.modules["__main__"] = main = ModuleType("__main__")
    outputs = Outputs(file.with_name(f"{file.stem}_files"), overwrite)
    with chdir(file.parent), outputs.receiving(), on_path():
        runner = _Runner(file.name, vars(main), open_project(file.parent, choice), outputs, shell)
        for cell in cells:
            try:
                with user_code(f"{path}, cell {cell.number}"):
                    runner.run(cell)
            finally:
                outputs.save(cell.number)


class _Runner:
    """Its public methods have IPython's names, since a cell may call `get_ipython()`."""

    def __init__(
        self,
        name: str,
        namespace: dict[str, Any],
        project: Project,
        outputs: Outputs,
        runs_shell: bool,
    ) -> None:
        self._name, self._namespace, self._runs_shell = name, namespace, runs_shell
        self._project, self._outputs = project, outputs
        self._place = name
        namespace.update({RUNNER: self, "get_ipython": lambda: self, "display": outputs.display})

    def run(self, cell: Cell) -> None:
        self._place = f"{self._name}, cell {cell.number}"
        magic, *arguments = cell.magic.split() or [""]
        body = cell.text.lstrip().partition("\n")[2]
        if magic in ("writefile", "file") and arguments:
            self._write(arguments[-1], body, append="-a" in arguments)
        elif magic in _SHELLS or (magic == "script" and set(arguments[:1]) & set(_SHELLS)):
            self._run_shell(body, captures=False)
        elif magic and magic not in AROUND_PYTHON:
            self._skip(f"%%{cell.magic}")
        else:
            # What %%timeit assigns is its own.
            namespace = dict(self._namespace) if magic == "timeit" else self._namespace
            with self.timed(is_shown=magic not in ("", "capture")):
                value = run_cell(self._project, cell.code, self._place, namespace, cell.text)
            if value is not None:
                self._namespace["_"] = value
                if type(value).__module__ != "matplotlib.figure":  # An open one is saved anyway.
                    self._outputs.display(value)

    @contextmanager
    def timed(self, is_shown: bool = True) -> Iterator[None]:
        """%timeit too runs its statement once."""
        start = time.perf_counter()
        yield
        if is_shown:
            print(f"Wall time: {time.perf_counter() - start:.3g} s")

    def magic(self, line: str) -> object:
        name, _, arguments = line.lstrip("%").partition(" ")
        return self.run_line_magic(name, arguments)

    def run_line_magic(self, name: str, line: str) -> object:
        if name in _COMMANDS:
            return self.shell(f"{name} {line}")
        line = self._filled(line.partition(" #")[0].strip())
        match name:
            case "cd":
                os.chdir(os.path.expanduser(line.removeprefix("-q ").strip("'\"") or "~"))
            case "pwd":
                return os.getcwd()
            case "env" | "set_env" if found := re.fullmatch(r"(\w+)(?:\s*=\s*|\s+)(.*)", line):
                os.environ[found[1]] = found[2]
            case "env" if line:
                return os.environ[line]
            case "pylab":
                exec(f"from pylab import *; from numpy import *; {_PYLAB}", self._namespace)
            case "run" if line:
                self._run_file(*(shlex.split(line.removeprefix("-i "))))
            case _ if name not in _IDLE:
                self._skip(f"%{name} {line}")
        return None

    def shell(self, command: str, captures: bool = False) -> list[str] | None:
        return self._run_shell(self._filled(command), captures)

    system = shell

    def _run_shell(self, command: str, captures: bool) -> list[str] | None:
        if self._runs_shell:
            sys.stdout.flush()
            pipe = subprocess.PIPE if captures else None
            done = subprocess.run(["bash", "-c", command], stdout=pipe, text=True)
            return done.stdout.splitlines() if captures else None
        # Later cells write into such folders, and making one can do no harm.
        if found := re.fullmatch(r"mkdir(?: +-p)?((?: +[\w./][\w./-]*)+) *", command):
            for folder in found[1].split():
                os.makedirs(folder, exist_ok=True)
        else:
            glog.warn(f"{self._place}: skipped a shell line, which --shell runs: {command.strip()}")
        return [] if captures else None

    def _skip(self, what: str) -> None:
        glog.warn(f"{self._place}: skipped {what.strip()}, a magic that needs Jupyter")

    def _filled(self, line: str) -> str:
        """With the values of $name and {expression}. What Python does not know is the shell's."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals is globals():
            frame = frame.f_back

        def value(found: re.Match[str]) -> str:
            try:
                return str(eval(found[1] or found[2], self._namespace, frame.f_locals))
            except Exception:
                return found[0]

        return _FIELD.sub(value, line)

    def _write(self, name: str, text: str, append: bool) -> None:
        before = Path(name).read_bytes() if append and os.path.exists(name) else b""
        content = before + text.encode() + b"\n" * (not text.endswith("\n"))
        write_whole({name: [content]}, overwrite=self._outputs.overwrite)

    def _run_file(self, name: str, *arguments: str) -> None:
        if name.endswith(".ipynb"):
            for cell in read_notebook(name).cells:
                self.run(cell)
            return
        path = os.path.abspath(name if os.path.exists(name) else f"{name}.py")
        project, before = self._project, sys.argv
        sys.argv, self._namespace["__file__"] = [name, *arguments], path
        sys.path.insert(0, os.path.dirname(path))
        try:
            project.execute(project.compile(Path(path).read_bytes(), path), self._namespace)
        except SystemExit as end:
            if end.code:
                raise
        finally:
            sys.argv = before
