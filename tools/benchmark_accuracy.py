"""Train LeNet on full Fashion-MNIST for 10,000 iterations, in real Caffe and in caffelike.

CAFFE_PREFIX=/path/to/caffe python -m tools.benchmark_accuracy
"""

import re
import tempfile
from pathlib import Path

import click

from caffelike.formats import prototxt
from caffelike.formats.overrides import override
from caffelike.formats.schema import SolverParameter
from tools.measuring import CAFFELIKE, ROOT, describe_blas, real_caffe, run

LENET = ROOT / "prototxt" / "lenet"
FIELDS = {
    "net": LENET / "train_val.prototxt",
    "max_iter": 10000,
    "test_interval": 10000,
    "test_iter": 100,
    "snapshot_after_train": False,
}


@click.command(help=__doc__)
@click.option("--caffe-prefix", envvar="CAFFE_PREFIX", type=Path, required=True)
@click.option(
    "--images",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    default="/usr/share/datasets/fashion-mnist",
    help="The folder of the four .gz files; by default, that of Debian's dataset-fashion-mnist.",
)
def main(caffe_prefix: Path, images: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part, phase in (("train", "train"), ("t10k", "test")):
            files = [images / f"{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
            run([*CAFFELIKE, "convert-mnist", *files, f"data/sample/{phase}_lmdb"], folder)
        solver = prototxt.read(str(LENET / "solver.prototxt"), SolverParameter)
        override(solver, [(field, str(value)) for field, value in FIELDS.items()])
        (folder / "solver.prototxt").write_text(prototxt.render(solver))
        programs = {"Caffe": real_caffe(caffe_prefix), "caffelike": CAFFELIKE}
        print(describe_blas(programs["Caffe"]))
        for title, program in programs.items():
            log = run([*program, "train", "-solver", "solver.prototxt"], folder).log
            accuracy = float(re.findall(r"Test net output #\d+: accuracy = (\S+)", log)[-1])
            print(f"{title}: {accuracy:.2%}")


if __name__ == "__main__":
    main()
