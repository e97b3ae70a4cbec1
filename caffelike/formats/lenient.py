"""Reading text that has fields we do not know, such as a fork's, and listing them all."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from caffelike.errors import did_you_mean
from caffelike.formats import lint, prototxt

_CLOSERS = {"{": "}", "<": ">", "[": "]"}


@dataclass(frozen=True)
class UnknownField:
    """A field that the schema lacks, or an enum field with a value that it lacks."""

    line: int
    # The blocks around it, each with its index among its namesakes: (("layer", 3), ...).
    blocks: tuple[tuple[str, int], ...]
    name: str
    # The value as written, on one line.
    value: str
    message: str


def parse(text: str, message_class: Any, source: str) -> tuple[Any, list[UnknownField]]:
    """The message without its unknown fields, and those. Other errors raise, as they always do."""
    walk = _Walk(text)
    with suppress(IndexError, RecursionError):  # Broken syntax, which the real parser explains.
        walk.block(message_class.DESCRIPTOR, ())
    pieces, position = [], 0
    for start, end in walk.spans:
        pieces += [text[position:start], "\n" * text.count("\n", start, end)]
        position = end
    return prototxt.parse("".join(pieces) + text[position:], message_class, source), walk.unknown


class _Walk:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[re.Match[str]] = list(lint.tokens(text))
        self.index = 0
        self.unknown: list[UnknownField] = []
        self.spans: list[tuple[int, int]] = []
        self._counted = (0, 1)  # A position in the text, and its line.

    @property
    def token(self) -> str:
        return self.tokens[self.index][0] if self.index < len(self.tokens) else ""

    def skip(self, *choices: str) -> None:
        self.index += self.token in choices

    def block(self, descriptor: Any, blocks: tuple[tuple[str, int], ...]) -> None:
        seen: Counter[str] = Counter()
        while self.token.isidentifier():
            first, name = self.index, self.token
            field = descriptor.fields_by_name.get(name)
            self.index += 1
            self.skip(":")
            value_at = self.index
            if field is not None and field.message_type:
                for _ in self.items():
                    self.index += 1
                    self.block(field.message_type, (*blocks, (name, seen[name])))
                    self.index += 1
                    seen[name] += 1
            else:
                self.value()
            self.skip(",", ";")
            if message := _complaint(descriptor, name, self.tokens[value_at][0]):
                self.note(first, value_at, blocks, message)

    def items(self) -> Iterator[None]:
        """Stop at the opening of each block: there is one, or a list of them."""
        listed = self.token == "["
        self.skip("[")
        while self.token in ("{", "<"):
            yield
            if not listed:
                return
            self.skip(",")
        self.skip("]")

    def value(self) -> None:
        depth = 0
        while True:
            token = self.tokens[self.index][0]
            depth += (token in _CLOSERS) - (token in _CLOSERS.values())
            self.index += 1
            continues = token == "-" or (token[0] in "'\"" and self.token[:1] in ("'", '"'))
            if depth <= 0 and not continues:
                return

    def note(
        self, first: int, value_at: int, blocks: tuple[tuple[str, int], ...], message: str
    ) -> None:
        start = self.tokens[first].start()
        position, line = self._counted
        self._counted = start, line + self.text.count("\n", position, start)
        value = " ".join(token[0] for token in self.tokens[value_at : self.index]).rstrip(",; ")
        name = self.tokens[first][0]
        self.unknown.append(UnknownField(self._counted[1], blocks, name, value, message))
        self.spans.append((start, self.tokens[self.index - 1].end()))


def _complaint(descriptor: Any, name: str, value: str) -> str:
    if name not in descriptor.fields_by_name:
        return prototxt.describe_unknown_field(descriptor, name)
    enum = descriptor.fields_by_name[name].enum_type
    if enum and value.isidentifier() and value not in enum.values_by_name:
        return f"{name} has no value {value}{did_you_mean(value, enum.values_by_name)}"
    return ""
