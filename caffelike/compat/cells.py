"""Reading a notebook's code cells."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

from caffelike.compat.syntax import can_parse
from caffelike.errors import InputError, error_context, require

_OF_IPYTHON = re.compile(r"(?m)^([ \t]*)([\w., \t]+=[ \t]*)?[!%](\\\n|.)*")
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time|prun|capture)")


class Notebook(NamedTuple):
    cells: list[str]
    # "2" or "3", if it says which Python saved it.
    kernel: str

    @property
    def code(self) -> str:
        """What is plain Python in it, to be read and not run."""
        return "\n".join(map(_plain_python, self.cells))


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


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
    major = str(info.get("version", ""))[:1] or str(kernel.get("name", "")).removeprefix("python")
    return Notebook([text.replace("\r\n", "\n") for text in texts], major)


def _plain_python(cell: str) -> str:
    """Within a string or a bracket, % and ! are Python's, so the cell is first tried as it is."""
    forms = () if _OTHER_LANGUAGE.match(cell) else (cell, _OF_IPYTHON.sub(r"\1pass", cell))
    return next(filter(can_parse, forms), "")
