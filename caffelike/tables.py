"""What reports share: tables, short names and lists, and text that is safe to show."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from caffelike.glog import one_line

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def printable(text: str) -> str:
    """Control characters are escaped, so that a name cannot forge a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(items: Sequence[object], most: int) -> str:
    """As in "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def short_paths(paths: list[str]) -> dict[str, str]:
    """Without the folders that all share at the start, and the parts that all share at the end."""
    parts = [os.path.splitext(path)[0].split(os.sep) for path in paths]
    for end in 0, -1:
        while all(len(path) > 1 and path[end] == parts[0][end] for path in parts):
            parts = [path[1:] if end == 0 else path[:-1] for path in parts]
    names = ["/".join(path) for path in parts]
    return dict(zip(paths, names if len(set(names)) == len(names) else paths, strict=True))


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """`sides` has < or > for each column."""
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip()


def table(heading: Sequence[str], rows: Sequence[Sequence[object]], form: str) -> Iterator[str]:
    """Text stands on the left and numbers on the right. Floats take `form`, and None is blank."""
    columns = list(zip(heading, *rows, strict=True))
    sides = "".join("<" if isinstance(column[-1], str) else ">" for column in columns)
    cells = [
        ["" if x is None else format(x, form if isinstance(x, float) else "") for x in row]
        for row in rows
    ]
    return aligned([heading, *cells], sides)


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(csv_cell, row) for row in rows)
    return text.getvalue().encode()


def csv_cell(cell: Any) -> Any:
    """A spreadsheet would run a name such as =cmd, even in the middle of a cell that it splits."""
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return re.sub(r"(?:^|(?<=[,;]))(?=[\s\"]*[-+=@])", "'", printable(cell))


def printable_lines(lines: Iterable[str]) -> str:
    return "".join(printable(line).rstrip() + "\n" for line in lines)


def brief(text: str, longest: int = 200) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def json_number(value: float | None) -> float | str | None:
    """JSON has no nan or inf, so those are strings."""
    return value if value is None or math.isfinite(value) else str(value)


def json_verdict(is_consistent: bool) -> dict[str, str]:
    return {"verdict": "consistent" if is_consistent else "different"}
