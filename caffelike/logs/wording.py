"""Text and numbers from a log, made safe to show."""

import math

_LONGEST = 200


def printable(text: str) -> str:
    """Control characters are escaped, so that a name cannot forge a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(text: str, longest: int = _LONGEST) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def json_number(value: float | None) -> float | str | None:
    """JSON has no nan or inf, so those are strings."""
    return value if value is None or math.isfinite(value) else str(value)
