"""The loop's events as TensorBoard's scalars."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from caffelike.errors import MachineError, error_context, require
from caffelike.solvers import events


def require_installed() -> None:
    if not find_spec("tensorboard"):
        raise MachineError("event files need TensorBoard: pip install tensorboard")


def local(path: str | os.PathLike[str]) -> str:
    """TensorBoard would take s3://x for an address, and it cannot open a path that is not UTF-8."""
    path = os.path.abspath(path)
    require(path == path.encode(errors="replace").decode(), "TensorBoard needs a UTF-8 path")
    return path


@contextmanager
def writing(
    folder: str, iteration: int, listeners: list[Callable[[events.Event], None]]
) -> Iterator[None]:
    """What earlier runs wrote into `folder` from `iteration` on is hidden, and stays on disk."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with error_context(folder):
        writer = EventFileWriter(local(folder), flush_secs=10)
    start = SessionLog(status=SessionLog.START)
    writer.add_event(Event(wall_time=time.time(), step=iteration, session_log=start))

    def write(event: events.Event) -> None:
        if scalars := _scalars(event):
            summary = Summary(value=[{"tag": k, "simple_value": x} for k, x in scalars.items()])
            writer.add_event(Event(wall_time=time.time(), step=event.iteration, summary=summary))

    listeners.append(write)
    with closing(writer):
        yield


def _scalars(event: events.Event) -> dict[str, float]:
    match event:
        case events.Displayed(loss=loss, outputs=outputs):
            return _named("train", outputs) | {"train/loss": loss}
        case events.FinalLoss(loss=loss):
            return {"train/loss": loss}
        case events.Tested(net=net, outputs=outputs):
            return _named(f"test{net or ''}", outputs)
        case events.RateDisplayed(rate=rate):
            return {"lr": rate}
    return {}


def _named(phase: str, outputs: list[events.Output]) -> dict[str, float]:
    return {f"{phase}/{x.name}": x.values[0] for x in outputs if len(x.values) == 1}
