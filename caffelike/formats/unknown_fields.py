"""Finding all the fields of a text that the schema cannot take, where a parser stops at one."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf import message_factory, text_format

from caffelike import hooks
from caffelike.errors import did_you_mean
from caffelike.formats import lint
from caffelike.formats.kinds import KINDS, Kind
from caffelike.formats.lint import Node

_LONGEST_VALUE = 80

Blocks = tuple[tuple[str, int], ...]


class Setting(NamedTuple):
    """A field of a layer that a plug-in could take, such as one of its *_param blocks."""

    layer: Node
    field: Node
    kind: Kind


class UnknownField(NamedTuple):
    """A field that the schema lacks, or one with a value that the schema does not allow."""

    line: int
    # The blocks around it, each with its index among its namesakes: (("layer", 3), ...).
    blocks: Blocks
    node: Node
    message: str
    # The setting that it is, or that holds it.
    holder: Setting | None
    # Whether its value is a placeholder, or else one that no fork would print for this field.
    is_template: bool = False
    is_malformed: bool = False

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def value(self) -> str:
        """On one line."""
        return " ".join(token[0] for token in lint.tokens(self.node.value))

    @property
    def is_taken(self) -> bool:
        """Whether a plug-in gets it."""
        return bool(self.holder and (self.holder.kind.is_plugin or self.holder.kind.is_extended))


def find(text: str, message_class: Any) -> list[UnknownField]:
    breaks = [found.start() for found in re.finditer("\n", text)]

    def walk(
        block: Node, descriptor: Any, blocks: Blocks, outer: Setting | None
    ) -> Iterator[UnknownField]:
        seen: Counter[str] = Counter()
        for node in (child for child in block.children if child.name):
            name, field = node.name, descriptor.fields_by_name.get(node.name)
            holder = outer
            is_setting = (
                not field or name.endswith("_param") or (name == "type" and field.enum_type)
            )
            if is_setting and descriptor.name in ("LayerParameter", "V1LayerParameter"):
                holder = Setting(block, node, _kind_of(block, is_old=descriptor.name[0] == "V"))
            is_again = field and seen[name] and not field.is_repeated
            if field and field.message_type and node.value[:1] in ("{", "<", "[") and not is_again:
                for item in node.items:
                    yield from walk(item, field.message_type, (*blocks, (name, seen[name])), holder)
                    seen[name] += 1
                continue
            seen[name] += 1
            if node.value:
                message, facts = _error_in(descriptor, name, node.value)
            else:
                following = next(lint.tokens(text[node.end :]), ["the end"])[0]
                message, facts = f"{name} has no value before {following}", {}
            if message or is_again:
                message = message or f"{name} is given twice in one {descriptor.name}"
                line = bisect_left(breaks, node.start) + 1
                yield UnknownField(line, blocks, node, message, holder, **facts)

    with suppress(RecursionError):  # The real parser refuses that.
        return list(
            walk(Node("", "", lint.nodes(text), 0, 0, 0), message_class.DESCRIPTOR, (), None)
        )
    return []


def _kind_of(layer: Node, *, is_old: bool) -> Kind:
    written = next((node.value.strip("\"'") for node in layer.children if node.name == "type"), "")
    return KINDS.get(type_named(written) if is_old else written, Kind(is_known=False))


def old_type(layer: Any) -> str | None:
    """The type of a `layers` block, if only a fork has it."""
    types = (re.fullmatch(r"type ?: ?\W?(\w+)\W?", text) for text in layer.fork_field)
    return next((found[1] for found in types if found), None)


def type_named(written: str) -> str:
    """A `layers` block has a type in capitals, such as MY_TYPE for MyType. Plug-ins come first."""
    plain = written.replace("_", "").lower()
    names = [name for name in KINDS if name.replace("_", "").lower() == plain]
    return max(names, key=lambda name: KINDS[name].is_plugin, default="")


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
