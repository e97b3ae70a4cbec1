"""Tables for a terminal."""

from collections.abc import Iterator, Sequence

from caffelike.glog import one_line


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """`sides` has < or > for each column."""
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip()
