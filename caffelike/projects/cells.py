"""A notebook's code cells as plain Python, with the lines that they have in the notebook."""

import ast
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caffelike.compat.version import Choice, sign
from caffelike.errors import InputError, error_context, require

# The object in the notebook's namespace that carries the magics out.
RUNNER = "__notebook__"
_TOKEN = re.compile(
    r"""\#.* | ('''|\"\"\")(?:\\[\s\S]|[^\\])*?\1 | (['"])(?:\\[\s\S]|[^\\\n])*?\2
    | \\\n | [][(){}\n]""",
    re.VERBOSE,
)
_ESCAPED = re.compile(r"([ \t]*)([\w., \t]+=[ \t]*)?(!!?|%%?[ \t]*(?=[a-zA-Z]))((?:\\\n|.)*)")
_HELP = re.compile(r"([ \t]*)(\?+[\w.]+|[\w.]+\?+)[ \t]*$", re.MULTILINE)
# IPython takes these without their %.
_BARE = re.compile(r"(cd|ls|mkdir|cat|rm|cp|mv|pip)[ \t]+[\w./~$'\"-].*|ls|pwd")
_TIMERS = ("time", "timeit", "prun")
# The cell magics whose body is Python.
AROUND_PYTHON = (*_TIMERS, "capture")


class Cell(NamedTuple):
    number: int
    # As it was written, and as Python.
    text: str
    code: str
    # Of a cell that begins with %%, the rest of that line.
    magic: str = ""


class Notebook(NamedTuple):
    cells: list[Cell]
    choice: Choice | None


def read_notebook(path: str | Path) -> Notebook:
    import nbformat

    with error_context(str(path)), warnings.catch_warnings(action="ignore"):
        try:
            # Unlike nbformat.read, this does not validate, which Jupyter does not insist on either.
            stored = nbformat.reader.reads(Path(path).read_text("utf-8-sig"))  # type: ignore[no-untyped-call]
            notebook = nbformat.convert(stored, 4)  # type: ignore[no-untyped-call]
            texts = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
            kernel, info = (
                notebook.metadata.get(key, {}) for key in ("kernelspec", "language_info")
            )
        except (ValueError, AttributeError, TypeError, KeyError, nbformat.ValidationError) as error:
            raise InputError(f"this is not a notebook, or it is damaged: {error}") from None
        language = str(kernel.get("language") or info.get("name") or "python")
        require(language.lower().startswith(("python", "ipython")), f"it is written in {language}")
    cells = [_cell(number, text.replace("\r\n", "\n")) for number, text in enumerate(texts, 1)]
    major = str(info.get("version", ""))[:1] or str(kernel.get("name", "")).removeprefix("python")
    return Notebook(cells, _choice(Path(path).name, cells, major))


def _choice(name: str, cells: list[Cell], major: str) -> Choice | None:
    """The code counts first, since today's Jupyter stamps every notebook that it saves with 3."""
    whole = sign("\n".join(cell.code for cell in cells))  # One cell may define another's xrange.
    if whole and whole.version == 3 and (major != "2" or "syntax" in whole.reason):
        return Choice(3, f"{name} {whole.reason}")
    for cell in cells if whole is None or whole.version == 2 else ():
        if (
            (found := sign(cell.code))
            and found.version == 2
            and (whole or "syntax" in found.reason)
        ):
            return Choice(2, f"cell {cell.number} of {name} {found.reason}")
    if major in ("2", "3"):
        return Choice(int(major), f"{name} was saved by Python {major}")
    return None


def _cell(number: int, text: str) -> Cell:
    found = re.match(r"(\s*)%%(\w.*)", text)
    if not found:
        return Cell(number, text, to_python(text))
    is_python = found[2].split()[0] in AROUND_PYTHON
    return Cell(number, text, found[1] + to_python(text[found.end() :]) * is_python, found[2])


def to_python(text: str) -> str:
    """Magics and shell lines become calls. Within a string or a bracket, % and ! are Python's."""
    if _BARE.fullmatch(text.strip()) and not _is_python(text.strip()):
        text = text.replace(text.strip(), "%" + text.strip())
    indent = re.match(r"(?:[ \t]*\n)*([ \t]*)", text)
    text = re.sub(f"(?m)^{indent[1]}", "", text) if indent else text
    parts, start = [], 0
    while start < len(text):
        if found := _ESCAPED.match(text, start):
            parts.append(_as_call(*found.groups("")) + "\n" * found[0].count("\n"))
            start = found.end()
        elif found := _HELP.match(text, start):
            parts.append(f"{found[1]}pass")
            start = found.end()
        end = _end_of_statement(text, start)
        parts.append(text[start:end])
        start = end
    return "".join(parts)


def _is_python(text: str) -> bool:
    with suppress(SyntaxError):
        return bool(ast.parse(text)) and " " in text and not re.match(r"\w+ +[-/~]\S", text)
    return False


def _as_call(indent: str, target: str, escape: str, rest: str) -> str:
    rest = rest.replace("\\\n", " ").strip()
    if escape.startswith("!"):
        return f"{indent}{target}{RUNNER}.shell({rest!a}, {bool(target)})"
    name, arguments = [*rest.split(maxsplit=1), ""][:2]
    if name in _TIMERS:
        statement = re.sub(r"^(-[nrpsl] ?\w+\s+|-[oqtc]\s+)*", "", arguments) or "pass"
        return f"{indent}with {RUNNER}.timed(): {target}{statement}"
    return f"{indent}{target}{RUNNER}.run_line_magic({name!a}, {arguments!a})"


def _end_of_statement(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(text)
