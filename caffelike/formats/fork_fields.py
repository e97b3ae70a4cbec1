"""A layer's settings as Python values, whether or not the schema knows them."""

import keyword
from collections import defaultdict
from contextlib import suppress
from typing import Any

from google.protobuf import text_encoding, text_format

from caffelike.errors import require
from caffelike.formats import lint, prototxt
from caffelike.formats.schema import LayerParameter

# By name: a value, a dict for a block, or a list for a field that is given more than once.
Fields = dict[str, Any]


def known_blocks(spec: LayerParameter) -> dict[str, Fields]:
    return {
        field.name: parse(prototxt.render(block))
        for field, block in spec.ListFields()
        if field.name.endswith("_param") and field.name != "python_param"
    }


def fork_blocks(spec: LayerParameter) -> dict[str, Fields]:
    """Those that the schema cannot take. Fields outside any block stand under the name ""."""
    blocks: dict[str, Fields] = {}
    for name, value in parse(" ".join(spec.fork_field)).items():
        if name.endswith("_param") and isinstance(value, dict):
            blocks[name] = value
        else:
            blocks.setdefault("", {})[name] = value
    return blocks


def argument_name(field: str) -> str:
    """Many forks have a field `lambda`."""
    return f"{field}_" if keyword.iskeyword(field) or field == "self" else field


def parse(text: str) -> Fields:
    return _block(lint.nodes(text))


def _block(nodes: list[lint.Node]) -> Fields:
    found: dict[str, list[Any]] = defaultdict(list)
    for node in nodes:
        require(node.name, f"{node.value!r} stands where the name of a field should")
        found[node.name] += (_value(item, node.name) for item in node.items)
    listed = {node.name for node in nodes if node.value.startswith("[")}
    return {
        name: values if name in listed or len(values) > 1 else values[0]
        for name, values in found.items()
    }


def _value(node: lint.Node, name: str) -> Any:
    text = node.value
    if text.startswith(("{", "<")):
        return _block(node.children)
    if text.startswith(("'", '"')):
        parts = (text_encoding.CUnescape(token[0][1:-1]) for token in lint.tokens(text))
        return b"".join(parts).decode(errors="surrogateescape")
    if text in ("true", "True", "false", "False"):
        return text.lower() == "true"
    with suppress(ValueError):
        return text_format.ParseInteger(text, is_signed=True, is_long=True)
    with suppress(ValueError):
        return text_format.ParseFloat(text)
    require(not text.startswith(("$", "%", "@")), f"{name} holds a template that is not filled in")
    require(text.isidentifier(), f"{name} has no value that can be read")
    return text  # An enum's.
