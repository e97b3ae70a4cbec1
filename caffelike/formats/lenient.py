"""Reading text that has fields we do not know, such as a fork's, and listing them all."""

from typing import Any

from caffelike.formats import prototxt, unknown_fields
from caffelike.formats.unknown_fields import UnknownField

__all__ = ["UnknownField", "parse"]


def parse(text: str, message_class: Any, source: str) -> tuple[Any, list[UnknownField]]:
    """The message without its unknown fields, and those. Other errors raise, as they always do."""
    unknown = unknown_fields.find(text, message_class)
    rest = unknown_fields.without(text, (entry.span for entry in unknown))
    return prototxt.parse(rest, message_class, source), unknown
