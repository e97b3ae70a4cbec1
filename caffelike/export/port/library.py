"""The definitions that generated code may use. A file gets a copy of those that it does."""

import ast
import re
import sys
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from caffelike.export.port.syntax import formatted

_PACKAGES = {"cv2": "opencv-python-headless"}


class Library:
    def __init__(self, *files: Path) -> None:
        self._imports: dict[str, str] = {}
        # By name: the blank lines and comments above it, and its text.
        self._definitions: dict[str, tuple[str, str]] = {}
        for file in files:
            self.add(file)

    @property
    def names(self) -> set[str]:
        return {*self._imports, *self._definitions}

    def add(self, file: Path) -> None:
        """Take in a Python file's imports, and its top-level functions, classes and constants."""
        text = re.sub(r"  # type: ignore\S*", "", file.read_text(encoding="utf-8"))
        lines, end = text.splitlines(keepends=True), 0
        for node in ast.parse(text).body:
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
            above, own = "".join(lines[end:start]), "".join(lines[start : node.end_lineno])
            end = node.end_lineno or end
            match node:
                case ast.Import() | ast.ImportFrom() if "caffelike" not in own:
                    opening = own.partition("import ")[0]
                    for alias in node.names:
                        statement = f"{opening}import {ast.unparse(alias)}"
                        self._imports[alias.asname or alias.name] = statement
                case (
                    ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.Assign(targets=[ast.Name(id=name)])
                    | ast.AnnAssign(target=ast.Name(id=name))
                ):
                    self._definitions[name] = above, own

    def write(
        self,
        docstring: str,
        ending: str,
        replaced: Mapping[str, str] | None = None,
        in_model: Collection[str] = (),
    ) -> str:
        """A file of `ending`, after all that it needs. Names `in_model` come from model.py."""
        texts = {name: own for name, (_, own) in self._definitions.items()} | dict(replaced or {})
        used: set[str] = set()
        waiting = [ending]
        while waiting:
            for name in _names_in(waiting.pop()) - used:
                used.add(name)
                if name in texts and name not in in_model:
                    waiting.append(texts[name])
        parts = [f'"""{docstring}"""\n\n']
        parts += [f"{line}\n" for name, line in self._imports.items() if name in used]
        if borrowed := sorted(used.intersection(in_model)):
            # Whether ruff takes model.py for a local file depends on where it is run.
            parts.append(f"\n# isort: split\nfrom model import {', '.join(borrowed)}\n")
        for name, (above, _) in self._definitions.items():
            if name in used and name not in borrowed:
                parts.append(above + texts[name].rstrip("\n") + "\n")
        return formatted("".join(parts) + "\n\n" + ending + "\n")


@cache
def _names_in(text: str) -> frozenset[str]:
    """Those that it reads but does not bind."""
    nodes = list(ast.walk(ast.parse(text)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return frozenset(node.id for node in names) - bound


def defined_in(text: str) -> list[str]:
    return [n.name for n in ast.parse(text).body if isinstance(n, ast.FunctionDef | ast.ClassDef)]


def packages_for(*texts: str) -> list[str]:
    """What pip must install for these files."""
    found = re.findall(r"^(?:import|from) (\w+)", "\n".join(texts), re.MULTILINE)
    outside = set(found) - sys.stdlib_module_names - {"model"}
    return sorted(_PACKAGES.get(name, name) for name in outside)


_LAYERS = ("layers", "forks", "detection")
_FILES = ("settings", *_LAYERS, "fillers", "databases", "batches", "losses", "optimizers", "loop")
LIBRARY = Library(*(Path(__file__).with_name("templates") / f"{name}.py" for name in _FILES))
