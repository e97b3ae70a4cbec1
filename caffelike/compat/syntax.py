"""Reading Python 2 source into a Python 3 syntax tree, with the lines of the original."""

import __future__

import ast
import io
import logging
import re
import tempfile
import tokenize
import warnings
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

# Only those for the grammar. What the code means is decided as it runs.
_FIXERS = "exec metaclass ne paren print repr tuple_params"
RUNTIME = "__caffelike__"  # The name under which translated code finds its runtime module.
CATCHING = "__catching__"
_FUTURES = ("absolute_import", "division", "print_function", "unicode_literals")
_NOW_KEYWORDS = ("async", "await", "nonlocal")


def decode(source: str | bytes) -> str:
    """A byte that is wrong for the declared encoding survives, as it did in a `str`."""
    if isinstance(source, bytes):
        source = source.decode(_encoding(source), "surrogateescape")
    return re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))


def _encoding(source: str | bytes) -> str:
    if isinstance(source, str):
        return "utf-8"
    lines = io.BytesIO(source.decode("utf-8", "replace").encode())
    return tokenize.detect_encoding(lines.readline)[0].removesuffix("-sig")


def futures_in(namespace: Mapping[str, object]) -> tuple[str, ...]:
    """The `__future__` features that were imported into it, which `exec` and `eval` inherit."""
    return tuple(name for name in _FUTURES if namespace.get(name) is getattr(__future__, name))


def parse3(source: str | bytes, filename: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Of escapes such as "\d".
        return ast.parse(source, filename)


def parse2(source: str | bytes, filename: str, futures: Collection[str] = ()) -> ast.Module:
    from fissix.pgen2.parse import ParseError
    from fissix.pgen2.tokenize import TokenError

    _tool()
    text = decode(source)
    lines = text.split("\n")

    def error_at(line: int, message: str) -> SyntaxError:
        line = min(line, len(lines))
        return SyntaxError(message, (filename, line, None, lines[line - 1]))

    try:
        tree = _fix(text + "\n", filename, futures, _encoding(source))
    except ParseError as error:
        raise error_at(error.context[1][0], "invalid syntax") from None
    except TokenError as error:
        raise error_at(error.args[1][0], error.args[0]) from None
    except IndentationError as error:
        raise error_at(error.lineno or 1, error.msg) from None
    origins = _origins(tree)
    try:
        module = parse3(str(tree), filename)
    except SyntaxError as error:
        raise error_at(origins[error.lineno or 1], error.msg) from None
    node: Any
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = origins[node.lineno]
            node.col_offset = node.end_col_offset = -1  # Columns have moved, so mark none.
    return module


@cache
def _tool() -> Any:
    import fissix

    # It stores its grammar as it loads it, and fails if the user's cache folder is read-only.
    with tempfile.TemporaryDirectory() as folder:
        fissix.CACHE_DIR = Path(folder)
        from fissix.refactor import RefactoringTool

        logging.getLogger("RefactoringTool").setLevel(logging.WARNING)
        return RefactoringTool([f"fissix.fixes.fix_{name}" for name in _FIXERS.split()])


def _fix(text: str, filename: str, inherited: Collection[str], encoding: str) -> Any:
    from fissix import pygram, pytree, refactor
    from fissix.pgen2 import driver, token, tokenize

    futures = refactor._detect_future_features(text) | set(inherited)
    grammar = pygram.python_grammar
    if "print_function" in futures:
        grammar = pygram.python_grammar_no_print_statement
    tree = driver.Driver(grammar, convert=pytree.convert).parse_tokens(
        (token.NAME, each[1] + "_", *each[2:]) if each[1] in _NOW_KEYWORDS else each
        for each in tokenize.generate_tokens(io.StringIO(text).readline)
    )
    for leaf in tree.leaves():
        leaf.prefix = leaf.prefix.expandtabs(8).encode(errors="replace").decode()
        if leaf.type == token.INDENT:
            leaf.value = leaf.value.expandtabs(8)
        elif leaf.type == token.STRING:
            leaf.value = _literal(leaf.value, "unicode_literals" in futures, encoding)
        elif leaf.type == token.NUMBER:
            leaf.value = re.sub(r"^0(?=\d+$)", "0o", leaf.value.rstrip("lL"))
    for node in tree.pre_order():
        _fix_node(node)
    tree.future_features = futures
    _tool().refactor_tree(tree, filename)
    return tree


def _fix_node(node: Any) -> None:
    """What fissix's fixers leave, or give another meaning."""
    from fissix import pytree
    from fissix.pgen2 import token

    kind, children = pytree.type_repr(node.type), node.children
    if all(each.type == token.STRING for each in children):
        # Python 3 cannot join "\xff" "a", now that the first is bytes.
        for leaf in children if any(each.value[0] == "b" for each in children) else []:
            value = ast.literal_eval(leaf.value)
            leaf.value = repr(value.encode() if isinstance(value, str) else value)
    elif kind == "except_clause" and len(children) == 4:
        # The target could be anything that can be assigned to. See `scopes.py`.
        children[0].value, children[2].value = f"except {CATCHING}(", ","
        node.append_child(pytree.Leaf(token.RPAR, ")"))
    elif kind == "raise_stmt" and len(children) > 2 and children[2].type == token.COMMA:
        children[0].value = f"raise {RUNTIME}.exception("
        node.append_child(pytree.Leaf(token.RPAR, ")"))
    elif kind == "print_stmt" and str(children[1]) == "()":
        children[1].replace(pytree.Leaf(token.STRING, "'()'"))


def _literal(token: str, is_unicode: bool, encoding: str) -> str:
    """A string as Python 3 spells it. One that is not text becomes bytes."""
    body = token.lstrip("uUbBrR")
    prefix = token.removesuffix(body).lower()
    if body[0] in "fF" or (token.isascii() and "\\" not in body and prefix in ("", "u", "r")):
        return token
    quote = body[:3] if body[:3] in ('"""', "'''") else body[0]
    data = body[len(quote) : -len(quote)].encode(encoding, "surrogateescape")
    value: str | bytes
    with warnings.catch_warnings(action="ignore"):
        if "u" in prefix or (is_unicode and "b" not in prefix):
            escaped = data.decode(encoding, "replace").encode("raw_unicode_escape")
            value = escaped.decode("raw_unicode_escape" if "r" in prefix else "unicode_escape")
            return "u" + repr(value)
        if "r" not in prefix:
            plain = re.sub(rb"\\(.)", _keep_unicode_escape, data, flags=re.DOTALL)
            data = plain.decode("unicode_escape").encode("latin-1")
    is_text = not re.search(r"\\(x[89a-fA-F]|[23][0-7]{2})", body)
    return repr(data.decode(errors="surrogateescape") if is_text or "r" in prefix else data)


def _keep_unicode_escape(match: re.Match[bytes]) -> bytes:
    return b"\\" + match[0] if match[1] in b"uUN" else match[0]


def _origins(tree: Any) -> list[int]:
    """For each line of the fixed source, counted from 1, the line that it came from."""
    known: dict[int, int] = {}
    line = 1
    for leaf in tree.leaves():
        line += leaf.prefix.count("\n")
        if leaf.lineno and leaf.value.strip():
            known.setdefault(line, leaf.lineno)
        line += leaf.value.count("\n")
    origins = [1]
    for number in range(1, line + 2):
        origins.append(known.get(number, origins[-1]))
    return origins
