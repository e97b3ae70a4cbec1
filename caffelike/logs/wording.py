"""What all reports share: text and numbers from a log, made safe to show."""

import math
from collections.abc import Iterable, Sequence

from caffelike.errors import require
from caffelike.tables import printable as printable

_LONGEST = 200


def printable_lines(lines: Iterable[str]) -> str:
    return "".join(printable(line).rstrip() + "\n" for line in lines)


def brief(text: str, longest: int = _LONGEST) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def json_number(value: float | None) -> float | str | None:
    """JSON has no nan or inf, so those are strings."""
    return value if value is None or math.isfinite(value) else str(value)


def json_verdict(is_consistent: bool) -> dict[str, str]:
    return {"verdict": "consistent" if is_consistent else "different"}


def require_verdict(is_consistent: bool, read_errors: Sequence[str]) -> None:
    """Refuse to call two inputs consistent if a part of them could not be read."""
    require(
        not (is_consistent and read_errors),
        f"no verdict: what was read agrees, but not all could be read. {'; '.join(read_errors)}",
    )
