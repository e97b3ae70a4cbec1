"""Python 2's `str` in databases and protobuf messages."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from caffelike.compat.names import rows
from caffelike.compat.python2.text import as_binary, as_bytes, as_str, on_bytes


class _Cursor:
    """An LMDB cursor, or an iterator of one, whose keys are text."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        return partial(_on_records, getattr(self._cursor, name))

    def __enter__(self) -> "_Cursor":
        return self

    def __exit__(self, *error: object) -> None:
        self._cursor.close()

    def __iter__(self) -> Iterator[Any]:
        return map(_record, self._cursor)

    def putmulti(self, items: Any, *others: Any, **keywords: Any) -> Any:
        pairs = [tuple(map(as_bytes, item)) for item in items]
        return self._cursor.putmulti(pairs, *others, **keywords)

    def key(self) -> Any:
        return as_str(self._cursor.key())


def _cursor(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> _Cursor:
    return _Cursor(method(*arguments, **keywords))


def _on_records(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    found = on_bytes(method, *arguments, **keywords)
    if isinstance(found, Iterator):
        return map(_record, found)
    return _record(found) if isinstance(found, tuple) else found


def _record(found: Any) -> Any:
    return (as_str(found[0]), as_binary(found[1])) if isinstance(found, tuple) else as_str(found)


class Fields:
    """Stands for `owner` in an assignment, since a Datum now refuses text, and True as a label."""

    owner: Any

    def __init__(self, owner: Any) -> None:
        vars(self)["owner"] = owner

    def __setattr__(self, name: str, value: Any) -> None:
        fields = getattr(getattr(type(self.owner), "DESCRIPTOR", None), "fields_by_name", {})
        if (field := fields.get(name)) and field.type == field.TYPE_BYTES:
            value = as_bytes(value)
        elif field and isinstance(value, bool):
            value = int(value)
        setattr(self.owner, name, value)


_MESSAGE = "google.protobuf.message:Message"
CHANGED: dict[str, Callable[..., Any]] = {
    **rows(_MESSAGE, "ParseFromString MergeFromString SerializeToString", on_bytes),
    **rows("leveldb:LevelDB", "Delete Get Put", on_bytes),
    **rows("leveldb:WriteBatch", "Delete Put", on_bytes),
    **rows("lmdb:Transaction", "delete get pop put replace", on_bytes),
    "builtins:type.FromString": on_bytes,
    "lmdb:Transaction.cursor": _cursor,
}
