"""Handling the signals that end a command."""

import os
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def exit_code(number: int) -> int:
    """What a shell shows for a program that this signal has ended."""
    return 128 + number


def _let_child_be_ended() -> None:
    """A Python layer's pool ends its workers by SIGTERM, and our handler can keep one alive."""
    if getattr(signal.getsignal(signal.SIGTERM), "__module__", "").startswith(__package__):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_child_be_ended)


@contextmanager
def handling(names: Collection[str], handler: Any) -> Iterator[None]:
    """Signals go by name, because Windows lacks some."""
    before = {each: signal.signal(each, handler) for each in signal.Signals if each.name in names}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
