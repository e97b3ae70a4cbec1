"""Running a sweep's cells: one by one in this process, or side by side in others."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.devices import computing
from caffelike.cli.signals import STOP_SIGNALS, handling
from caffelike.solvers.options import ExecutionOptions

if TYPE_CHECKING:
    from caffelike.experiments.sweep.store import Job

_POLL_SECONDS = 0.1
# The environment variable that makes a process a worker.
TASK = "CAFFELIKE_SWEEP_TASK"


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Gives a list, which gains the numbers of the signals that ask for an end."""
    received: list[int] = []
    # Under nohup, a closed terminal is no reason to stop.
    ignored = {each.name for each in signal.Signals if signal.getsignal(each) == signal.SIG_IGN}
    with handling({*STOP_SIGNALS} - ignored, lambda number, _: received.append(number)):
        yield received


def run_here(
    jobs: Sequence["Job"],
    device: str | None,
    execution: ExecutionOptions,
    should_stop: Callable[[], bool],
) -> Generator["Job", None, None]:
    """Yields each job as it ends."""
    from caffelike.experiments.sweep.trainer import Trainer

    for job in jobs:
        if should_stop():
            return
        glog.note(f"Training {job.folder}")
        Trainer(computing, execution, should_stop, device).train(job.folder, job.moves)
        gc.collect()  # A solver's memory, on a GPU too, is held by cycles.
        yield job


def run_apart(
    jobs: Sequence["Job"], devices: Sequence[str | None], should_stop: Callable[[], bool]
) -> Generator["Job", None, None]:
    """A process for each cell, and a slot for each of `devices`. Yields each job as it ends."""
    import torch

    from caffelike.experiments.sweep.store import Outcome

    threads = max(1, torch.get_num_threads() // min(len(devices), len(jobs)))
    environment = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    # With our own flags, since those that bring in the user's layers must reach each process.
    command = [sys.executable, "-m", "caffelike", *click.get_current_context().obj]
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while running or (waiting and not should_stop()):
            for slot, device in enumerate(devices):
                if slot not in running and waiting and not should_stop():
                    job = waiting.pop(0)
                    glog.note(f"Training {job.folder}")
                    task = json.dumps([job.folder, job.moves, device, slot, os.getpid()])
                    # In a session of its own, so that Ctrl-C reaches it only through us.
                    process = subprocess.Popen(
                        command, env=environment | {TASK: task}, start_new_session=True
                    )
                    running[slot] = job, process
            time.sleep(_POLL_SECONDS)
            for slot, (job, process) in list(running.items()):
                if should_stop():
                    process.terminate()
                if (code := process.poll()) is not None:
                    del running[slot]
                    if code and not should_stop():
                        how = f"signal {-code}" if code < 0 else f"exit code {code}"
                        Outcome("failed", f"its process ended with {how}").write(job.folder)
                    yield job
    finally:
        for _, process in running.values():
            process.terminate()
            process.wait()


def run_task(task: str, execution: ExecutionOptions) -> None:
    """The other end of `run_apart`. It also stops if the sweep itself is killed."""
    from caffelike.experiments.sweep.store import locked_by_worker
    from caffelike.experiments.sweep.trainer import Trainer

    folder, moves, device, slot, parent = json.loads(task)
    with locked_by_worker(os.path.dirname(folder), slot), stop_requests() as received:
        trainer = Trainer(
            computing, execution, lambda: bool(received) or os.getppid() != parent, device, slot
        )
        if not trainer.should_stop():  # By now another sweep may have the folder.
            trainer.train(folder, moves)
