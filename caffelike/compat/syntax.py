"""Reading source of either Python, to see its imports and names. The result is never run."""

import ast
import re
import warnings
from collections.abc import Callable

_STRING_OR_COMMENT = re.compile(
    r"""\#.* | (?:\b[uU](?=[rR]['"]))?(?:\b[bBrRuU]{1,2})?
    (?: ('''|\"\"\")(?:\\[\s\S]|[^\\])*?\1 | (['"])(?:\\[\s\S]|[^\\\n])*?\2 )""",
    re.VERBOSE,
)
_CODING = re.compile(rb"\xef\xbb\xbf|(.*\n)?[ \t\f]*#.*coding[:=]")
# Each makes a form of Python 2 into something that Python 3 can parse, on the same line.
_OLD_FORMS = {
    r"(?<![\w.])(print|exec)\b(?= *(\\\n|[\w'`\[{~]|\.\d))(?! *(if|else|as|in|is)\b)": r"\1,",
    r"\bexcept\b([^:\n]+), *(?:\w[\w.]*|\([\w, ]+\)) *:": r"except \1:",
    r"\braise\b(?=.*,)(?!.*\bfrom\b)": "_ =",
    r"\b(?:0+(?=\d)(?<![.]0)(\d+)|(0[xX][\da-fA-F]+|\d+)[lL])\b": r"\1\2",
    r"\b(async|await|nonlocal|True|False)\b(?! +(?!and|or|if|else|in|is|for)\w)": r"\1_",
    r"(\blambda *|\bdef +\w+ *\((?:[^()]*,)? *)\(([\w, ]+)\)": r"\1\2",
    r", *\)": ")",
    "<>": "!=",
    "`": "",
}


def parse3(source: str | bytes, minor: int | None = None) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Of escapes such as "\d".
        return ast.parse(source, feature_version=None if minor is None else (3, minor))


def parse2(source: str | bytes) -> ast.Module:
    text = source if isinstance(source, str) else source.decode("utf-8-sig", "replace")
    text = _STRING_OR_COMMENT.sub(_plain, re.sub(r"\r\n?", "\n", text)).expandtabs(8)
    for old, new in _OLD_FORMS.items():
        text = re.sub(old, new, text)
    return parse3(text)


def parse(source: str | bytes) -> ast.Module:
    try:
        return parse3(source)
    except (SyntaxError, ValueError):
        return parse2(source)


def can_parse(source: str | bytes, parser: Callable[[str | bytes], object] = parse) -> bool:
    try:
        return bool(parser(source))
    except (SyntaxError, ValueError, RecursionError):
        return False


def lacks_coding(source: str | bytes) -> bool:
    """Python 2 takes a file for ASCII, even in its comments, unless the file says otherwise."""
    return isinstance(source, bytes) and not (source.isascii() or _CODING.match(source))


def _plain(found: re.Match[str]) -> str:
    """Only a string that may name a file keeps its text, so that no old form is found in one."""
    if found[0].startswith("#"):
        return ""
    text = found[0].lstrip("bBrRuU").strip("'\"")
    kept = text if re.fullmatch(r"[\w./+-]+\.[a-z]+", text, re.ASCII) else ""
    return "'''" + "".join(map("\\x{:02x}".format, kept.encode())) + "\n" * text.count("\n") + "'''"
