"""Time the training of a detector in SSD's fork and in caffelike, data included."""

import tempfile
from pathlib import Path

import click

from caffelike.formats import prototxt
from caffelike.formats.schema import SolverParameter
from tools.measuring import CAFFELIKE, describe_blas, moment, real_caffe, run


@click.command()
@click.argument("prefix", type=click.Path(exists=True, path_type=Path))
@click.argument("solver")
@click.option("--iterations", default=5, show_default=True, help="Those timed, after the first.")
@click.option("--threads", default=2, show_default=True)
def benchmark(prefix: Path, solver: str, iterations: int, threads: int) -> None:
    """Train SOLVER from the working folder on the CPU. PREFIX holds the fork's bin/caffe."""
    settings, fork = prototxt.read(solver, SolverParameter), real_caffe(prefix)
    for field in ("test_net", "test_iter", "test_interval", "snapshot"):
        settings.ClearField(field)
    settings.max_iter, settings.display, settings.solver_mode = iterations + 1, 1, settings.CPU
    settings.snapshot_after_train, settings.random_seed = False, 1
    click.echo(describe_blas(fork))
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        (short := Path(scratch, "solver.prototxt")).write_text(prototxt.render(settings))
        for name, program in (("The fork", fork), ("caffelike", CAFFELIKE)):
            command = [*program, "train", "--solver", short]
            done = run(command, Path.cwd(), OMP_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=threads)
            first, last = (moment(done.log, ", lr = ", index) for index in (0, -1))
            seconds[name] = (last - first) / iterations
            click.echo(f"{name}: {seconds[name]:.2f} s an iteration, {done.megabytes:.0f} MB")
    click.echo(f"caffelike is {seconds['The fork'] / seconds['caffelike']:.1f} times as fast.")


if __name__ == "__main__":
    benchmark()
