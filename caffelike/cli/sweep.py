"""`caffelike sweep`."""

import os
import re
from dataclasses import replace
from typing import Any

import click

from caffelike import glog
from caffelike.cli.devices import device_names, device_option, execution_options
from caffelike.cli.gflags import Switch
from caffelike.cli.net_options import project_options
from caffelike.cli.options import overrides_option, repeatable_option, split_pairs
from caffelike.cli.outputs import folder_option
from caffelike.errors import refuse_on_windows, require
from caffelike.paths import Paths
from caffelike.solvers.options import ExecutionOptions

# Not inside brackets, which hold one value of a repeated field.
_BETWEEN_VALUES = re.compile(r",(?![^\[]*\])")


def _varied(
    context: click.Context, option: click.Parameter, flags: tuple[str, ...]
) -> list[tuple[str, list[str]]]:
    return [
        (name, [value.strip() for value in _BETWEEN_VALUES.split(values)])
        for name, values in split_pairs(context, option, flags)
    ]


def _seeds(context: click.Context, option: click.Parameter, flags: tuple[str, ...]) -> list[int]:
    seed = click.IntRange(0, 2**63 - 1)
    return [seed(text, option, context) for flag in flags for text in flag.split(",")]


@click.command()
@repeatable_option("--solver", "solvers", metavar="FILE", required=True, help="A solver to try.")
@repeatable_option(
    "--filler",
    "fillers",
    metavar="TYPE[:FIELD=VALUE,...]",
    help="A weight filler to try in the Convolution and InnerProduct layers.",
)
@repeatable_option("--net", "nets", metavar="FILE", help="A net to try in place of the solver's.")
@repeatable_option(
    "--vary",
    "varied",
    metavar="FIELD=A,B",
    callback=_varied,
    help="A solver field, and the values to try.",
)
@repeatable_option(
    "--seed",
    "--seeds",
    "seeds",
    metavar="A,B",
    callback=_seeds,
    help="The values of random_seed, over which the report averages.",
)
@overrides_option
@folder_option(required=True, help="The sweep's folder.")
@click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="How many runs train at a time. By default one, or one for each GPU.",
)
@click.option("--gpu", metavar="N,M|all", help="Spread the runs over these GPUs.")
@device_option
@execution_options
@click.option(
    "--dry-run", cls=Switch, help="Write each run's files and the report, but train nothing."
)
@project_options
def sweep(
    overrides: list[tuple[str, str]],
    folder: str,
    jobs: int | None,
    gpu: str | None,
    device: str | None,
    execution: ExecutionOptions,
    dry_run: bool,
    paths: Paths,
    **axes: Any,
) -> None:
    """Train every combination of some solvers, nets, fillers and seeds, and compare them.

    Run the same command again to resume a stopped sweep. All runs train in float32, with or without
    a seed, unless you give --precision.
    """
    # Left open, it would depend on each cell's seed and device.
    execution = replace(execution, precision=execution.precision or "float32")
    from caffelike.cli import sweep_workers
    from caffelike.experiments.sweep.grid import Planner, points_of

    if task := os.environ.pop(sweep_workers.TASK, ""):
        sweep_workers.run_task(task, execution)
        return
    points = points_of(**axes)
    devices = _devices(gpu, device, jobs)
    if len(devices) > 1 and not dry_run:
        refuse_on_windows("sweep with several --jobs or GPUs", "it stops its workers by signals")
    with glog.collected_warnings() as warnings:
        setups = list(map(Planner(overrides, paths, dry_run=dry_run).set_up, points))
    for warning in dict.fromkeys(warnings):
        glog.warn(warning)
    sweep_workers.run_sweep(setups, folder, [] if dry_run else devices, execution)


def _devices(gpu: str | None, device: str | None, jobs: int | None) -> list[str | None]:
    """One for each cell that runs at a time. None leaves the choice to the solver."""
    from caffelike.devices import demand_device

    names = device_names(gpu, device)
    for name in names:
        require(demand_device(name).type != "meta", f"--device {name} cannot compute")
    require(
        (jobs or len(names)) >= len(names), f"--jobs {jobs} would leave some of --gpu {gpu} idle"
    )
    return [names[slot % len(names)] if names else None for slot in range(jobs or len(names) or 1)]
