"""A list of millions of names, of which a run reads few at a time."""

from collections.abc import Callable, Sequence
from typing import Any


class Lazily(Sequence[str]):
    """`map` that can be indexed."""

    def __init__(self, function: Callable[[Any], str], items: Sequence[Any]) -> None:
        self._function, self._items = function, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._function, self._items[index]))
        return self._function(self._items[index])
