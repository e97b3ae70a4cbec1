"""Which Python a script was written for. None of its code is run.

Proof is syntax, a shebang, or a built-in or a module's member that only one version has. The
script's own proof decides, or else that of the files it imports, or else that of its project.
"""

import ast
import json
import os
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from caffelike.compat import cache
from caffelike.compat.cells import is_notebook, read_notebook
from caffelike.compat.syntax import parse, parse2, parse3
from caffelike.errors import InputError

_BUILTINS = {
    2: {
        "basestring", "cmp", "execfile", "long", "raw_input", "reduce", "reload", "unichr",
        "unicode", "xrange",
    },
    3: {"FileExistsError", "FileNotFoundError", "ModuleNotFoundError", "PermissionError"},
}  # fmt: skip
_MODULES_AND_MEMBERS = {
    2: {
        "ConfigParser", "Queue", "StringIO", "Tkinter", "__builtin__", "cPickle", "cStringIO",
        "copy_reg", "itertools.ifilter", "itertools.imap", "itertools.izip",
        "itertools.izip_longest", "string.maketrans", "sys.maxint", "sys.setdefaultencoding",
        "urllib.urlopen", "urllib.urlretrieve", "urllib2", "urlparse",
    },
    3: {
        "asyncio", "caffelike", "collections.abc", "configparser", "dataclasses",
        "functools.lru_cache", "itertools.zip_longest", "math.inf", "os.cpu_count", "os.scandir",
        "pathlib", "queue", "subprocess.run", "time.monotonic", "time.perf_counter", "tkinter",
        "urllib.parse", "urllib.request",
    },
}  # fmt: skip
_WORDS_OF_2 = "|".join(
    sorted(name.rpartition(".")[2] for name in _BUILTINS[2] | _MODULES_AND_MEMBERS[2])
)
_MAY_SHOW_2 = re.compile(rf"\b({_WORDS_OF_2}|python2|print\s*>>|file\s*\()")
_NODES_OF_3 = (
    *(ast.AnnAssign, ast.AsyncFunctionDef, ast.JoinedStr, ast.Match),
    *(ast.NamedExpr, ast.Nonlocal, ast.YieldFrom),
)
_OF_TODAY = {"caffelike", "torch", "dataclasses", "__future__.annotations"}
# A project may hold a data set of a million files.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_IN_FOLDER = 1000, 30_000, 3000


class Choice(NamedTuple):
    version: int
    reason: str


class Facts(NamedTuple):
    """Of one file."""

    # The one version that can run it, or 0, and why.
    version: int
    reason: str
    # Why no old Python can run it, or nothing.
    needs_today: str
    imports: list[str]


def is_installed(file: Path) -> bool:
    """Whether it is a library's, Python's or ours, and so no part of a project."""
    is_package = "site-packages" in file.parts or "dist-packages" in file.parts
    own = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
    return is_package or any(map(file.is_relative_to, own))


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


def reached(script: Path, root: Path) -> dict[Path, Facts]:
    """The script, and then the project's files that it imports."""
    on_path = (Path(entry).resolve() for entry in sys.path)
    folders = [script.parent, *(at for at in on_path if at.is_relative_to(root)), root]
    folders = [folder for folder in folders if folder == script.parent or not is_installed(folder)]
    files, found = [script], {}
    for file in files:
        with suppress(OSError):
            found[file] = facts = _inspect(file)
            imported = dict.fromkeys(_files_of(facts.imports, [file.parent, *folders]))
            files += [path for path in imported if path not in files]
    return found


def proof_in(files: dict[Path, Facts], root: Path) -> Choice | None:
    """The first file's own proof yields only to syntax, with which no real Python would run."""
    found = dict[int, Choice]()
    is_settled = any(facts.version for facts in islice(files.values(), 1))
    for file, (version, reason, *_) in files.items():
        if version and not (found and is_settled and not reason.startswith("has")):
            found.setdefault(version, Choice(version, f"{name_in(root, file)} {reason}"))
    return agreed(list(found.values()))


def agreed(signs: list[Choice]) -> Choice | None:
    if len(signs) > 1:
        raise conflict(signs[0].reason, signs[1].reason)
    return next(iter(signs), None)


def conflict(first: str, second: str) -> InputError:
    return InputError(
        f"{first}, but {second}; choose with --python 2 or --python 3, "
        "or with CAFFELIKE_PYTHON in the environment"
    )


def _inspect(file: Path) -> Facts:
    def inspect() -> tuple[int, str, str, list[str]]:
        source, found = _of_notebook(file) if is_notebook(file) else (stored, sign(stored))
        imports, needs_today = [], ""
        with suppress(SyntaxError, ValueError, RecursionError):
            imports = [name for node in _unguarded(parse(source)) for name in _imported_by(node)]
        for name in imports:
            if new := _OF_TODAY & {name, name.partition(".")[0]}:
                needs_today = f"imports {new.pop()}"
        if found and found.reason.startswith("has Python 3"):
            try:
                parse3(source, minor=6)
            except SyntaxError:
                needs_today = "has syntax that is newer than Python 3.6"
        return *(found or (0, "")), needs_today, imports

    stored = file.read_bytes()
    return Facts(*cache.cached(("facts", file), stored, inspect))


def _of_notebook(file: Path) -> tuple[str, Choice | None]:
    """The code counts first, since today's Jupyter stamps every notebook that it saves with 3."""
    notebook = read_notebook(file)
    found = sign(code := notebook.code)
    if found and (found.version == 2 or notebook.kernel != "2" or found.reason.startswith("has")):
        return code, Choice(found.version, found.reason.partition(" (line")[0])
    if notebook.kernel in ("2", "3"):
        return code, Choice(int(notebook.kernel), f"was saved by Python {notebook.kernel}")
    return code, None


def _files_of(modules: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    for module in modules:
        stem = module.lstrip(".").replace(".", "/")
        places = (f"{at}/{stem}{end}" for at in folders for end in ("/__init__.py", ".py"))
        yield from map(Path, islice(filter(os.path.isfile, places), 1))


def name_in(root: Path, file: Path) -> Path:
    return file.relative_to(root) if file.is_relative_to(root) else file


def signs_of_project(root: Path) -> list[Choice]:
    """Python 3 needs no proof, so the search for it only begins once a file shows Python 2."""
    slot = "signs", os.path.abspath(root)
    before, seen, found = cache.load(slot) or {}, {}, []
    for version in (2, 3):
        for path in _sources(root):
            with suppress(OSError):
                status = path.stat()
                key = version, str(path), status.st_mtime_ns, status.st_size
                seen[key] = before[key] if key in before else _sign_in_file(path, version)
                if seen[key]:
                    found.append(Choice(version, f"{name_in(root, path)} {seen[key]}"))
                    break
        if not found:
            break
    if seen != before:
        cache.save(slot, seen)
    return found


def _sign_in_file(path: Path, version: int) -> str:
    """Of a notebook, only Python 2's syntax counts, since one cell may define another's names."""
    if path.suffix != ".ipynb":
        return (sign_of_2 if version == 2 else _sign_of_3)(path.read_bytes())
    if version == 3:
        return ""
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
            tree = parse3(source)
            if "range(" not in text or not _range_of_quotient(list(ast.walk(tree))):
                return ""
    found = sign(source)
    return found.reason if found and found.version == 2 else ""


def _sign_of_3(source: bytes) -> str:
    with suppress(SyntaxError, ValueError, RecursionError):
        parse3(source)  # This spares the slow parse of Python 2.
        if (found := sign(source)) and found.version == 3:
            return found.reason
    return ""


def sign(source: str | bytes) -> Choice | None:
    """The one version that can run this source, with a reason such as "uses xrange (line 3)"."""
    start = source[:200] if isinstance(source, str) else source[:200].decode("latin-1")
    try:
        tree = parse3(source)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        return Choice(2, f"has Python 2 syntax (line {line})") if _reads_on(source, line) else None
    except RecursionError:
        return None
    nodes = list(ast.walk(tree))
    if line := _syntax_of_3(nodes):
        return Choice(3, f"has Python 3 syntax (line {line})")
    if shebang := re.match(r"#!.*python([23])", start):
        return Choice(int(shebang[1]), f"asks for python{shebang[1]} in its first line")
    bound = {name for node in nodes for name in _bound_by(node)}
    modules = {
        alias.asname or alias.name: alias.name
        for node in nodes
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    if any(getattr(node, "attr", "") == "version_info" for node in nodes):
        return None  # It is written for both.
    certain = list(_unguarded(tree))
    for version in (2, 3):  # Python 2 has backports of some of Python 3's modules.
        for node in certain:
            if name := _name_of(version, node, bound, modules):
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
        return not any(map(_is_only_3, ast.walk(parse2(source))))
    except SyntaxError as error:  # It may have a form that parse2 does not know.
        text = source if isinstance(source, str) else source.decode("latin-1")
        return (error.lineno or 0) > line and "print " in "".join(
            text.splitlines()[line - 1 : line]
        )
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
    """Leaves out what code for both versions keeps in a `try`, an `if` or an old method."""
    yield node
    if isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(each.type) if each.type else "any" for each in node.handlers)
        if re.search(r"\bany\b|Import|Module|NameError|AttributeError|\bException", caught):
            return
    if isinstance(node, ast.If | ast.IfExp) and re.search(
        r"(?i)version|py(thon)?_?[23]|hasattr", ast.unparse(node.test)
    ):
        return
    if isinstance(node, ast.FunctionDef) and node.name in ("__cmp__", "__long__", "__unicode__"):
        return
    for child in ast.iter_child_nodes(node):
        yield from _unguarded(child)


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


def _name_of(version: int, node: ast.AST, bound: set[str], modules: dict[str, str]) -> str | None:
    """What the node uses that only this version has. Any object may have an `imap` of its own."""
    match node:
        case ast.Name(name) if name in _BUILTINS[version] and name not in bound:
            return name if name == "xrange" or "*" not in bound else None
        case ast.Call(ast.Name("file")) if version == 2 and not {"file", "*"} & bound:
            return "file"
        case ast.BinOp(ast.Name("print"), ast.RShift()) if version == 2:
            return "print >>"
        case ast.keyword("exist_ok") if version == 3:
            return "exist_ok"
        case ast.Call(ast.Name("open"), _, keywords) if version == 3 and "open" not in bound:
            return next((k.arg for k in keywords if k.arg in ("encoding", "newline")), None)
        case ast.Attribute(ast.Name(owner), member) if owner in modules:
            names = [f"{modules[owner]}.{member}"]
        case _:
            names = _imported_by(node)
    return next((name for name in names if name in _MODULES_AND_MEMBERS[version]), None)


def _syntax_of_3(nodes: list[ast.AST]) -> int | None:
    """The line of something that Python 2 cannot read."""
    has_function = any("print_function" in _bound_by(node) for node in nodes)
    for node in nodes:
        if _is_only_3(node) or (not has_function and _needs_print_function(node)):
            return getattr(node, "lineno", 1)
    return None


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
