"""What a project's Python code imports and names. It is parsed, and never run."""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from caffelike.compat.cells import is_notebook, read_notebook
from caffelike.compat.syntax import lacks_coding, parse
from caffelike.errors import InputError


@dataclass
class Source:
    file: Path
    errors: list[str] = field(default_factory=list)
    # Those that are imported whenever the file is, and not under a `def`, `try` or `if`.
    imports: set[str] = field(default_factory=set)
    # Such as caffe.io.load_image, however the file has imported it.
    names: set[str] = field(default_factory=set)
    # Without those that it gives to a `save`. The end of a computed path begins with "...".
    strings: set[str] = field(default_factory=set)
    # Whether running the file does more than to define things.
    acts: bool = False
    needs_arguments: bool = False
    lacks_coding: bool = False

    def add(self, tree: ast.Module) -> None:
        aliases, renamed = {}, dict[ast.AST, str]()
        for node in ast.walk(tree):
            for alias, name in _imported(node):
                aliases[alias] = name if alias != name.partition(".")[0] else alias
                self.names.add(name)
            match node:
                case ast.Constant(str(text)):
                    self.strings.add(renamed.get(node, text))
                case ast.BinOp(_, ast.Add(), ast.Constant(str(text)) as end):
                    renamed.setdefault(end, f"...{text}")
                case ast.Call(ast.Attribute(attr="join"), [_, *_, ast.Constant(str(text)) as end]):
                    renamed.setdefault(end, f".../{text}")
                case ast.Call(ast.Attribute(attr="save"), [saved]):
                    renamed.update(dict.fromkeys(ast.walk(saved), ""))
            self.needs_arguments |= _is_required_argument(node)
        self.imports.update(name for node in tree.body for _, name in _imported(node))
        self.names.update(filter(None, (_full_name(node, aliases) for node in ast.walk(tree))))
        self.acts |= any(map(_acts, tree.body))


def _imported(node: ast.AST) -> list[tuple[str, str]]:
    """Each name that the statement binds, and the full name of what it stands for."""
    if isinstance(node, ast.Import):
        return [(each.asname or each.name.partition(".")[0], each.name) for each in node.names]
    if isinstance(node, ast.ImportFrom):
        start = "." * node.level + (f"{node.module}." if node.module else "")
        return [(each.asname or each.name, start + each.name) for each in node.names]
    return []


def _full_name(node: ast.AST, aliases: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        owner = _full_name(node.value, aliases)
        return owner and f"{owner}.{node.attr}"
    return aliases.get(node.id) if isinstance(node, ast.Name) else None


def _is_required_argument(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(ast.Attribute(attr="argv") | ast.Name("argv"), ast.Constant(int(at))):
            return at > 0
        case ast.Call(ast.Attribute(attr="add_argument"), [ast.Constant(str(name)), *_]):
            text = ast.unparse(node)
            is_optional = name.startswith("-") or "nargs='?'" in text or "nargs='*'" in text
            return "required=True" in text or not is_optional
    return False


def _acts(node: ast.stmt) -> bool:
    match node:
        case ast.If(test, body):
            asks = "__name__" in ast.unparse(test) or "argv" in ast.unparse(test)
            return asks or any(isinstance(each, ast.For | ast.While | ast.With) for each in body)
        case ast.Assign(value=ast.Call(function)):
            return ast.unparse(function).endswith(("Net", "Solver", "get_solver", "Classifier"))
        case ast.Expr(ast.Tuple()):  # Python 2's print statement is read as one.
            return True
        case ast.Expr(ast.Call(function)):
            return not ast.unparse(function).startswith(("sys.path", "matplotlib", "warnings"))
    return isinstance(node, ast.For | ast.While | ast.With)


def read_source(file: Path) -> Source:
    source = Source(file)
    try:
        code = read_notebook(file).code if is_notebook(file) else file.read_bytes()
        source.add(parse(code))
        source.lacks_coding = lacks_coding(code)
    except (InputError, OSError) as error:
        source.errors.append(str(error))
    except (SyntaxError, ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        source.errors.append(f"{file} (line {line}) is neither Python 2 nor 3")
    return source


class Modules:
    """Scripts extend `sys.path` as they run, so a module is looked for in the whole project."""

    def __init__(self, files: list[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            if file.suffix in (".py", ".pyx"):
                # A script may also import the __init__.py beside it by that name.
                parts = file.with_suffix("").parts
                for start in range(len(parts)):
                    self._by_name[".".join(parts[start:]).removesuffix(".__init__")].append(file)
        self.read, self.along = cache(read_source), cache(self._along)

    def find(self, name: str, user: Path) -> Path | None:
        """The nearest module of that name."""
        if name.startswith("."):
            rest = name.lstrip(".")
            package = user.parts[: len(rest) - len(name)]
            name = ".".join(filter(None, (*package, rest)))
        elif name.partition(".")[0] in ("caffe", *sys.stdlib_module_names):
            return None
        found = self._by_name.get(name, [])
        return min(found, key=lambda file: _distance(file, user), default=None)

    def _along(self, name: str, user: Path) -> list[Path]:
        """For a.b.c, those of a, a.b and a.b.c that are modules of the project."""
        ends = [
            at for at, letter in enumerate(f"{name}.") if letter == "." and name[:at].strip(".")
        ]
        return [file for end in ends if (file := self.find(name[:end], user))]

    def reached(self, start: Path) -> Iterator[Source]:
        """The file, and the project's modules that importing it imports."""
        waiting = [start]
        for file in waiting:
            if file.suffix != ".pyx":
                yield (source := self.read(file))
                found = (each for name in sorted(source.imports) for each in self.along(name, file))
                waiting += [each for each in dict.fromkeys(found) if each not in waiting]

    def folder_of(self, name: str, user: Path) -> Path | None:
        """The folder that must be on Python's path, if the project has that module."""
        module = self.find(name, user)
        return module and module.parents[name.count(".") + (module.stem == "__init__" != name)]

    def lacking_folders(self, script: Path) -> list[Path]:
        """Those that a script imports from, if it leaves it to the user to put them on the path."""
        sources = list(self.reached(script))
        if any(name.startswith(("sys.path", "site.")) for each in sources for name in each.names):
            return []
        return [
            folder
            for source in sources
            for name in sorted(source.imports)
            if name[0] != "." and (folder := self.folder_of(name.partition(".")[0], source.file))
            if folder not in (script.parent, source.file.parent)
        ]


def _distance(file: Path, user: Path) -> tuple[int, int]:
    steps = Path(os.path.relpath(file.parent, user.parent)).parts
    return steps.count(".."), len(steps)
