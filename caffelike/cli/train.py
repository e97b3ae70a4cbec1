"""`caffelike train`."""

from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, open_log
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import path_map_option, split_pairs, state_options
from caffelike.cli.progress import progress_bar
from caffelike.cli.signals import EFFECTS, steered_by_signals
from caffelike.cli.user_code import plugin_option, python_path_option
from caffelike.errors import blame
from caffelike.paths import Paths

if TYPE_CHECKING:
    import torch

    from caffelike.formats.schema import SolverParameter
    from caffelike.solvers.loop import Solver


@click.command()
@click.option("--solver", "solver_file", metavar="FILE", required=True, help="The solver.prototxt.")
@click.option(
    "--snapshot", metavar="FILE|latest", help="Resume from a .solverstate, or the newest."
)
@click.option("--weights", metavar="FILES", help="Start from these .caffemodel files (a,b).")
@device_options
@state_options
@click.option(
    "--set",
    "overrides",
    metavar="FIELD=VALUE",
    multiple=True,
    callback=split_pairs,
    help="Override a solver field. Repeatable.",
)
@path_map_option
@plugin_option
@python_path_option
@click.option("--replay-dropout", cls=Switch, help="On a GPU, use the masks of Caffe's CPU run.")
@click.option("--pca-noise", metavar="FILE", help="Add colour noise; see compute-image-mean --pca.")
@click.option("--overwrite", cls=Switch, help="Replace snapshots and logs without a backup.")
@click.option("--sigint_effect", type=click.Choice(EFFECTS), default="stop", show_default=True)
@click.option("--sighup_effect", type=click.Choice(EFFECTS), default="snapshot", show_default=True)
@log_options
def train(
    solver_file: str,
    snapshot: str | None,
    weights: str | None,
    device_name: str | None,
    stage: str,
    level: int | None,
    overrides: list[tuple[str, str]],
    paths: Paths,
    replay_dropout: bool,
    pca_noise: str | None,
    overwrite: bool,
    sigint_effect: str,
    sighup_effect: str,
    logs: LogFiles,
) -> None:
    """Train a net, or go on training it."""
    latest, snapshot = snapshot == "latest", None if snapshot == "latest" else snapshot
    if snapshot and weights:
        raise click.UsageError("give --snapshot to resume or --weights to fine-tune, not both")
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

    chosen = _announce_device(settings, device_name, logs, overwrite)
    with computing():
        solver = Solver(
            SolverDefinition(settings, solver_file, paths),
            chosen,
            replay_dropout=replay_dropout or None,
            overwrite=overwrite,
            pca_noise=pca_noise and paths.mapped(pca_noise),
        )
        solver.load_weights(weight_files)
        if snapshot:
            glog.say("caffe.cpp:242", f"Resuming from {snapshot}")
            solver.restore(snapshot)
        elif latest:
            solver.restore_latest()
        glog.say("caffe.cpp:248", "Starting Optimization")
        with steered_by_signals(solver, sigint_effect, sighup_effect):
            _solve_with_progress(solver)
            glog.say("caffe.cpp:259", "Optimization Done.")


def _announce_device(
    settings: "SolverParameter", name: str | None, logs: LogFiles, overwrite: bool
) -> "torch.device":
    import torch

    from caffelike import runtime

    device, notice = (
        (runtime.demand_device(name), "") if name else runtime.preferred_device(settings)
    )
    open_log(logs, device, overwrite=overwrite)
    if notice:
        glog.warn(notice)
    if device.type == "cuda":
        settings.device_id = device.index
        glog.say("caffe.cpp:218", f"Using GPUs {device.index}")
        glog.say("caffe.cpp:223", f"GPU {device.index}: {torch.cuda.get_device_name(device)}")
    else:
        glog.say("caffe.cpp:211", "Use CPU.")
    return device


def _solve_with_progress(solver: "Solver") -> None:
    with progress_bar("Training", solver.settings.max_iter, solver.iteration) as show:
        solver.listeners.append(lambda event: show(solver.iteration))
        solver.solve()
