"""Strings that are not UTF-8, such as a folder's name in GBK.

Caffe's strings are bytes. Python keeps a byte that is not UTF-8 as a lone surrogate, which protobuf
rejects, so inside a message a private-use character stands for it.
"""

import json

_TO_MESSAGE = {0xDC00 + byte: 0x10FF00 + byte for byte in range(128, 256)}
_TO_NATIVE = {private: surrogate for surrogate, private in _TO_MESSAGE.items()}


def for_message(text: str | bytes) -> str:
    """A flag, a path or a file's bytes, as a string field can hold them."""
    decoded = text.decode(errors="surrogateescape") if isinstance(text, bytes) else text
    return decoded.translate(_TO_MESSAGE)


def native(text: str) -> str:
    """A string field, as `open` and users' code take it."""
    return text if text.isascii() else text.translate(_TO_NATIVE)


def is_utf8(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


def json_text(data: object, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=indent)


def to_bytes(text: str) -> bytes:
    return native(text).encode(errors="surrogateescape")
