"""Finding all the fields of a text that the schema cannot take, where a parser stops at one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from google.protobuf import message_factory, text_format

from caffelike import hooks
from caffelike.errors import did_you_mean
from caffelike.formats import lint
from caffelike.formats.kinds import KINDS, kind_of

_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_PREFIXES = ("-", "$", "%", "@")  # A sign, or how a template begins.
_LONGEST_VALUE = 80

Span = tuple[int, int]
Blocks = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class UnknownField:
    """A field that the schema lacks, or one with a value that the schema does not allow."""

    line: int
    # The blocks around it, each with its index among its namesakes: (("layer", 3), ...).
    blocks: Blocks
    name: str
    # The value as written, on one line.
    value: str
    message: str
    span: Span
    # If it is among a layer's settings: where that layer is, and its field that is or holds it.
    holder: tuple[Blocks, Span] | None = None
    # Whether its value is a placeholder, or else one that no fork would print for this field.
    is_template: bool = False
    is_malformed: bool = False


def find(text: str, message_class: Any) -> list[UnknownField]:
    walk = _Walk(text)
    with suppress(IndexError, RecursionError):  # Broken syntax, which the real parser explains.
        walk.block(message_class.DESCRIPTOR, ())
    return walk.unknown


def without(text: str, spans: Iterable[Span]) -> str:
    """The other lines keep their numbers."""
    pieces, position = [], 0
    for start, end in sorted(set(spans)):
        pieces += [text[position:start], "\n" * text.count("\n", start, end)]
        position = end
    return "".join(pieces) + text[position:]


def plugin_type(layer: Any) -> str | None:
    if isinstance(layer.type, str):
        return layer.type if kind_of(layer).is_plugin else None
    written = old_type(layer) or layer.LayerType.Name(layer.type)
    plugins = sorted(name for name, kind in KINDS.items() if kind.is_plugin)
    return type_named(written, plugins)


def old_type(layer: Any) -> str | None:
    """The type of a `layers` block, if only a fork has it."""
    types = (re.fullmatch(r"type ?: ?\W?(\w+)\W?", text) for text in layer.fork_field)
    return next((found[1] for found in types if found), None)


def type_named(written: str, types: Iterable[str]) -> str | None:
    """A `layers` block has a type in capitals, such as MY_TYPE for MyType."""
    plain = written.replace("_", "").lower()
    return next((name for name in types if name.replace("_", "").lower() == plain), None)


class _Walk:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[re.Match[str]] = list(lint.tokens(text))
        self.index = 0
        self.unknown: list[UnknownField] = []
        self._counted = (0, 1)  # A position in the text, and its line.

    @property
    def token(self) -> str:
        return self.tokens[self.index][0] if self.index < len(self.tokens) else ""

    @property
    def is_at_field(self) -> bool:
        following = [token[0] for token in self.tokens[self.index + 1 : self.index + 2]]
        return self.token.isidentifier() and following in ([":"], ["{"])

    def skip(self, *choices: str) -> None:
        self.index += self.token in choices

    def span_from(self, first: int) -> Span:
        return self.tokens[first].start(), self.tokens[self.index - 1].end()

    def block(self, descriptor: Any, blocks: Blocks) -> None:
        seen: Counter[str] = Counter()
        while self.token.isidentifier():
            first, name, before = self.index, self.token, len(self.unknown)
            field = descriptor.fields_by_name.get(name)
            self.index += 1
            self.skip(":")
            facts: dict[str, bool] = {}
            value_at, is_again = self.index, field and seen[name] and not field.is_repeated
            if field and field.message_type and self.token in _CLOSERS and not is_again:
                for _ in self.items():
                    self.index += 1
                    self.block(field.message_type, (*blocks, (name, seen[name])))
                    self.index += 1
                    seen[name] += 1
                message = ""
            elif self.is_at_field:
                message = f"{name} has no value before {self.token}"
            else:
                self.value()
                seen[name] += 1
                value = self.text[slice(*self.span_from(value_at))]
                message, facts = _error_in(descriptor, name, value)
                if is_again and not message:
                    message = f"{name} is given twice in one {descriptor.name}"
            self.skip(",", ";")
            if message:
                self.note(first, value_at, blocks, message, **facts)
            is_setting = (
                not field or name.endswith("_param") or (name == "type" and field.enum_type)
            )
            if is_setting and descriptor.name in ("LayerParameter", "V1LayerParameter"):
                holder = blocks, self.span_from(first)
                self.unknown[before:] = [replace(e, holder=holder) for e in self.unknown[before:]]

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
            continues = token in _PREFIXES or (token[0] in "'\"" and self.token[:1] in ("'", '"'))
            if depth <= 0 and not continues:
                self.skip(*_PREFIXES[1:])
                return

    def note(self, first: int, value_at: int, blocks: Blocks, message: str, **facts: Any) -> None:
        span = self.span_from(first)
        position, line = self._counted
        self._counted = span[0], line + self.text.count("\n", position, span[0])
        value = " ".join(token[0] for token in self.tokens[value_at : self.index]).rstrip(",; ")
        name = self.tokens[first][0]
        self.unknown.append(
            UnknownField(self._counted[1], blocks, name, value, message, span, **facts)
        )


def refusal(name: str, field: str = "") -> str | None:
    """For a field, or for the value of `field`, if we know where it comes from."""
    reason = hooks.UNSUPPORTED.get(name)
    return reason and f"{f'{field} {name!r}' if field else name} is not supported; {reason}"


def describe_unknown_field(descriptor: Any, name: str) -> str:
    hint = did_you_mean(name, descriptor.fields_by_name)
    return refusal(name) or f"{descriptor.name} has no field {name!r}{hint}"


@lru_cache(4096)
def _error_in(descriptor: Any, name: str, value: str) -> tuple[str, dict[str, bool]]:
    if (field := descriptor.fields_by_name.get(name)) is None:
        return describe_unknown_field(descriptor, name), {}
    if not value.isascii() and value[0] not in "'\"[{<":
        return "", {}  # Curly quotes, which the parser explains.
    if value.lstrip("[ ")[:1] in "'\"" and field.cpp_type == field.CPPTYPE_STRING:
        return "", {}
    with suppress(text_format.ParseError):
        message = message_factory.GetMessageClass(descriptor)()
        text_format.Parse(f"{name}: " + re.sub(r"-[ \t]+", "-", value), message)
        return "", {}
    value = " ".join(value.split())[:_LONGEST_VALUE]
    enum = field.enum_type
    if enum and value.isidentifier():
        hint = did_you_mean(value, enum.values_by_name)
        unknown = (
            f"type {value!r} is not supported" if name == "type" else f"{name} has no value {value}"
        )
        return refusal(value, name) or unknown + hint, {}
    if lint.TEMPLATE.search(value) or re.fullmatch(r"_*[A-Z][A-Z0-9_]+|\{\w*\}|<\w+>", value):
        return f"{name}: {lint.describe_template(value)}", {"is_template": True}
    if value.startswith("[") and not field.is_repeated:
        advice = "; name several GPUs with --gpu 0,1" if name == "device_id" else ""
        return f"{name} takes one value, and {value} is a fork's list{advice}", {}
    if enum and descriptor.name == "V1LayerParameter":
        return f"a 'layers' block takes a type such as RELU; for type: {value}, write 'layer'", {}
    return f"{name} takes {_kind(field)}, not {value}", {"is_malformed": True}


def _kind(field: Any) -> str:
    if field.enum_type:
        return f"one of {', '.join(field.enum_type.values_by_name)}"
    return {
        field.CPPTYPE_MESSAGE: "a block in braces",
        field.CPPTYPE_STRING: "a string in straight quotes",
        field.CPPTYPE_BOOL: "true or false",
        field.CPPTYPE_UINT32: f"a whole number from 0 to {2**32 - 1}",
        field.CPPTYPE_INT32: f"a whole number from {-(2**31)} to {2**31 - 1}",
        field.CPPTYPE_INT64: "a whole number",
    }.get(field.cpp_type, "a number")
