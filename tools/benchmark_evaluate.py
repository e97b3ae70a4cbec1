"""Time `evaluate` against `test`, and measure its memory over ten times the records.

python -m tools.benchmark_evaluate [--caffe PREFIX]
"""

import tempfile
from itertools import cycle, islice
from pathlib import Path

import click

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.formats import idx
from tools.measuring import CAFFELIKE, real_caffe, run
from tools.sample_images import SAMPLE


def write_sample(path: Path, count: int) -> None:
    pixels = idx.read(str(SAMPLE / "test-images-idx3-ubyte.gz"), 3)[:, None]
    labels = idx.read(str(SAMPLE / "test-labels-idx1-ubyte.gz"), 1).tolist()
    records = islice(cycle(list(map(datum.encode, pixels, labels))), count)
    write_database(str(path), ((b"%08d" % at, record) for at, record in enumerate(records)))


@click.command(help=__doc__)
@click.option("--caffe", type=click.Path(exists=True, path_type=Path), help="Real Caffe's folder.")
@click.option("--net", default="lenet", show_default=True, help="A model of the zoo.")
@click.option("--records", default=10_000, show_default=True, help="A multiple of 100.")
@click.option("--rounds", default=3, show_default=True, help="The fastest counts.")
def main(caffe: Path | None, net: str, records: int, rounds: int) -> None:
    for count in records, 10 * records:
        with tempfile.TemporaryDirectory() as name:
            write_sample((folder := Path(name)) / "db", count)
            settings = ["max_iter=20", "test_initialization=false", "snapshot_prefix=w"]
            zoo = ["zoo", net, "--train=db", "--test=db", "--test-batch-size=100", "-o=."]
            run([*CAFFELIKE, *zoo, *(f"--set={each}" for each in settings)], folder)
            run([*CAFFELIKE, "train", "--solver=solver.prototxt"], folder)
            model = ["-model=train_val.prototxt", "-weights=w_iter_20.caffemodel"]
            test = ["test", *model, f"-iterations={count // 100}"]
            commands = {"evaluate": [*CAFFELIKE, "evaluate", *model], "test": [*CAFFELIKE, *test]}
            commands |= {"caffe test": [*real_caffe(caffe), *test]} if caffe else {}
            runs = [[run(command, folder) for command in commands.values()] for _ in range(rounds)]
        for title, *repeats in zip(commands, *runs, strict=True):
            best = min(repeats, key=lambda each: each.seconds)
            print(f"{count:9,} records  {title:10} {best.seconds:6.2f} s {best.megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
