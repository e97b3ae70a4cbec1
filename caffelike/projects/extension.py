"""`%load_ext caffelike`: the set-up of `caffelike run`, inside IPython or Jupyter."""

import os
import re
from contextlib import suppress
from typing import Any

from caffelike import pycaffe
from caffelike.compat.project import VERSION_VARIABLE, open_project
from caffelike.compat.version import Choice, sign
from caffelike.errors import InputError
from caffelike.projects.cells import read_notebook
from caffelike.projects.interpreter import run_cell
from caffelike.pycaffe import process

_NAME = "__caffelike_cell__"


def load(shell: Any) -> None:
    process.state.print_log()
    pycaffe.install(replace=True)
    if _NAME not in shell.user_ns:
        cells = shell.user_ns[_NAME] = _Cells(shell)
        shell.input_transformers_post.append(cells.transform)


class _Cells:
    """IPython gets each cell as one call of this object, which runs it in the project's Python."""

    def __init__(self, shell: Any) -> None:
        self.shell, choice = shell, None
        with suppress(InputError):  # Jupyter's server names the notebook. Other hosts do not.
            choice = read_notebook(os.path.basename(os.getenv("JPY_SESSION_NAME", ""))).choice
        self.project = open_project(os.curdir, choice)

    def transform(self, lines: list[str]) -> list[str]:
        code = "".join(lines)
        if not code.strip() or re.search(r"\bawait\b", code) or re.match(r"get_ipython.*\n$", code):
            return lines
        if self.project.choice.version == 3 and not os.getenv(VERSION_VARIABLE):
            found = sign(code)
            unknown = found and found.reason.split()[1] not in self.shell.user_ns
            if found and found.version == 2 and unknown:
                self.project = open_project(self.project.root, Choice(2, f"a cell {found.reason}"))
        self.shell.user_ns[_NAME] = self  # %reset clears it.
        return [f"{_NAME}({code!a}, globals(), locals())\n"]

    def __call__(self, code: str, namespace: dict[str, Any], local: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        own = namespace if local is namespace else namespace | local  # As within %timeit.
        return run_cell(self.project, code, f"<cell {self.shell.execution_count}>", own)
