"""Time loading and saving a 500 MB caffemodel, and setting up ever deeper nets.

CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark_models
"""

import tempfile
from pathlib import Path
from statistics import median

import click

from tools.measuring import CAFFELIKE, describe_blas, moment, real_caffe, run

NET = """layer { name: "x" type: "DummyData" top: "x"
                 dummy_data_param { shape { dim: [1, 5000] } } }
""" + "".join(
    f"""layer {{ name: "y{index}" type: "InnerProduct" bottom: "x" top: "y{index}"
                 param {{ lr_mult: 0 }} param {{ lr_mult: 0 }}
                 inner_product_param {{ num_output: 5000 }} }}
        layer {{ name: "quiet{index}" type: "Silence" bottom: "y{index}" }}
    """
    for index in range(5)
)
SOLVER = """net: "net.prototxt" base_lr: 0 lr_policy: "fixed" max_iter: 0 solver_mode: CPU
snapshot_prefix: "%s" """


def compare_models(folder: Path, programs: dict[str, list[object]], rounds: int) -> None:
    (folder / "net.prototxt").write_text(NET)
    solver, train = folder / "solver.prototxt", ["train", "-solver", "solver.prototxt"]
    solver.write_text(SOLVER % "first")
    run([*programs["Caffe"], *train], folder)
    solver.write_text(SOLVER % "second")
    weights = ["-weights", "first_iter_0.caffemodel"]
    figures: dict[str, list[tuple[float, ...]]] = {title: [] for title in programs}
    for _ in range(rounds):
        for title, program in programs.items():
            saved = run([*program, *train, *weights], folder)
            marks = "Finetuning", "Starting Optim", "Snapshotting to", "Optimization Done"
            times = [moment(saved.log, mark) for mark in marks]
            scored = run([*program, "test", "-model=net.prototxt", *weights], folder)
            load, save = times[1] - times[0], times[3] - times[2]
            figures[title].append((load, scored.megabytes, save, saved.megabytes))
            for path in folder.glob("second_*"):
                path.unlink()
    for title, rows in figures.items():
        form = "{}: loads in {:.2f} s, in {:.0f} MB; snapshots in {:.2f} s, in {:.0f} MB"
        print(form.format(title, *map(median, zip(*rows, strict=True))))


def compare_depths(folder: Path) -> None:
    for depth in (110, 404, 1202):
        run([*CAFFELIKE, "zoo", f"cifar-resnet-{depth}", "-o", depth], folder)
        (folder / "solver.prototxt").write_text(
            (SOLVER % "deep").replace("net.prototxt", f"{depth}/deploy.prototxt")
            + "snapshot_after_train: false"
        )
        log = run([*CAFFELIKE, "train", "-solver", "solver.prototxt"], folder).log
        seconds = moment(log, "scaffolding done") - moment(log, "Initializing solver")
        print(f"ResNet-{depth}: set up in {seconds:.2f} s, {1000 * seconds / depth:.1f} ms a layer")


@click.command(help=__doc__)
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path, required=True)
@click.option("--rounds", default=3)
def main(caffe_prefix: Path, rounds: int) -> None:
    programs = {"Caffe": real_caffe(caffe_prefix), "caffelike": CAFFELIKE}
    print(describe_blas(programs["Caffe"]))
    with tempfile.TemporaryDirectory() as folder:
        compare_models(Path(folder), programs, rounds)
        compare_depths(Path(folder))


if __name__ == "__main__":
    main()
