"""Which Python a project was written for. None of its code is run."""

import ast
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from caffelike.compat import cache
from caffelike.compat.syntax import decode, parse2, parse3

NAMES_OF_2 = [
    "basestring", "cmp", "execfile", "long", "raw_input", "reduce", "unichr", "unicode", "xrange",
]  # fmt: skip
MODULES_OF_2 = [
    "ConfigParser", "Queue", "StringIO", "Tkinter", "__builtin__", "cPickle", "cStringIO",
    "copy_reg", "urllib2", "urlparse",
]  # fmt: skip
ATTRIBUTES_OF_2 = [
    "has_key", "ifilter", "imap", "iteritems", "iterkeys", "itervalues", "izip", "izip_longest",
    "maxint", "setdefaultencoding", "xreadlines",
]  # fmt: skip
_MODULES_OF_3 = [
    "asyncio", "configparser", "dataclasses", "pathlib", "queue", "tkinter", "urllib.request",
]  # fmt: skip
WORDS_OF_2 = "|".join(NAMES_OF_2 + MODULES_OF_2 + ATTRIBUTES_OF_2)
_MAY_SHOW_2 = re.compile(rf"\b({WORDS_OF_2}|python2|print\s*>>|reload|file\s*\()")
_NODES_OF_3 = (
    *(ast.AnnAssign, ast.AsyncFunctionDef, ast.JoinedStr, ast.Match, ast.MatMult),
    *(ast.NamedExpr, ast.Nonlocal, ast.YieldFrom),
)
# A project may hold a data set of a million files.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_IN_FOLDER = 1000, 30_000, 3000


class Choice(NamedTuple):
    version: int
    reason: str


def find_root(folder: str | Path) -> Path:
    """The top of the project that holds the folder."""
    folder = Path(folder).resolve()
    above = [path for path in (folder, *folder.parents) if not _is_shared(path)]
    in_use = {Path(path).resolve() for path in (os.curdir, *sys.path)}
    candidates = chain(
        filter(is_separate, above),
        (path for path in above if _has(path, "LICENSE", "LICENSE.md", "LICENSE.txt")),
        (path for path in reversed(above[1:]) if path in in_use),
        (path for path in above[:2] if _has(path, "README", "README.md", "README.txt")),
    )
    return next(candidates, folder)


def is_separate(folder: Path) -> bool:
    """Whether a project starts here, even inside another: a repository, or a copy of Caffe."""
    return _has(folder, ".git", "Makefile.config.example")


def _has(folder: Path, *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in names)


def decide(folder: str | Path) -> Choice:
    """Python 2 if any source file in or below the folder shows it."""
    slot = "signs", os.path.abspath(folder)
    before, seen = cache.load(slot) or {}, {}
    choice = Choice(3, "no file shows Python 2")
    for path in _sources(Path(folder)):
        with suppress(OSError):
            status = path.stat()
            key = str(path), status.st_mtime_ns, status.st_size
            seen[key] = before[key] if key in before else _sign_in_file(path)
            if seen[key]:
                choice = Choice(2, f"{path.relative_to(folder)} {seen[key]}")
                break
    if seen != before:
        cache.save(slot, seen)
    return choice


def _sign_in_file(path: Path) -> str:
    """Of a notebook, only the syntax counts, since one cell may define another's names."""
    if path.suffix != ".ipynb":
        return sign_of_2(path.read_bytes())
    with suppress(ValueError, LookupError, AttributeError, TypeError):  # It may be damaged.
        notebook = json.loads(path.read_bytes())
        cells = notebook.get("cells") or notebook["worksheets"][0]["cells"]
        for number, cell in enumerate((c for c in cells if c["cell_type"] == "code"), 1):
            if sign_of_2("".join(cell.get("source", cell.get("input")))).startswith("has"):
                return f"has Python 2 syntax (cell {number})"
    return ""


def sign_of_2(source: str | bytes) -> str:
    """Why only Python 2 can run this source, or nothing. Most Python 3 is told by one parse."""
    text = source if isinstance(source, str) else source.decode("latin-1")
    if not _MAY_SHOW_2.search(text):
        with suppress(SyntaxError, ValueError, RecursionError):
            tree = parse3(source, "")
            if "range(" not in text or not _range_of_quotient(list(ast.walk(tree))):
                return ""
    found = sign(source)
    return found.reason if found and found.version == 2 else ""


def is_only_3(source: str | bytes) -> bool:
    try:
        parse3(source, "")
    except (SyntaxError, ValueError, RecursionError):
        return False
    return getattr(sign(source), "version", 2) == 3


def sign(source: str | bytes) -> Choice | None:
    """The one version that can run this source, with a reason such as "uses xrange (line 3)"."""
    start = source[:200] if isinstance(source, str) else source[:200].decode("latin-1")
    try:
        tree = parse3(source, "")
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        return Choice(2, f"has Python 2 syntax (line {line})") if _reads_on(source, line) else None
    except RecursionError:
        return None
    nodes, certain = list(ast.walk(tree)), list(_unguarded(tree))
    bound = {name for node in nodes for name in _bound_by(node)}
    if any(map(_is_only_3, nodes)) or (
        "print_function" not in bound and any(map(_needs_print_function, nodes))
    ):
        return Choice(3, "can be read only by Python 3")
    if shebang := re.match(r"#!.*python([23])", start):
        return Choice(int(shebang[1]), f"asks for python{shebang[1]} in its first line")
    for version, find in ((2, _name_of_2), (3, _name_of_3)):
        for node in certain:
            if name := find(node, bound):
                return Choice(version, f"uses {name} (line {getattr(node, 'lineno', 1)})")
    if "division" not in bound and (line := _range_of_quotient(nodes)):
        return Choice(2, f"gives range a quotient (line {line})")
    return None


def _range_of_quotient(nodes: list[ast.AST]) -> int | None:
    """The line of a `range(n / 2)`, or of a `range(half)` whose name is given no other value."""
    bindings = Counter(name for node in nodes for name in _bound_by(node))
    quotients = set()
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.BinOp(op=ast.Div())) if bindings[name] == 1:
                quotients.add(name)
    for node in nodes if "range" not in bindings else ():
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range":
            for each in node.args:
                if (
                    isinstance(getattr(each, "op", 0), ast.Div)
                    or getattr(each, "id", 0) in quotients
                ):
                    return node.lineno
    return None


def _reads_on(source: str | bytes, line: int) -> bool:
    """Whether Python 2 gets past the line at which Python 3 stopped."""
    try:
        return not any(map(_is_only_3, ast.walk(parse2(source, ""))))
    except SyntaxError as error:
        return (error.lineno or 0) > line and "print " in decode(source).split("\n")[line - 1]
    except (ValueError, RecursionError):
        return False


def _is_shared(folder: Path) -> bool:
    """Whether it holds unrelated projects, as the home folder and /tmp do."""
    is_sticky = folder.exists() and bool(folder.stat().st_mode & 0o1000)
    return is_sticky or folder in (Path.home(), *Path.home().parents)


def _sources(root: Path) -> Iterator[Path]:
    """The nearest first, and none of an installed package or of another project."""
    folders, count = [root], 0
    for folder in islice(folders, _MOST_FOLDERS):
        with suppress(OSError), os.scandir(folder) as listing:
            entries = sorted(islice(listing, _MOST_IN_FOLDER), key=lambda entry: entry.name)
            if folder != root and (_has(folder, "pyvenv.cfg", "conda-meta") or is_separate(folder)):
                continue
            if any(entry.name.endswith(".dist-info") for entry in entries) and folder != root:
                continue
            for entry in entries:
                if entry.name.startswith(".") or entry.name.endswith("-packages"):
                    continue
                if entry.name.endswith((".py", ".ipynb")) and entry.is_file():
                    yield Path(entry)
                elif entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry))
            count += len(entries)
        if count > _MOST_ENTRIES or _is_shared(root.resolve()):
            return


def _unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out what code for both versions keeps under a `try` or a test of the version."""
    yield node
    if isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(each.type) if each.type else "any" for each in node.handlers)
        if re.search(r"\bany\b|Import|Module|NameError|AttributeError|\bException", caught):
            return
    if isinstance(node, ast.If | ast.IfExp) and re.search(
        r"(?i)version|py(thon)?_?[23]|hasattr", ast.unparse(node.test)
    ):
        return
    for child in ast.iter_child_nodes(node):
        yield from _unguarded(child)


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.Attribute(_, name, ast.Store()):
            return [name]
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.alias(name, other):
            return [other or name]
    return []


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [node.module or ""]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _name_of_2(node: ast.AST, bound: set[str]) -> str | None:
    match node:
        case ast.Name(name) if name in NAMES_OF_2 and not {name, "*"} & bound:
            return name
        case ast.Name("xrange") if "xrange" not in bound:
            return "xrange"
        case ast.Attribute(owner, name) if name in ATTRIBUTES_OF_2 and name not in bound:
            is_portable = "pandas" in bound or "pd" in bound or ast.unparse(owner) == "six"
            return None if is_portable else name
        case ast.Call(ast.Name("file" | "reload" as name)) if not {name, "*"} & bound:
            return name
        case ast.ImportFrom("itertools", aliases):
            return next((each.name for each in aliases if each.name in ATTRIBUTES_OF_2), None)
        case ast.BinOp(ast.Name("print"), ast.RShift()):
            return "print >>"
    return next((name for name in _imported_by(node) if name in MODULES_OF_2), None)


def _name_of_3(node: ast.AST, bound: set[str]) -> str | None:
    match node:
        case ast.keyword("exist_ok"):
            return "exist_ok"
        case ast.Call(ast.Name("open"), _, keywords) if "open" not in bound:
            return next((k.arg for k in keywords if k.arg in ("encoding", "newline")), None)
    return next((name for name in _imported_by(node) if name in _MODULES_OF_3), None)


def _is_only_3(node: ast.AST) -> bool:
    match node:
        case ast.arguments():
            return bool(node.kwonlyargs or node.posonlyargs)
        case ast.arg(annotation=extra) | ast.FunctionDef(returns=extra) | ast.Raise(cause=extra):
            return extra is not None
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return any(isinstance(item, ast.Starred) for item in items)
        case ast.Dict(keys):
            return None in keys
        case ast.Call(ast.Name("super"), []):
            return True
        case ast.Call(_, arguments):
            return any(isinstance(each, ast.Starred) for each in arguments[:-1])
        case ast.ClassDef(keywords=keywords):
            return bool(keywords)
    return isinstance(node, _NODES_OF_3)


def _needs_print_function(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("print"), arguments, keywords):
            return bool(keywords) or any(isinstance(each, ast.Starred) for each in arguments)
    return False
