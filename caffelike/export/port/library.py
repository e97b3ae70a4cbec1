"""Copying definitions out of our own files. A port gets those that it uses, and no others."""

import ast
import symtable
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from caffelike.export.port.pruning import decided
from caffelike.export.port.syntax import LINE_LENGTH, wrapped

_ROOT = Path(__file__).parents[2]
_PACKAGES = {"cv2": "opencv-python-headless", "google": "protobuf", "PIL": "pillow"}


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
        self._imports: dict[str, tuple[str, str]] = {"NamedTuple": ("typing", "NamedTuple")}
        self.definitions: dict[str, _Definition] = {}
        for pattern in patterns:
            for file in sorted(_ROOT.glob(pattern)):
                self._add(_standalone(file.read_bytes()))

    @property
    def names(self) -> set[str]:
        return {*self._imports, *self.definitions}

    def _add(self, text: str) -> None:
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
        texts |= {name: wrapped(text) for name, text in replaced.items()}
        origins = {name: module for module, names in [*beside.items()][::-1] for name in names}
        used: set[str] = set()
        waiting = {*wanted, *names_in(ending)}
        while waiting:
            used.add(name := waiting.pop())
            if name in texts and name not in origins:
                texts[name] = decided(texts[name], conditions)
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
        blocks += [_Definition("", wrapped(ending), -1)] if ending else []
        return _joined("\n\n".join(filter(None, sections)), dict.fromkeys(blocks))


def _standalone(source: bytes) -> str:
    """Without mypy's comments, and with `checksum` for `coding.checksum`: a port has no package."""
    tree, lines = ast.parse(source), source.splitlines()
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    ours = {x.name for node in imports if "caffelike" in str(node.module) for x in node.names}
    owners = [node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for node in sorted(owners, key=lambda node: -node.col_offset):
        if isinstance(node, ast.Name) and node.id in ours and node.id.islower():
            line, start = lines[node.lineno - 1], node.col_offset
            lines[node.lineno - 1] = line[:start] + line[start + len(node.id) + 1 :]
    return "".join(line.decode().partition("  # type: ignore")[0] + "\n" for line in lines)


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
    lines = []
    for (origin, _), names in sorted(groups.items()):
        start, listed = f"from {origin} import " if origin else "import ", ", ".join(names)
        lines.append(start + listed if len(start + listed) <= LINE_LENGTH else f"{start}({listed})")
    return wrapped("\n".join(lines))


def _sort_key(name: str) -> tuple[bool, bool, str]:
    return not name.isupper(), not name[0].isupper(), name.lower()


def _joined(text: str, blocks: Iterable[_Definition]) -> str:
    """With two blank lines around functions and classes, and one between paragraphs."""
    before = _Definition("", "", -1)
    for block in blocks:
        if any(x.startswith(("@", "def ", "class ")) for x in (before.text, block.text)):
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
    """The global names that it sets, other than by an import."""
    nodes = [x for x in ast.parse(text).body if not isinstance(x, ast.Import | ast.ImportFrom)]
    return [name for node in nodes for name in sorted(bound_by(node))]


def bound_by(node: ast.AST) -> set[str]:
    """The global names that a statement sets, or sets a part of."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=other):
            return {other or name.partition(".")[0]}
        case ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            return {name}
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.comprehension():
            return set()
    return set().union(*map(bound_by, ast.iter_child_nodes(node)))


def imported_from(module: str, texts: Iterable[str]) -> set[str]:
    nodes = [node for text in texts for node in ast.parse(text).body]
    found = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == module]
    return {alias.name for node in found for alias in node.names}


def _top_module(name: str) -> str:
    return name.split()[0].partition(".")[0]


def packages_for(sources: Mapping[str, str]) -> list[str]:
    """What pip must install for these files."""
    lines = map(str.lstrip, "\n".join(sources.values()).split("\n"))
    found = {_top_module(x.split()[1]) for x in lines if x.startswith(("import ", "from "))}
    outside = found - sys.stdlib_module_names - {Path(name).stem for name in sources}
    return sorted(_PACKAGES.get(name, name).replace("_", "-") for name in outside)


TEMPLATES = "export/port/templates"
# What the layers' code may use.
NN_FILES = ("nn/*.py", "forks/*/nn.py")
LIBRARY = Library(*NN_FILES)
