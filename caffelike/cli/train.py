"""`caffelike train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from caffelike import __version__, glog
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import path_map_option, split_pairs
from caffelike.cli.progress import progress_bar
from caffelike.cli.signals import EFFECTS, steered_by_signals
from caffelike.errors import CaffelikeError, blame, require
from caffelike.paths import Paths

if TYPE_CHECKING:
    import torch

    from caffelike.formats.schema import SolverParameter
    from caffelike.solvers.loop import Solver


@click.command()
@click.option("--solver", "solver_file", metavar="FILE", required=True, help="The solver.prototxt.")
@click.option("--snapshot", metavar="FILE", help="Resume from this .solverstate.")
@click.option("--weights", metavar="FILES", help="Start from these .caffemodel files (a,b).")
@click.option("--gpu", metavar="N", help="Train on this GPU, or fail.")
@click.option("--device", metavar="NAME", help="Train on cpu, cuda or cuda:N, or fail.")
@click.option("--stage", metavar="NAMES", default="", help="Stages of the train net (a,b).")
@click.option("--level", type=click.IntRange(-(2**31), 2**31 - 1), metavar="N", help="Its level.")
@click.option(
    "--set",
    "overrides",
    metavar="FIELD=VALUE",
    multiple=True,
    callback=split_pairs,
    help="Override a solver field. Repeatable.",
)
@path_map_option
@click.option("--replay-dropout", cls=Switch, help="On a GPU, use the masks of Caffe's CPU run.")
@click.option("--overwrite", cls=Switch, help="Replace snapshots and logs without a backup.")
@click.option("--sigint_effect", type=click.Choice(EFFECTS), default="stop", show_default=True)
@click.option("--sighup_effect", type=click.Choice(EFFECTS), default="snapshot", show_default=True)
@log_options
def train(
    solver_file: str,
    snapshot: str | None,
    weights: str | None,
    gpu: str | None,
    device: str | None,
    stage: str,
    level: int | None,
    overrides: list[tuple[str, str]],
    paths: Paths,
    replay_dropout: bool,
    overwrite: bool,
    sigint_effect: str,
    sighup_effect: str,
    logs: LogFiles,
) -> None:
    """Train a net, or go on training it."""
    if snapshot and weights:
        raise click.UsageError("give --snapshot to resume or --weights to fine-tune, not both")
    if gpu and device:
        raise click.UsageError("give --gpu or --device, not both")
    from caffelike import runtime
    from caffelike.solvers.definition import SolverDefinition, read_solver
    from caffelike.solvers.loop import Solver

    solver_file = paths.mapped(solver_file)
    settings = read_solver(solver_file, overrides)
    # As in Caffe, both are always set, and no --stage is one stage without a name.
    settings.train_state.level = settings.train_state.level if level is None else level
    settings.train_state.stage.extend(stage.split(","))
    if snapshot or weights:
        settings.ClearField("weights")
    with blame("--weights"):
        weight_files = [paths.find(file.strip()) for file in weights.split(",")] if weights else []
    with blame("--snapshot"):
        snapshot = snapshot and paths.find(snapshot)

    chosen = _announce_device(settings, gpu, device, logs, overwrite)
    with runtime.tuned_process(), _explaining_memory():
        solver = Solver(
            SolverDefinition(settings, solver_file, paths),
            chosen,
            replay_dropout=replay_dropout or None,
            overwrite=overwrite,
        )
        solver.load_weights(weight_files)
        if snapshot:
            glog.say("caffe.cpp:242", f"Resuming from {snapshot}")
            solver.restore(snapshot)
        glog.say("caffe.cpp:248", "Starting Optimization")
        with steered_by_signals(solver, sigint_effect, sighup_effect):
            _solve_with_progress(solver)
    glog.say("caffe.cpp:259", "Optimization Done.")


def _announce_device(
    settings: "SolverParameter", gpu: str | None, name: str | None, logs: LogFiles, overwrite: bool
) -> "torch.device":
    import torch

    from caffelike import runtime

    if gpu:
        gpu = "0" if gpu == "all" and torch.cuda.device_count() < 2 else gpu
        require(
            gpu.isdecimal(), f"--gpu {gpu}: give one GPU's number; several are not supported yet"
        )
        name = f"cuda:{int(gpu)}"
    device, notice = (
        (runtime.demand_device(name), "") if name else runtime.preferred_device(settings)
    )
    logs.open(
        f"caffelike {__version__} on {runtime.describe_device(device)}, torch {torch.__version__}",
        overwrite=overwrite,
    )
    if notice:
        glog.warn(notice)
    if device.type == "cuda":
        settings.device_id = device.index
        glog.say("caffe.cpp:218", f"Using GPUs {device.index}")
        glog.say("caffe.cpp:223", f"GPU {device.index}: {torch.cuda.get_device_name(device)}")
    else:
        require(device.type == "cpu", f"--device {device} cannot train")
        glog.say("caffe.cpp:211", "Use CPU.")
    return device


def _solve_with_progress(solver: "Solver") -> None:
    with progress_bar("Training", solver.settings.max_iter, solver.iteration) as show:
        solver.listeners.append(lambda event: show(solver.iteration))
        solver.solve()


@contextmanager
def _explaining_memory() -> Iterator[None]:
    from caffelike.runtime import is_out_of_memory

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise CaffelikeError(
            "out of memory; a smaller batch_size with a larger iter_size gives the same updates "
            "in less, unless the net has BatchNorm"
        ) from None
