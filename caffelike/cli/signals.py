"""Handling signals, and what they do to a training run."""

import os
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from caffelike.solvers.loop import Solver

EFFECTS = ("stop", "snapshot", "none")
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


@contextmanager
def steered_by_signals(solver: "Solver", sigint: str, sighup: str) -> Iterator[None]:
    """SIGTERM, which a batch system sends before it kills, always stops. A stop snapshots first."""
    effects = {"SIGINT": sigint, "SIGHUP": sighup, "SIGTERM": "stop"}
    stops = []

    def handle(number: int, frame: object) -> None:
        effect = effects[signal.Signals(number).name]
        if effect != "none":
            solver.request_snapshot()
        if effect == "stop":
            stops.append(number)
            solver.request_stop()

    with handling(effects, handle):
        yield
    if stops and solver.iteration < solver.settings.max_iter:
        raise click.exceptions.Exit(exit_code(stops[0]))
