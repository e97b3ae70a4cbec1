"""Running a sweep's cells: one by one in this process, or side by side in others."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import takewhile

import click
import torch

from caffelike import glog
from caffelike.cli.devices import computing
from caffelike.cli.outputs import say_wrote
from caffelike.cli.signals import STOP_SIGNALS, exit_code, handling
from caffelike.experiments.sweep.grid import Setup
from caffelike.experiments.sweep.store import Job, Outcome, SweepFolder, locked, locked_by_worker
from caffelike.experiments.sweep.trainer import Trainer
from caffelike.progress import progress_bar
from caffelike.solvers.options import ExecutionOptions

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


def run_sweep(
    setups: Sequence[Setup], folder: str, devices: Sequence[str | None], execution: ExecutionOptions
) -> None:
    """One cell runs at a time on each of `devices`. Without any, only the files are written."""
    # Here, since the workers need no matplotlib.
    from caffelike.experiments.sweep.sweep_report import Results, report_files

    with locked(folder), stop_requests() as received:
        store, should_stop = SweepFolder(folder), partial(bool, received)
        with glog.collected_warnings():  # Planning gave the same ones.
            cells = store.lay_out(setups, str(execution.precision))
        due = [cell for cell in cells if not cell.outcome.is_final]
        glog.note(f"Runs to train: {len(due)} of {len(cells)}")
        if due and devices:
            trainer, done = (
                Trainer(computing, execution, should_stop, devices[0]),
                len(cells) - len(due),
            )
            ended = (
                _run_apart(due, devices, should_stop)
                if len(devices) > 1
                else _run_here(due, trainer)
            )
            with closing(ended), progress_bar("Runs", len(cells), done) as show:
                for count, job in enumerate(ended, done + 1):
                    job.outcome = outcome = Outcome.read(job.folder)
                    if outcome.message:
                        glog.warn(f"{job.folder} {outcome.status}: {outcome.message}")
                    elif outcome.status == "finished":
                        glog.note(f"Finished {job.folder} ({count} of {len(cells)})")
                    store.write_summaries({"results.csv": Results(cells).as_csv()})
                    show(count)
        results = Results(cells)
        store.write_summaries({"results.csv": results.as_csv(), **report_files(results)})
        click.echo(results.as_text())
        say_wrote(os.path.join(folder, "results.csv"), os.path.join(folder, "report.md"))
    if devices and not all(cell.outcome.is_final for cell in cells):
        glog.warn("The sweep is not done; run the same command to resume it")
        raise click.exceptions.Exit(exit_code(received[0]) if received else 1)


def _run_here(jobs: Sequence[Job], trainer: Trainer) -> Generator[Job, None, None]:
    """Yields each job as it ends."""
    for job in takewhile(lambda _: not trainer.should_stop(), jobs):
        glog.note(f"Training {job.folder}")
        trainer.train(job.folder, job.moves)
        gc.collect()  # A solver's memory, on a GPU too, is held by cycles.
        yield job


def _run_apart(
    jobs: Sequence[Job], devices: Sequence[str | None], should_stop: Callable[[], bool]
) -> Generator[Job, None, None]:
    """A process for each cell, and a slot for each of `devices`. Yields each job as it ends."""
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
    """The other end of `_run_apart`. It also stops if the sweep itself is killed."""
    folder, moves, device, slot, parent = json.loads(task)
    with locked_by_worker(os.path.dirname(folder), slot), stop_requests() as received:
        trainer = Trainer(
            computing, execution, lambda: bool(received) or os.getppid() != parent, device, slot
        )
        if not trainer.should_stop():  # By now another sweep may have the folder.
            trainer.train(folder, moves)
