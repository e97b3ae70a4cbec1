"""A look at a prototxt before it is parsed: its limits, and paths written for Windows."""

import re
from collections.abc import Iterator

from caffelike.errors import InputError

MOST_CHARACTERS = 32 << 20
MOST_NESTING = 32
MOST_LAYERS = 50_000
MATCAFFE = "matcaffe is out of scope; the project's nets and models still run from Python"

COMMENT_OR_STRING = r"""#.*|"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'"""
_TOKEN = re.compile(rf"{COMMENT_OR_STRING}|[\w.+-]+|\S")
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
