"""Tables for a terminal, and for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from caffelike.glog import one_line
from caffelike.logs.wording import printable

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """`sides` has < or > for each column."""
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip()


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode()


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as =cmd, even in the middle of a cell that it splits."""
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return re.sub(r"(?:^|(?<=[,;]))(?=[\s\"]*[-+=@])", "'", printable(cell))
