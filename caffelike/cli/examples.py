"""The programs that Caffe builds from its examples. Only the launchers of `shim` start them."""

from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.main import caffelike, main
from caffelike.data.database import write_database
from caffelike.errors import require

if TYPE_CHECKING:
    from caffelike.data import Record


@click.command()
@click.argument("model")
@click.argument("weights")
@click.argument("mean")
@click.argument("labels")
@click.argument("image")
@click.pass_context
def classification(
    context: click.Context, model: str, weights: str, mean: str, labels: str, image: str
) -> None:
    """Print the five likeliest classes of IMAGE. Of MEAN, only each channel's average is used."""
    from caffelike.data.preprocessing import read_mean

    averages = ",".join(map(repr, read_mean(mean).mean((1, 2), dtype=float).tolist()))
    flags = ["--model", model, "--weights", weights, "--mean", averages, "--labels", labels]
    predict = caffelike.commands["predict"]
    with predict.make_context("predict", [*flags, "--", image], context) as inner:
        predict.invoke(inner)


@click.command("convert-mnist-pairs")
@click.argument("images")
@click.argument("labels")
@click.argument("database")
def convert_mnist_pairs(images: str, labels: str, database: str) -> None:
    """Write a LevelDB of random pairs of images, with the label 1 where their classes agree."""
    import numpy as np

    from caffelike.data import datum
    from caffelike.formats import idx

    pixels, classes = idx.read(images, 3), idx.read(labels, 1)
    count = len(pixels)
    require(count == len(classes), f"{images} has {count} items, but {labels} has {len(classes)}")
    glog.note(f"A total of {count} items.")

    def record(index: int) -> "Record":
        first, second = classes[pairs[index]]
        return b"%08d" % index, datum.encode(pixels[pairs[index]], int(first == second))

    pairs = np.random.default_rng().integers(count, size=(count, 2))  # Caffe's has no seed either.
    write_database(database, map(record, range(count)), "leveldb")


COMMANDS = [classification, convert_mnist_pairs]

if __name__ == "__main__":
    for command in COMMANDS:
        caffelike.add_command(command)
    main()
