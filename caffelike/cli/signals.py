"""What signals do to a training run."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caffelike.solvers.loop import Solver

EFFECTS = ("stop", "snapshot", "none")


@contextmanager
def steered_by_signals(solver: "Solver", sigint: str, sighup: str) -> Iterator[None]:
    """SIGTERM, which a batch system sends before it kills, always snapshots and stops."""
    effects = {"SIGINT": [sigint], "SIGHUP": [sighup], "SIGTERM": ["snapshot", "stop"]}

    def handle(number: int, frame: object) -> None:
        wanted = effects[signal.Signals(number).name]
        if "snapshot" in wanted:
            solver.request_snapshot()
        if "stop" in wanted:
            solver.request_stop()

    numbers = [number for number in signal.Signals if number.name in effects]
    before = [signal.signal(number, handle) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
