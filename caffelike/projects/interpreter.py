"""Running a cell in the project's Python, under `run` and in Jupyter."""

import __future__

import ast
import linecache
import re
from functools import lru_cache
from typing import Any

from caffelike.compat.project import Code, Project
from caffelike.compat.syntax import parse2, parse3

_RESULT = "__result__"


def run_cell(
    project: Project, code: str, name: str, namespace: dict[str, Any], text: str | None = None
) -> Any:
    """Return the value of its last expression. Tracebacks show `text`, which has `code`'s lines."""
    linecache.cache[name] = (0, None, (text or code).splitlines(keepends=True), name)
    futures = tuple(filter(namespace.__contains__, __future__.all_feature_names))
    project.execute(_compiled(project, code, name, futures), namespace)
    return namespace.pop(_RESULT, None)


@lru_cache(maxsize=8)  # %timeit runs one cell many times.
def _compiled(project: Project, code: str, name: str, futures: tuple[str, ...]) -> Code:
    try:
        body = parse3(code, name).body
    except SyntaxError:
        body = parse2(code, name).body if project.choice.version == 2 else []
    lines = code.split("\n")
    if body and isinstance(body[-1], ast.Expr) and not re.search(r";\s*(#.*)?\s*$", code):
        last = body[-1].lineno - 1
        shares_line = len(body) > 1 and body[-2].end_lineno == body[-1].lineno
        if not (shares_line or re.match(r"\s|(print|exec)\b", lines[last])):
            lines[last] = f"{_RESULT} = {lines[last]}"
    return project.compile("\n".join(lines), name, after=futures)
