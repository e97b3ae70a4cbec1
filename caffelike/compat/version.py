"""Which Python a script was written for. None of its code is run.

Proof is syntax, a shebang, or a built-in or a module's member that only one version has. The
script's own proof decides, or else that of the files it imports, or else that of its project.
"""

import ast
import os
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from caffelike.compat import cache
from caffelike.compat.cells import is_notebook, read_notebook
from caffelike.compat.syntax import can_parse, lacks_coding, parse2, parse3
from caffelike.errors import InputError

# Built-ins, modules, their members, and a few calls.
_ONLY_IN = {
    2: {
        "basestring", "cmp", "execfile", "long", "raw_input", "reduce", "reload", "unichr",
        "unicode", "xrange",
        "ConfigParser", "Queue", "StringIO", "Tkinter", "__builtin__", "cPickle", "cStringIO",
        "copy_reg", "itertools.ifilter", "itertools.imap", "itertools.izip",
        "itertools.izip_longest", "string.maketrans", "sys.maxint", "sys.setdefaultencoding",
        "urllib.urlopen", "urllib.urlretrieve", "urllib2", "urlparse", "file()", "print >>",
    },
    3: {
        "FileExistsError", "FileNotFoundError", "ModuleNotFoundError", "PermissionError",
        "asyncio", "caffelike", "collections.abc", "configparser", "dataclasses",
        "functools.lru_cache", "itertools.zip_longest", "math.inf", "os.cpu_count", "os.scandir",
        "pathlib", "queue", "subprocess.run", "time.monotonic", "time.perf_counter", "tkinter",
        "urllib.parse", "urllib.request", "exist_ok=", "open(encoding=)", "open(newline=)",
    },
}  # fmt: skip
_NODES_OF_3 = (
    *(ast.AnnAssign, ast.AsyncFunctionDef, ast.JoinedStr, ast.Match),
    *(ast.NamedExpr, ast.Nonlocal, ast.YieldFrom),
)
_OF_TODAY = {"caffelike", "torch", "dataclasses", "__future__.annotations"}
# A project may hold a data set of a million files.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_IN_FOLDER = 1000, 30_000, 3000
# In a folder that is a project of its own, a virtual environment or a place for packages.
_OF_OTHERS = re.compile(r"\.git|Makefile.config.example|pyvenv.cfg|conda-meta|.*\.dist-info")


class Facts(NamedTuple):
    """Of one file."""

    # The one version that can run it, or 0, and a reason such as "uses xrange (line 3)".
    version: int = 0
    reason: str = ""
    # Why no old Python can run it, or nothing.
    needs_today: str = ""
    imports: Sequence[str] = ()

    @property
    def has_syntax(self) -> bool:
        """Whether the other version could not even read it."""
        return self.reason.startswith("has")


def is_installed(file: Path) -> bool:
    """Whether it is a library's, Python's or ours, and so no part of a project."""
    is_package = bool(re.search(r"/((site|dist)-packages|python3\.\d\d)/", f"/{file.as_posix()}/"))
    own = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
    return is_package or any(map(file.is_relative_to, own))


def find_root(folder: str | Path) -> Path:
    """The top of the project that holds the folder."""
    folder = Path(folder).resolve()
    above = [path for path in (folder, *folder.parents) if not _is_shared(path)]
    in_use = {Path(path).resolve() for path in (os.curdir, *sys.path)}
    candidates = chain(
        (path for path in above if _has(path, ".git", "Makefile.config.example")),
        (path for path in above if _has(path, "LICENSE", "LICENSE.md", "LICENSE.txt")),
        (path for path in reversed(above[1:]) if path in in_use),
        (path for path in above[:2] if _has(path, "README", "README.md", "README.txt")),
    )
    return next(candidates, folder)


def _has(folder: Path, *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in names)


def reached(script: Path, root: Path) -> dict[Path, Facts]:
    """The script, and then the project's files that it imports."""
    on_path = (Path(entry).resolve() for entry in sys.path)
    folders = [script.parent, *(at for at in on_path if at.is_relative_to(root)), root]
    folders = [folder for folder in folders if folder == script.parent or not is_installed(folder)]
    files, found = [script], {}
    for file in files:
        with suppress(OSError):
            found[file] = facts = Facts(*cache.cached(_facts_of, file))
            imported = dict.fromkeys(files_of(facts.imports, [file.parent, *folders]))
            files += [path for path in imported if path not in files]
    return found


def proof_in(files: dict[Path, Facts], root: Path) -> dict[int, str]:
    """The first reason for each version. The script's own yields only to syntax."""
    found = dict[int, str]()
    is_settled = any(facts.version for facts in islice(files.values(), 1))
    for file, facts in files.items():
        if facts.version and (facts.has_syntax or not (found and is_settled)):
            found.setdefault(facts.version, f"{name_in(root, file)} {facts.reason}")
    return found


def proof_in_project(root: Path) -> dict[int, str]:
    """Python 3 only casts doubt on Python 2 here, since a user adds new files to an old project."""
    found = dict[int, str]()
    for file in _sources(root):
        with suppress(OSError, InputError):
            facts = Facts(*cache.cached(_facts_of, file))
            # Today's Jupyter stamps every notebook that it saves with 3.
            if facts.version and (
                not is_notebook(file) or (facts.has_syntax and facts.version < 3)
            ):
                found.setdefault(facts.version, f"{name_in(root, file)} {facts.reason}")
    return found if 2 in found else {}


def _facts_of(file: Path) -> Facts:
    if not is_notebook(file):
        return read_facts(file.read_bytes())
    notebook = read_notebook(file)
    facts, kernel = read_facts(notebook.code), notebook.kernel
    is_backport = facts.version == 3 and kernel == "2" and not facts.has_syntax
    if kernel in ("2", "3") and (is_backport or not facts.version):
        return facts._replace(version=int(kernel), reason=f"was saved by Python {kernel}")
    return facts._replace(reason=facts.reason.partition(" (line")[0])


def files_of(modules: Iterable[str], folders: Sequence[str | Path]) -> Iterator[Path]:
    for module in modules:
        stem = module.lstrip(".").replace(".", "/")
        places = (f"{at}/{stem}{end}" for at in folders for end in ("/__init__.py", ".py"))
        yield from map(Path, islice(filter(os.path.isfile, places), 1))


def name_in(root: Path, file: Path) -> Path:
    return file.relative_to(root) if file.is_relative_to(root) else file


def read_facts(source: str | bytes) -> Facts:
    stop = None
    try:
        try:
            nodes = list(ast.walk(parse3(source)))
        except SyntaxError as error:
            stop = error
            nodes = list(ast.walk(parse2(source)))
    except (SyntaxError, ValueError, RecursionError):  # parse2 does not know every old form.
        nodes, stop = [], stop if "Missing parentheses" in str(stop) else None
    guarded = {inner for node in filter(_is_guard, nodes) for inner in ast.walk(node)}
    certain = [node for node in nodes if node not in guarded]
    imports = [name for node in certain for name in _imported_by(node)]
    new = _OF_TODAY & {*imports, *(name.partition(".")[0] for name in imports)}
    facts = Facts(0, "", f"imports {min(new)}" if new else "", imports)
    if stop and any(map(_is_only_3, nodes)):  # It is Python 3 with a mistake.
        return facts
    if stop:
        return facts._replace(version=2, reason=f"has Python 2 syntax (line {stop.lineno})")
    bound = Counter(name for node in nodes for name in _bound_by(node))
    for node in nodes:
        if _is_only_3(node) or ("print_function" not in bound and _needs_print_function(node)):
            if not can_parse(source, partial(parse3, minor=6)):
                facts = facts._replace(needs_today="has syntax that is newer than Python 3.6")
            return facts._replace(version=3, reason=f"has Python 3 syntax {_line(node)}")
    start = source[:200] if isinstance(source, str) else source[:200].decode("latin-1")
    if shebang := re.match(r"#!.*(python([23]))", start):
        reason = f"asks for {shebang[1]} in its first line"
        return facts._replace(version=int(shebang[2]), reason=reason)
    if any(getattr(node, "attr", "") == "version_info" for node in nodes):
        return facts  # It is written for both.
    otherwise = (3, "is not ASCII, and names no coding") if lacks_coding(source) else (0, "")
    version, reason = next(_uses(certain, bound), otherwise)
    return facts._replace(version=version, reason=reason)


def _uses(nodes: list[ast.AST], bound: Counter[str]) -> Iterator[tuple[int, str]]:
    """What only one version can run. Python 2 is first, since it has backports of modules."""
    imports = (node for node in nodes if isinstance(node, ast.Import))
    modules = {alias.asname or alias.name: alias.name for node in imports for alias in node.names}
    used = [(name, node) for node in nodes for name in _used_by(node, bound, modules)]
    for version, names in _ONLY_IN.items():
        yield from ((version, f"uses {name} {_line(node)}") for name, node in used if name in names)
    if {"division", "range"} & bound.keys():
        return
    assigned = Counter[str]()
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) if _is_quotient(value, set()):
                assigned[name] += 1
    quotients = {name for name in assigned if assigned[name] == bound[name]}
    for node in nodes:
        match node:
            case ast.Call(ast.Name("range"), [*ends]):
                pass
            case ast.Slice(lower, upper):
                ends = [end for end in (lower, upper) if end]
            case _:
                continue
        if any(_is_quotient(end, quotients) for end in ends):
            yield 2, f"takes a quotient for an integer {_line(node)}"


def _is_quotient(node: ast.AST, names: set[str]) -> bool:
    """Whether Python 3 makes a float of it. `names` hold nothing but quotients."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return _is_quotient(left, names) or _is_quotient(right, names)
        case ast.BinOp(op=ast.Div()):
            return True
    return isinstance(node, ast.Name) and node.id in names


def _line(node: ast.AST) -> str:
    return f"(line {getattr(node, 'lineno', 1)})"


def _is_shared(folder: Path) -> bool:
    """Whether it holds unrelated projects, as the home folder and /tmp do."""
    is_sticky = folder.exists() and bool(folder.stat().st_mode & 0o1000)
    return is_sticky or folder in (Path.home(), *Path.home().parents)


def _sources(root: Path) -> Iterator[Path]:
    """The nearest first, and none of an installed package or of another project."""
    folders, count = [root], 0
    for folder in islice(folders, 1 if _is_shared(root) else _MOST_FOLDERS):
        with suppress(OSError), os.scandir(folder) as listing:
            entries = sorted(islice(listing, _MOST_IN_FOLDER), key=lambda entry: entry.name)
            if folder != root and any(_OF_OTHERS.fullmatch(entry.name) for entry in entries):
                continue
            for entry in entries:
                if entry.name.startswith(".") or entry.name.endswith("-packages"):
                    continue
                if entry.name.endswith((".py", ".ipynb")) and entry.is_file():
                    yield Path(entry)
                elif entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry))
            if (count := count + len(entries)) > _MOST_ENTRIES:
                return


def _is_guard(node: ast.AST) -> bool:
    """Whether it is a `try`, an `if` or an old method, such as code for both versions has."""
    if isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(each.type) if each.type else "any" for each in node.handlers)
        return bool(
            re.search(r"\bany\b|Import|Module|NameError|AttributeError|\bException", caught)
        )
    if isinstance(node, ast.If | ast.IfExp):
        return bool(re.search(r"(?i)version|py(thon)?_?[23]|hasattr", ast.unparse(node.test)))
    return isinstance(node, ast.FunctionDef) and node.name in ("__cmp__", "__long__", "__unicode__")


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.alias(name, other):
            return [other or name]
    return []


def _imported_by(node: ast.AST) -> list[str]:
    """The dotted names of modules and members. Those of a relative import begin with a dot."""
    match node:
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module, aliases, level):
            start = "." * level + (module or "")
            return [start, *(f"{start}.{alias.name}" for alias in aliases)]
    return []


def _used_by(node: ast.AST, bound: Counter[str], modules: dict[str, str]) -> list[str]:
    """In the words of `_ONLY_IN`. Any object may have an `imap` of its own."""
    match node:
        case ast.Name(name) if name not in bound:
            return [name] if name == "xrange" or "*" not in bound else []
        case ast.Call(ast.Name("file" | "open" as name), _, keywords) if name not in bound:
            named = [f"{name}({each.arg}=)" for each in keywords]
            return named if "*" in bound else [f"{name}()", *named]
        case ast.BinOp(ast.Name("print"), ast.RShift()):
            return ["print >>"]
        case ast.keyword("exist_ok"):
            return ["exist_ok="]
        case ast.Attribute(ast.Name(owner), member) if owner in modules:
            return [f"{modules[owner]}.{member}"]
    return _imported_by(node)


def _is_only_3(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef(args=args) | ast.Lambda(args) if args.kwonlyargs or args.posonlyargs:
            return True
        case ast.BinOp(op=ast.MatMult()) | ast.AugAssign(op=ast.MatMult()):
            return True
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
