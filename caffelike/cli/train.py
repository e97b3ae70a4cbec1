"""`caffelike train`."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, execution_options, open_log
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.net_options import net_options, weights_option
from caffelike.cli.options import (
    overrides_option,
    replay_dropout_option,
)
from caffelike.cli.outputs import overwrite_option, progress_bar
from caffelike.cli.signals import STOP_SIGNALS, exit_code, handling
from caffelike.errors import error_context, refuse_on_windows, require
from caffelike.net_source import NetSource
from caffelike.solvers import tensorboard
from caffelike.solvers.options import ExecutionOptions
from caffelike.solvers.watchdog import GRACE_SECONDS

if TYPE_CHECKING:
    import torch

    from caffelike.formats.schema import SolverParameter
    from caffelike.solvers.loop import Solver

_EFFECT = click.Choice(["stop", "snapshot", "none"])
_POLL_SECONDS = 0.1


@click.command()
@click.option("--solver", metavar="FILE", required=True, help="The solver.prototxt.")
@click.option(
    "--snapshot",
    metavar="FILE|latest",
    help="Resume from a .solverstate, or from this run's latest snapshot.",
)
@weights_option(help="Start from these .caffemodel files (a,b).")
@device_options
@net_options("state")
@overrides_option
@replay_dropout_option
@click.option(
    "--pca-noise",
    metavar="FILE",
    help="Add AlexNet's colour noise, from the file that compute-image-mean --pca wrote.",
)
@execution_options
@click.option(
    "--deterministic", cls=Switch, help="Use only GPU kernels that give the same bits on every run."
)
@click.option("--tensorboard", "board", metavar="DIR", help="Also write TensorBoard events there.")
@overwrite_option
@click.option("--sigint_effect", type=_EFFECT, default="stop", help="What Ctrl-C does.")
@click.option("--sighup_effect", type=_EFFECT, default="snapshot", help="What a hang-up does.")
@log_options
def train(
    source: NetSource,
    snapshot: str | None,
    device_name: str | None,
    overrides: list[tuple[str, str]],
    replay_dropout: bool | None,
    pca_noise: str | None,
    execution: ExecutionOptions,
    deterministic: bool,
    board: str | None,
    overwrite: bool,
    sigint_effect: str,
    sighup_effect: str,
    logs: LogFiles,
) -> None:
    """Train a net, resume its training, or fine-tune it."""
    paths, level, weights = source.paths, source.level, source.weights
    latest, snapshot = snapshot == "latest", None if snapshot == "latest" else snapshot
    if snapshot and weights:
        raise click.UsageError("give --snapshot to resume or --weights to fine-tune, not both")
    if board:
        tensorboard.require_installed()
    device_name, logs = _take_rank(device_name, replace(logs, append=latest))
    from caffelike import runtime
    from caffelike.solvers.definition import SolverDefinition, read_solver
    from caffelike.solvers.distributed import ProcessGroup
    from caffelike.solvers.loop import Solver

    solver_file = paths.mapped(source.solver or "")
    settings = read_solver(solver_file, overrides)
    # As in Caffe, both are always set, and no --stage is one stage without a name.
    settings.train_state.level = settings.train_state.level if level is None else level
    settings.train_state.stage.extend(source.stages or [""])
    if snapshot or weights:
        settings.ClearField("weights")
    with error_context("--weights"):
        weight_files = [paths.find(file.strip()) for file in weights]
    with error_context("--snapshot"):
        snapshot = snapshot and paths.find(snapshot)

    chosen = _announce_device(settings, device_name, logs, overwrite)
    repeatable = runtime.deterministic() if deterministic else nullcontext()
    with computing(), repeatable, ProcessGroup.joined(chosen) as group:
        if group.size > 1:
            glog.note(f"Training on {group.size} ranks, each with the whole batch size")
        solver = Solver(
            SolverDefinition(settings, solver_file, paths),
            chosen,
            replay_dropout=replay_dropout,
            gpu_flag=bool(click.get_current_context().params["gpu"]),
            overwrite=overwrite,
            execution=execution,
            group=group,
            pca_noise=pca_noise and paths.mapped(pca_noise),
        )
        solver.load_weights(weight_files)
        if snapshot:
            glog.say("caffe.cpp:242", f"Resuming from {snapshot}")
            solver.restore(snapshot)
        elif latest and (snapshot := solver.restore_latest()):
            require(
                solver.iteration <= settings.max_iter or not settings.HasField("max_iter"),
                f"{snapshot} is past max_iter {settings.max_iter}, so it is of another run",
            )
        glog.say("caffe.cpp:248", "Starting Optimization")
        with _steered_by_signals(solver, sigint_effect, sighup_effect):
            _solve_with_progress(solver, board)
            glog.say("caffe.cpp:259", "Optimization Done.")


def _take_rank(device_name: str | None, logs: LogFiles) -> tuple[str | None, LogFiles]:
    """Several devices need a process each. Each of those takes its own, and only the first logs."""
    names = (device_name or "").split(",")
    if "WORLD_SIZE" not in os.environ and len(names) > 1:
        from caffelike.devices import parse_device

        # Trying the GPUs here would take memory on each for the whole run.
        gpus = [device for device in map(parse_device, names) if device.type == "cuda"]
        require(
            len(set(gpus)) == len(gpus) in (0, len(names)),
            "name each GPU only once, and do not mix GPUs with the CPU",
        )
        context = click.get_current_context()
        context.exit(_launch(context.obj, len(names)))
    if int(os.environ.get("RANK", 0)):
        glog.logger.setLevel(logging.CRITICAL)
        logs = LogFiles(None, None)
    if len(names) > 1:
        require(_local_rank() < len(names), f"there are more processes here than {device_name}")
        return names[_local_rank()], logs
    return (f"cuda:{_local_rank()}" if device_name == "cuda" else device_name), logs


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _announce_device(
    settings: "SolverParameter", name: str | None, logs: LogFiles, overwrite: bool
) -> "torch.device":
    import torch

    from caffelike.devices import demand_device, preferred_device

    if "LOCAL_RANK" in os.environ:
        settings.device_id = _local_rank()
    device, warning = (demand_device(name), "") if name else preferred_device(settings)
    open_log(logs, device, overwrite=overwrite)
    if warning:
        glog.warn(warning)
    if device.type == "cuda":
        settings.device_id = device.index
        glog.say("caffe.cpp:218", f"Using GPUs {device.index}")
        glog.say("caffe.cpp:223", f"GPU {device.index}: {torch.cuda.get_device_name(device)}")
    else:
        glog.say("caffe.cpp:211", "Use CPU.")
    return device


def _solve_with_progress(solver: "Solver", board: str | None) -> None:
    if solver.group.rank:
        solver.solve()
        return
    with (
        progress_bar("Training", solver.settings.max_iter, solver.iteration) as show,
        tensorboard.writing(board, solver.iteration, solver.listeners) if board else nullcontext(),
    ):
        solver.listeners.append(lambda event: show(solver.iteration))
        solver.solve()


@contextmanager
def _steered_by_signals(solver: "Solver", sigint: str, sighup: str) -> Iterator[None]:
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


def _launch(arguments: Sequence[str], count: int) -> int:
    """Run our own command line again for each rank, as torchrun would. Return the exit code.

    torch's `elastic_launch` will not do: it answers SIGINT and SIGHUP by ending every rank,
    whatever the flags for those say, and kills a rank whose last snapshot takes over 30 s.
    """
    refuse_on_windows("train on several devices", "it stops its ranks by signals")
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(count), "CAFFELIKE_RENDEZVOUS": Path(folder, "store").as_uri()}
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "caffelike", *arguments],
                env=threads
                | os.environ
                | shared
                | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            )
            for rank in range(count)
        ]
        try:
            with handling(STOP_SIGNALS, lambda number, _: ranks[0].send_signal(number)):
                return _await(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def _await(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The first failure is the cause of the others."""
    failure, deadline = 0, float("inf")
    while True:
        codes = [rank.poll() for rank in ranks]
        if not failure and any(codes):
            failure, deadline = min(filter(None, codes)), time.monotonic() + GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return failure if failure >= 0 else exit_code(-failure)
        time.sleep(_POLL_SECONDS)
