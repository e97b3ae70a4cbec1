"""What signals do to a training run."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from caffelike.solvers.loop import Solver

EFFECTS = ("stop", "snapshot", "none")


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

    numbers = [number for number in signal.Signals if number.name in effects]
    before = [signal.signal(number, handle) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
    if stops and solver.iteration < solver.settings.max_iter:
        raise click.exceptions.Exit(exit_code(stops[0]))
