"""Copying definitions out of our own files. A port gets those that it uses, and no others."""

import ast
import re
import symtable
import sys
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from caffelike.export.port.layout import formatted

_ROOT = Path(__file__).parents[2]
_PACKAGES = {"cv2": "opencv-python-headless", "google": "protobuf"}


class _Definition(NamedTuple):
    comment: str
    text: str
    paragraph: int


class Library:
    """The imports and the top-level functions, classes and constants of some files of the package.

    Their imports of caffelike are left out, so the files must define those names between them.
    """

    def __init__(self, *patterns: str) -> None:
        # By name: the module that it is imported from, if any, and what follows `import`.
        self._imports: dict[str, tuple[str, str]] = {}
        self.definitions: dict[str, _Definition] = {}
        for pattern in patterns:
            for file in sorted(_ROOT.glob(pattern)):
                self._add(re.sub(r"  # type: ignore\S*", "", file.read_text(encoding="utf-8")))

    @property
    def names(self) -> set[str]:
        return {*self._imports, *self.definitions}

    def _add(self, text: str) -> None:
        # In a port, `coding.checksum` is `checksum`.
        for names in re.findall(r"^from caffelike\S* import (.*)", text, re.MULTILINE):
            for name in re.findall(r"\b[a-z]\w+", names):
                text = re.sub(rf"(?<![\w.]){name}\.(?=\w)", "", text)
        lines, end, paragraph = text.splitlines(keepends=True), 0, 0
        for node in ast.parse(text).body:
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
            above, own = "".join(lines[end:start]), "".join(lines[start : node.end_lineno])
            end = node.end_lineno or end
            paragraph = len(self.definitions) if above.startswith("\n") else paragraph
            definition = _Definition(above.lstrip("\n"), own.rstrip("\n"), paragraph)
            match node:
                case ast.Import() | ast.ImportFrom() if "caffelike" not in own:
                    for alias in node.names:
                        origin = getattr(node, "module", "")
                        self._imports[alias.asname or alias.name] = origin, ast.unparse(alias)
                case ast.FunctionDef() | ast.ClassDef() | ast.Assign() | ast.AnnAssign():
                    self.definitions |= dict.fromkeys(defined_in(own), definition)

    def write(
        self,
        docstring: str,
        ending: str = "",
        *,
        wanted: Collection[str] = (),
        replaced: Mapping[str, str] = {},
        conditions: Mapping[str, bool] = {},
        beside: Mapping[str, Collection[str]] = {},
    ) -> str:
        """A file that has the `wanted` definitions and `ending`, after all that they need.

        Generated code takes the place of the definitions in `replaced`. Each `if NAME:` of
        `conditions` is decided now. `beside` has the names to import from the port's other files.
        """
        texts = {name: definition.text for name, definition in self.definitions.items()}
        texts |= {name: formatted(text) for name, text in replaced.items()}
        origins = {name: module for module, names in [*beside.items()][::-1] for name in names}
        used: set[str] = set()
        waiting = {*wanted, *names_in(ending)}
        while waiting:
            used.add(name := waiting.pop())
            if name in texts and name not in origins:
                texts[name] = _decided(texts[name], conditions)
                waiting |= names_in(texts[name]) - used

        imports = [self._imports[name] for name in used - origins.keys() if name in self._imports]
        local = _import_lines((origins[name], name) for name in used & origins.keys())
        sections = [f'"""{docstring}"""', import_sections(imports)]
        # Whether ruff takes the other files for local ones depends on where it is run.
        sections.append(local and f"# isort: split\n{local}")
        blocks = [
            _Definition(definition.comment, texts[name], definition.paragraph)
            for name, definition in self.definitions.items()
            if name in used and name not in origins
        ]
        blocks += [_Definition("", formatted(ending), -1)] if ending else []
        return _joined("\n\n".join(filter(None, sections)), dict.fromkeys(blocks))


def _decided(text: str, conditions: Mapping[str, bool]) -> str:
    def branch(match: re.Match[str]) -> str:
        return textwrap.indent(
            textwrap.dedent(match[3 if conditions[match[2]] else 4] or ""), match[1]
        )

    block = r"((?:\1 .*\n)+)"
    pattern = rf"(?m)^( +)if ({'|'.join(conditions)}):\n{block}(?:\1else:\n{block})?"
    text, count = re.subn(pattern, branch, text + "\n")
    return _decided(text.rstrip("\n"), conditions) if count else text.rstrip("\n")


def import_sections(imports: Collection[tuple[str, str]]) -> str:
    """Each import is the module that it is from, if any, and what follows `import`."""
    future = {(a, b) for a, b in imports if a == "__future__"}
    standard = {(a, b) for a, b in imports if _top_module(a or b) in sys.stdlib_module_names}
    sections = future, standard - future, set(imports) - standard
    return "\n\n".join(map(_import_lines, filter(None, sections)))


def _import_lines(imports: Iterable[tuple[str, str]]) -> str:
    """In isort's order: plain imports first, and constants before classes before functions."""
    groups = defaultdict(list)
    for origin, name in sorted(imports, key=lambda pair: _sort_key(pair[1])):
        is_alone = not origin or " as " in name
        groups[origin, name if is_alone else ""].append(name)
    lines = (
        f"from {origin} import {', '.join(names)}".removeprefix("from  ")
        for (origin, _), names in sorted(groups.items())
    )
    return formatted("\n".join(lines))


def _sort_key(name: str) -> tuple[bool, bool, str]:
    return not name.isupper(), not name[0].isupper(), name.lower()


def _joined(text: str, blocks: Iterable[_Definition]) -> str:
    """With two blank lines around functions and classes, and one between paragraphs."""
    before = _Definition("", "", -1)
    for block in blocks:
        if re.search(r"(?m)^(def|class) ", f"{before.text}\n{block.text}"):
            text += "\n\n"
        elif block.paragraph != before.paragraph:
            text += "\n"
        text, before = f"{text}\n{block.comment}{block.text}", block
    return text + "\n"


@cache
def names_in(text: str) -> frozenset[str]:
    """The global names that it reads."""
    tables, names = [symtable.symtable(text, "port", "exec")], set[str]()
    for table in tables:
        tables += table.get_children()
        names.update(
            s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()
        )
    return frozenset(names)


def defined_in(text: str) -> list[str]:
    names = []
    for node in ast.parse(text).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.append(name)
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
                names += [part.id for part in ast.walk(target) if isinstance(part, ast.Name)]
    return names


def imported_from(module: str, texts: Iterable[str]) -> set[str]:
    nodes = [node for text in texts for node in ast.parse(text).body]
    found = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == module]
    return {alias.name for node in found for alias in node.names}


def _top_module(name: str) -> str:
    return re.split(r"[. ]", name)[0]


def packages_for(sources: Mapping[str, str]) -> list[str]:
    """What pip must install for these files."""
    found = re.findall(r"^(?:import|from) (\w+)", "\n".join(sources.values()), re.MULTILINE)
    outside = set(found) - sys.stdlib_module_names - {Path(name).stem for name in sources}
    return sorted(_PACKAGES.get(name, name).replace("_", "-") for name in outside)


TEMPLATES = "export/port/templates"
# What the layers' code may use.
NN_FILES = ("nn/*.py", "forks/*/nn.py")
LIBRARY = Library(*NN_FILES)
