"""What a port's readers have in place of caffelike's errors."""

from collections.abc import Iterator
from contextlib import contextmanager


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


@contextmanager
def error_context(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
