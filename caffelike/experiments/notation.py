"""Fillers as a command line spells them, and prototxt laid out for people to read."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from caffelike.errors import error_context, require
from caffelike.formats.overrides import override
from caffelike.formats.schema import FillerParameter
from caffelike.randomness import fillers

_WIDTH = 100


def parse_filler(text: str) -> FillerParameter:
    """A type, and after a colon any further fields: `uniform:min=-0.1,max=0.1`."""
    kind, _, rest = text.partition(":")
    pairs = [pair.partition("=") for pair in rest.split(",") if pair]
    filler = FillerParameter()
    with error_context(f"--filler {text}"):
        require(
            kind and all(value for _, _, value in pairs),
            "write it as xavier, or as gaussian:std=0.01",
        )
        override(filler, [("type", kind), *((name.strip(), value) for name, _, value in pairs)])
        fillers.check_settings(filler)
    return filler


def readable(message: Any, comment: str) -> str:
    """A field on each line, and a layer on as few lines as fit."""
    lines = [f"# {line}" for line in comment.splitlines()]
    for entry in _entries(message):
        lines += _laid_out(entry, "")
    return "\n".join([*lines, ""])


def _entries(message: Any) -> Iterator[Any]:
    """Messages of the same type, with one value of one field each."""
    for field, content in message.ListFields():
        for value in content if field.is_repeated else [content]:
            yield type(message)(**{field.name: [value] if field.is_repeated else value})


def _laid_out(entry: Any, indent: str) -> list[str]:
    [(field, content)] = entry.ListFields()
    whole = indent + text_format.MessageToString(entry, as_one_line=True)
    if len(whole) <= _WIDTH or not field.message_type:
        return [whole]
    lines: list[str] = []
    for inner in _entries(content[0] if field.is_repeated else content):
        first, *rest = _laid_out(inner, indent + "  ")
        joined = f"{lines[-1]} {first.lstrip()}" if lines else ""
        if 0 < len(joined) <= _WIDTH and not rest and not first.split()[0].endswith("_param"):
            lines[-1] = joined
        else:
            lines += [first, *rest]
    return [f"{indent}{field.name} {{", *lines, f"{indent}}}"]
