"""Copying definitions out of source files. A port gets those that it uses, and no others."""

import ast
import subprocess
import symtable
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from caffelike.errors import require
from caffelike.export.port.pruning import decided, without_unused_options

_ROOT = Path(__file__).parents[2]
_PACKAGES = {"cv2": "opencv-python-headless", "google": "protobuf", "PIL": "pillow"}


class Definition(NamedTuple):
    """A statement at the top level of a file. Each name of an import stands alone."""

    text: str
    # The global names that it sets.
    names: frozenset[str] = frozenset()
    # The blank lines and comments before it.
    above: str = ""
    # An import's dotted path, which is the same however the import is spelled.
    path: str = ""


def definitions_in(source: str) -> Iterator[Definition]:
    lines, end = source.split("\n"), 0
    for node in ast.parse(source).body:
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        above, end = "".join(f"{line}\n" for line in lines[end:start]), node.end_lineno or end
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imports_of(node)
        else:
            yield Definition("\n".join(lines[start:end]), _bound_by(node), above)


def imports_in(source: str) -> Iterator[Definition]:
    """Those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imports_of(node)


def _imports_of(node: ast.Import | ast.ImportFrom) -> Iterator[Definition]:
    for alias in node.names:
        [name] = names = _bound_by(alias)
        text, path = f"import {ast.unparse(alias)}", alias.name if alias.asname else name
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            text, path = f"from {module} {text}", f"{module}.{alias.name}"
        yield Definition(text, names, path=path)


def _bound_by(node: ast.AST) -> frozenset[str]:
    """The global names that a statement sets, or sets a part of."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return frozenset([name])
        case ast.alias(name=name, asname=other):
            return frozenset([other or name.partition(".")[0]])
        case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), ctx=ast.Store()):
            return frozenset([name])
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.comprehension():
            return frozenset()
    return frozenset().union(*map(_bound_by, ast.iter_child_nodes(node)))


@cache
def _read_by(text: str) -> list[str]:
    """The global names that a statement reads."""
    tables = [symtable.symtable(text, "port", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return [x.get_name() for x in symbols if x.is_global() and x.is_referenced()]


def needed(definitions: Collection[Definition], wanted: Iterable[str]) -> list[Definition]:
    """Those that set the `wanted` names, and all that they depend on, in their order."""
    names, found = set(wanted), set[Definition]()
    while new := [x for x in definitions if x.names & names and x not in found]:
        found.update(new)
        names.update(*(_read_by(x.text) for x in new))
    return [x for x in definitions if x in found]


def as_file(docstring: str, definitions: Iterable[Definition]) -> str:
    """The imports come first. `formatted` gives the file its layout."""
    unique = dict.fromkeys(definitions)
    imports = sorted((x.text for x in unique if x.path), key=lambda x: "__future__" not in x)
    return "\n".join([docstring, *imports, *(x.above + x.text for x in unique if not x.path)])


def formatted(sources: Mapping[str, str]) -> dict[str, str]:
    """As ruff sorts their imports and lays them out, at 100 columns."""
    from ruff import find_ruff_bin  # Only `port` needs it.

    sorting = ["check", "--select=I", "--fix-only"]
    layout = ["format", "--config=format.skip-magic-trailing-comma=true"]
    options = ["--isolated", "--no-cache", "--quiet", "--line-length=100", *sources]
    with TemporaryDirectory(prefix="caffelike-") as folder:
        for name, text in sources.items():
            Path(folder, name).write_bytes(text.encode())
        for command in (sorting, layout):
            line = [find_ruff_bin(), *command, *options]
            done = subprocess.run(line, cwd=folder, capture_output=True, text=True)
            require(not done.returncode, f"ruff cannot format the port: {done.stderr.strip()}")
        return {name: Path(folder, name).read_bytes().decode() for name in sources}


class Library:
    """The definitions in some files of the package, by name.

    Their imports of caffelike are left out, so the files must define those names between them.
    """

    def __init__(self, *patterns: str) -> None:
        self._patterns = patterns

    @cached_property
    def names(self) -> dict[str, Definition]:
        files = (file for pattern in self._patterns for file in sorted(_ROOT.glob(pattern)))
        found = (x for file in files for x in definitions_in(_standalone(file.read_bytes())))
        return {name: x for x in found for name in x.names if "caffelike" not in x.path}

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        """Without the imports."""
        return {name: x for name, x in self.names.items() if not x.path}

    def write(
        self,
        docstring: str,
        ending: str = "",
        *,
        wanted: Collection[str] = (),
        replaced: Mapping[str, str] = {},
        conditions: Mapping[str, object] = {},
        beside: Mapping[str, Iterable[str]] = {},
        callers: str = "",
    ) -> str:
        """A file that has the `wanted` definitions and `ending`, after all that they need.

        Generated code takes the place of the definitions in `replaced`. Each test of the
        `conditions` is decided now. `beside` has the names to import from the port's other files.
        What the code in `callers` calls loses the options that it leaves out.
        """
        called = needed(self.definitions.values(), _read_by(callers))
        texts = without_unused_options({name: x.text for x in called for name in x.names}, callers)
        texts |= replaced
        origins = {name: module for module, names in beside.items() for name in names}
        offered = [
            x._replace(text=decided(texts.get(name, x.text), conditions))
            for name, x in self.names.items()
            if name not in origins
        ]
        own = [*needed(offered, [*wanted, *_read_by(ending)]), Definition(ending)]
        local = origins.keys() & {name for x in own for name in _read_by(x.text)}
        imports = [f"from {origins[name]} import {name}" for name in local]
        # Whether ruff takes the other files for local ones depends on where it is run.
        head = [Definition("\n".join(["\n# isort: split", *imports]))] if local else []
        return as_file(f'"""{docstring}"""', [*head, *own])


def _standalone(source: bytes) -> str:
    """Without mypy's comments and our errors, and with `checksum` for `coding.checksum`."""
    tree, lines = ast.parse(source), source.splitlines()
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    ours = {x.name for node in imports if "caffelike" in str(node.module) for x in node.names}
    ours = {name for name in ours if name.islower() and f"{name}.".encode() in source}
    owners = [x.value for x in ast.walk(tree) if isinstance(x, ast.Attribute)] if ours else []
    for node in sorted(owners, key=lambda node: -node.col_offset):
        if isinstance(node, ast.Name) and node.id in ours:
            line, start = lines[node.lineno - 1], node.col_offset
            lines[node.lineno - 1] = line[:start] + line[start + len(node.id) + 1 :]
    lines = [line.replace(b"InputError", b"ValueError") for line in lines]
    return "".join(line.decode().partition("  # type: ignore")[0] + "\n" for line in lines)


def packages_for(sources: Mapping[str, str]) -> list[str]:
    """What pip must install for these files."""
    found = {x.path.partition(".")[0] for text in sources.values() for x in imports_in(text)}
    outside = found - sys.stdlib_module_names - {Path(name).stem for name in sources}
    return sorted(_PACKAGES.get(name, name).replace("_", "-") for name in outside)


TEMPLATES = "export/port/templates"
# What the layers' code may use.
NN_FILES = ("nn/*.py", "forks/boxes.py", "forks/*/nn.py")
LIBRARY = Library(*NN_FILES)
