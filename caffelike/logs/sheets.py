"""Files of rows, each a dict of cells by heading: CSV, JSON and TensorBoard's events."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from caffelike.errors import InputError, require
from caffelike.logs.lines import Unread, text_of
from caffelike.solvers.tensorboard import local, require_installed
from caffelike.tables import brief

Rows = list[dict[str, Any]]
IsHeader = Callable[[Iterable[str]], bool]

MOST_BYTES = 100_000_000
_MOST_TITLE_ROWS = 100
_EMPTY = re.compile(r"(?i)\s*(?:[-:\u2013\u2014]*|#?n/?a|null|none)\s*")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_DECIMAL_MARK = re.compile(r"[-+]?[\d.,]*?([.,])\d+(?:[eE][-+]?\d+)?%?")
# As Python prints a tensor, or a scheduler's list of one rate.
_WRAPPED = re.compile(r"(?:tensor|np\.float\d+)\(\[?([^,)\]]+).*\)|^\[([^,]*)\]$")


def read_text(content: bytes, is_header: IsHeader, unread: Unread) -> Rows:
    """No rows if it is no table."""
    require(
        len(content) <= MOST_BYTES,
        "it is not a Caffe log, and is past the limit of 100 MB for a table",
    )
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFKC", text_of(content)))
    if re.search(r'(?m)\A\s*(?:\[\s*)?\{\s*"|^\s*\{"', text[:10_000]):
        return _json_rows(text, is_header, unread)
    with suppress(csv.Error):
        for delimiter in ",;\t| ":
            lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ([cell.strip() for cell in line] for line in lines)
            # A title may hold the word for the iteration too, but no numbers follow it.
            head = list(islice(filter(any, rows), _MOST_TITLE_ROWS))
            for at, (header, below) in enumerate(pairwise(head)):
                if sum(map(bool, header)) > 1 and is_header(header) and not is_header(below):
                    table = _by_heading([*head[at:], *rows], delimiter)
                    return _with_numbers(table, delimiter)
    return []


def _by_heading(lines: list[list[str]], delimiter: str) -> Rows:
    """The first line is the header. An appended run may bring another, with more columns."""
    rows, header = [], list[str]()
    for cells in filter(any, lines):
        names = [cells[0].removeprefix("#").strip(), *cells[1:]]
        if set(names) >= set(header):
            header = names
            for name in filter(None, header):
                require(header.count(name) == 1, f"two columns are headed {name!r}")
        elif not cells[0].startswith("#"):
            shown = repr(brief(", ".join(cells)))
            require(
                delimiter != " " or sum(map(bool, cells)) in (1, sum(map(bool, header))),
                f"the row {shown} does not have one cell for each heading, and spaces do not show "
                "which is missing; put commas between the columns",
            )
            require(
                not any(cells[len(header) :]),
                f"the row {shown} has more cells than the header; decimal commas need quotes, "
                "or semicolons between the columns",
            )
            rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
    return rows


def _with_numbers(rows: Rows, delimiter: str = ",") -> Rows:
    """Text becomes a number where it is one. The whole table tells which mark is the decimal."""
    texts = {cell for row in rows for cell in row.values() if isinstance(cell, str)}
    bare = {
        text: _WRAPPED.sub(r"\1\2", re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}|%)", "", text))
        for text in texts
    }
    unclear = sorted(filter(_GROUPED.fullmatch, bare.values()))
    found = map(_DECIMAL_MARK.fullmatch, set(bare.values()).difference(unclear))
    marks = {match[1] for match in found if match}
    if not marks and (delimiter == "," or not any("," in text for text in unclear)):
        marks = {"."}
    if unclear and len(marks) != 1:
        raise InputError(
            f"{unclear[0]} may have a decimal mark or a thousands separator; save the numbers "
            "with one decimal mark, and without separators"
        )
    values = {text: _number(bare[text], marks, text) for text in texts}
    return [{k: values[x] if isinstance(x, str) else x for k, x in row.items()} for row in rows]


def _number(text: str, marks: set[str], otherwise: str) -> float | str | None:
    if _EMPTY.fullmatch(text):
        return None
    own = _DECIMAL_MARK.fullmatch(text)
    mark = min(marks) if _GROUPED.fullmatch(text) else own[1] if own else "."
    if re.match(r"[-+]?[1-9]\d{0,2}[.,]\d{3}\b", text):
        text = text.replace("." if mark == "," else ",", "")
    try:
        value = float(text.replace(mark, ".").replace("\u2212", "-").removesuffix("%"))
    except ValueError:
        return otherwise
    return value / 100 if text.endswith("%") else value


def _json_rows(text: str, is_header: IsHeader, unread: Unread) -> Rows:
    records = []
    try:
        records = [json.loads(text)]
    except (ValueError, RecursionError):
        for line in filter(str.strip, text.split("\n")):
            try:
                records.append(json.loads(line.strip().removesuffix(",")))
            except (ValueError, RecursionError):
                if re.search(r'": ?-?\d', line):
                    unread.add(line)
    with suppress(RecursionError):
        return _with_numbers(list(_flattened(records, {}, is_header)))
    raise InputError("its JSON is nested too deeply")


def _flattened(node: Any, given: dict[str, Any], is_header: IsHeader) -> Iterator[dict[str, Any]]:
    """From a list of rows or a dict of columns, which may stand under keys such as `train`."""

    def columns(child: Any) -> dict[str, list[Any]]:
        items = child.items() if isinstance(child, dict) else ()
        lists = {key: value for key, value in items if isinstance(value, list) and value}
        return lists if is_header(lists) else {}

    def is_table(child: Any) -> bool:
        has_rows = isinstance(child, list) and child and isinstance(child[0], dict)
        return bool(has_rows or columns(child))

    if isinstance(node, list):
        for item in node:
            yield from _flattened(item, given, is_header)
    elif isinstance(node, dict):
        if lists := columns(node):
            require(len(set(map(len, lists.values()))) == 1, "its lists differ in length")
            rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
            yield from _flattened(rows, given, is_header)
        elif tables := [key for key, child in node.items() if is_table(child)]:
            for key in tables:
                yield from _flattened(node[key], {"phase": key}, is_header)
        else:
            yield given | dict(_cells(node, ""))


def _cells(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _cells(value, "" if key in ("metrics", "data") else f"{prefix}{key}/")
        elif not isinstance(value, bool):
            # As Python prints it, like a cell of a CSV file.
            yield prefix + key, str(value) if isinstance(value, list) else value


def read_events(path: str, unread: Unread) -> Rows:
    """The scalars of an event file, or of all in a folder, named after their subfolder too."""
    files = sorted(Path(path).rglob("*tfevents*")) if Path(path).is_dir() else [Path(path)]
    require(files, "this folder holds no TensorBoard event file")
    require_installed()
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    rows: Rows = []
    for file in files:
        left = file.stat().st_size
        folders = file.relative_to(path).parts[:-1]
        for record in RawEventFileLoader(local(file)).Load():
            left -= len(record) + 16  # Its length and two checksums.
            event = Event.FromString(record)
            if event.session_log.status == event.session_log.START:  # A run starts again here.
                rows = [row for row in rows if row["step"] < event.step]
            for value in event.summary.value:
                is_scalar = value.metadata.plugin_data.plugin_name == "scalars"
                if is_scalar or value.HasField("simple_value"):
                    is_plain = value.HasField("simple_value")
                    scalar = value.simple_value if is_plain else make_ndarray(value.tensor).item()
                    name = "/".join([*folders, value.tag])
                    rows.append({"step": event.step, "wall_time": event.wall_time, name: scalar})
        if left:  # The loader stops at a damaged record without a word.
            unread.add(f"the last {left} bytes of {file.name}")
    return sorted(rows, key=lambda row: row["wall_time"])
