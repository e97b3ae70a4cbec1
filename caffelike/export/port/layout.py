"""Laying out generated code, which has one statement to a line, as `ruff format` would."""

import re
from collections.abc import Iterator

LINE_LENGTH = 100
_STRING = re.compile(r"""("{3}.*"{3}|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""")
_SIMPLE_POWER = re.compile(r"(?<![\w.])(?<![)\]])([\w.]+) \*\* (-?[\w.]+)(?![\w.(\[])")
_STATEMENT = re.compile(r"(.*? = |return |from \w+ import )?(.*)")
_BRACKETS = re.compile(r"[(\[{]_+[)\]}]")


def formatted(text: str) -> str:
    lines: list[str] = []
    for line in text.split("\n"):
        code = line.lstrip()
        if code.startswith("def ") and code != line and not lines[-1].endswith(":"):
            lines += [""] if lines[-1] else []
        lines += _wrapped(_spelled(code), line.removesuffix(code)) if code else [""]
    return "\n".join(lines)


def _spelled(code: str) -> str:
    parts = _STRING.split(code)
    parts[::2] = [_SIMPLE_POWER.sub(r"\1**\2", part) for part in parts[::2]]
    parts[::2] = [re.sub(r"\b([\d.]+)e\+", r"\1e", part) for part in parts[::2]]
    parts[1::2] = [part if '"' in part else part.replace("'", '"') for part in parts[1::2]]
    return "".join(parts)


def _outline(code: str) -> str:
    """With underscores for the strings, and for all that is inside brackets."""
    depth, outline = 0, ""
    for character in _STRING.sub(lambda string: "_" * len(string[0]), code):
        depth -= character in ")]}"
        outline += "_" if depth else character
        depth += character in "([{"
    return outline


def _split(code: str, separator: str) -> list[str]:
    """Cut out the spaces that `separator` matches outside all brackets."""
    cuts = [match.start() for match in re.finditer(separator, _outline(code))]
    return [code[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, None], strict=True)]


def _operands(code: str) -> list[str]:
    """Each but the first with the operator before it, for the loosest kind of operator."""
    terms = _split(code, r" (?=[-+] )")
    return terms if len(terms) > 1 else _split(code, r" (?=[*/] )")


def _wrapped(code: str, indent: str, *, is_item: bool = False) -> Iterator[str]:
    """A list that is too long gets a line for each item, with a comma after the last one too."""
    outline, inner = _outline(code), indent + "    "
    start = len(_STATEMENT.findall(outline)[0][0])
    head, value, brackets = code[:start], code[start:], list(_BRACKETS.finditer(outline, start))
    operands = _operands(value)
    if len(indent + code) <= LINE_LENGTH:
        yield indent + code
    elif head and ", " in outline[start:]:
        yield from _exploded(f"{head}(", value, ")", indent)
    elif is_item and len(operands) > 1:
        for operand in operands:
            yield from _wrapped(operand, indent, is_item=True)
    elif head and (len(operands) > 2 or not outline.endswith(("_)", "_]", "_}"))):
        if len(operands) > 1 or len(inner + value) <= LINE_LENGTH:
            yield from [f"{indent}{head}(", *_wrapped(value, inner, is_item=True), f"{indent})"]
        else:
            yield indent + code
    elif brackets:
        left, right = brackets[0 if code.startswith("def ") else -1].span()
        yield from _exploded(
            code[: left + 1], code[left + 1 : right - 1], code[right - 1 :], indent
        )
    else:
        yield indent + code


def _exploded(opening: str, items: str, closing: str, indent: str) -> Iterator[str]:
    yield from _wrapped(opening, indent)
    for item in _split(items.removesuffix(",") + ",", r"(?<=,) "):
        yield from _wrapped(item, indent + "    ", is_item=True)
    yield indent + closing
