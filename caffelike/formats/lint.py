"""A look at a prototxt without a schema: its fields, its limits, and paths written for Windows."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from caffelike.errors import InputError

MOST_CHARACTERS = 32 << 20
MOST_NESTING = 32
MOST_LAYERS = 50_000
MATCAFFE = "matcaffe is out of scope; the project's nets and models still run from Python"

_STRING = r""""(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'"""
COMMENT_OR_STRING = f"#.*|{_STRING}"
_TOKEN = re.compile(rf"{COMMENT_OR_STRING}|[\w.+-]+|\S")
_SPACE = r"(?:\s|#.*)*+"
_SCALAR = rf"(?:{_STRING})(?:{_SPACE}(?:{_STRING}))*|(?:-[ \t]*|\$\{{\w*\}}|[^][\s,;#{{}}<>])+"
# Either part may be missing: an item of a list has no name, and a field may lack its value.
_FIELD = re.compile(
    rf"(?:(?P<name>\w++){_SPACE}(?::|(?=[{{<\[])){_SPACE})?"
    rf"(?P<value>[{{<\[]|(?!\w++\s*[:{{])(?:{_SCALAR})|)"
)
_GAP = re.compile(r"(?:[\s,;]|#.*)*+")
# What a project's scripts replace before Caffe reads the file.
TEMPLATE = re.compile(
    r"\$\{[^}\n]*\}|\$[A-Za-z_]\w*|\{\{ *\w.*?\}\}|\{%.*?%\}|%(\(\w+\))?[dsf]\b|@\w+@"
)
_PATH_FIELDS = {
    *("net", "train_net", "test_net", "weights", "snapshot_prefix"),
    *("source", "mean_file", "meanfile", "root_folder", "file_name"),
}
# The escapes that a string may hold, and those of them that can be meant in a path.
_ESCAPE = re.compile(r"""\\([abfnrtv0-7\\'"]|x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
# A lone high byte before a digit is rather a folder named after a year.
_PATH_ESCAPE = re.compile(
    r"""(\\[23][0-7][0-7]){2,}|"""
    r"""\\([\\'"]|[23][0-7][0-7](?!\d)|x[89a-fA-F][0-9a-fA-F]|u[0-9a-fA-F]{4})"""
)


def tokens(text: str) -> Iterator[re.Match[str]]:
    """Strings, words and punctuation, without the comments."""
    return (token for token in _TOKEN.finditer(text) if not token[0].startswith("#"))


class Node(NamedTuple):
    """A field as it is written."""

    name: str
    value: str
    # Of a block, or of a list.
    children: list["Node"]
    start: int
    value_start: int
    # Where the next one starts.
    end: int

    @property
    def items(self) -> list["Node"]:
        return self.children if self.value.startswith("[") else [self]


def nodes(text: str, position: int = 0) -> list[Node]:
    """The fields up to the end of their block. It is left to the parser to refuse bad syntax."""
    found, position = [], _skip_gap(text, position)
    while (field := _FIELD.match(text, position)) and field[0]:
        children, end = [], field.end()
        if field["value"] in ("{", "<", "["):
            children = nodes(text, end)
            end = (children[-1].end if children else _skip_gap(text, end)) + 1
        start, position = field.start("value"), _skip_gap(text, end)
        found.append(
            Node(field["name"] or "", text[start:end], children, field.start(), start, position)
        )
    return found


def _skip_gap(text: str, position: int) -> int:
    return gap.end() if (gap := _GAP.match(text, position)) else position


def check(text: str, source: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{source} is past the limit of {MOST_CHARACTERS >> 20} MB for a prototxt")
    depth, layers, field = 0, 0, ""
    for token in tokens(text):
        word, error = token[0], ""
        if word in "{<":
            depth += 1
            layers += field in ("layer", "layers") and depth <= 2
            if depth > MOST_NESTING:
                error = f"its blocks are nested past the limit of {MOST_NESTING}"
            elif layers > MOST_LAYERS:
                error = f"it has more than the limit of {MOST_LAYERS} layers"
        elif word in "}>":
            depth -= 1
        elif word[0] not in "'\"":
            field = word if word.isidentifier() else field
        elif "\\" in word:
            escapes = _PATH_ESCAPE if field in _PATH_FIELDS else _ESCAPE
            error = describe_backslashes(word) if "\\" in escapes.sub("", word) else ""
        if error and "\0" not in text:  # The parser explains UTF-16.
            raise InputError(f"{source}:{text.count(chr(10), 0, token.start()) + 1}: {error}")


def describe_template(written: str) -> str:
    return f"{written[:200]} is a template that is not filled in; the project's script does that"


def templates_in_strings(text: str) -> Iterator[re.Match[str]]:
    """Caffe takes them as they stand, so they are no error until a file is not found."""
    for token in tokens(text):
        found = token[0][0] in "'\"" and TEMPLATE.search(text, *token.span())
        if found and found[0][0] != "%":  # A data layer's pattern for the names of its files.
            yield found


def describe_backslashes(written: str) -> str:
    return f"a backslash in {written[:200]} begins an escape; write a Windows path with /"
