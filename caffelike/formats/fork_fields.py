"""A layer's settings as Python values, whether or not the schema knows them."""

import keyword
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from google.protobuf import text_encoding, text_format

from caffelike.errors import InputError, require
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
    try:
        return _block(deque(token[0] for token in lint.tokens(text)))
    except IndexError:
        raise InputError(f"a block is not closed in {text[:200]}") from None


def _block(tokens: deque[str]) -> Fields:
    found: dict[str, list[Any]] = defaultdict(list)
    listed = set()
    while tokens and tokens[0] not in "}>":
        name = tokens.popleft()
        require(name.isidentifier(), f"{name!r} stands where the name of a field should")
        _skip(tokens, ":")
        if _skip(tokens, "["):
            listed.add(name)
            values = found[name]
            while not _skip(tokens, "]"):
                values.append(_value(tokens, name))
                _skip(tokens, ",")
        else:
            found[name].append(_value(tokens, name))
        _skip(tokens, ",;")
    return {
        name: values if name in listed or len(values) > 1 else values[0]
        for name, values in found.items()
    }


def _skip(tokens: deque[str], choices: str) -> bool:
    return bool(tokens and tokens[0] in choices and tokens.popleft())


def _value(tokens: deque[str], name: str) -> Any:
    token = tokens.popleft()
    if token in "{<":
        block = _block(tokens)
        tokens.popleft()
        return block
    if token[0] in "'\"":
        content = text_encoding.CUnescape(token[1:-1])
        while tokens and tokens[0][0] in "'\"":
            content += text_encoding.CUnescape(tokens.popleft()[1:-1])
        return content.decode(errors="surrogateescape")
    if token in ("true", "True", "false", "False"):
        return token.lower() == "true"
    with suppress(ValueError):
        return text_format.ParseInteger(token, is_signed=True, is_long=True)
    with suppress(ValueError):
        return text_format.ParseFloat(token)
    require(token not in "$%@", f"{name} holds a template that is not filled in")
    require(token.isidentifier(), f"{name} has no value that can be read")
    return token  # An enum's.
