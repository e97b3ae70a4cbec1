"""The programs that Caffe builds from its examples. Only the launchers of `shim` start them."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.devices import computing, open_device
from caffelike.cli.main import caffelike, main
from caffelike.cli.net_options import net_options
from caffelike.cli.predict import print_prediction
from caffelike.data.database import write_database
from caffelike.errors import error_context, require
from caffelike.net_source import NetSource

if TYPE_CHECKING:
    from caffelike.formats.blobs import Array, Shape


@click.command()
@click.argument("model")
@click.argument("weights")
@click.argument("mean")
@click.argument("labels")
@click.argument("image")
@net_options("device")
def classification(source: NetSource, mean: str, labels: str, image: str) -> None:
    """Print the five likeliest classes of IMAGE.

    Like Caffe's program, and unlike predict, it ignores how the model was trained. It resizes the
    image to the net's input, and subtracts the average of each of MEAN's channels.
    """
    from caffelike.data.labels import read_names
    from caffelike.graph.build import build_graph
    from caffelike.net.classifier import Classifier
    from caffelike.net.module import Net
    from caffelike.randomness.generators import Randomness

    paths, device = source.paths, open_device(source.device)
    with computing():
        graph = build_graph(source.read("TEST"))
        classifier = Classifier(Net(graph, Randomness(0), device, source.find_weights()))
        pixels = _prepared(paths.mapped(image), paths.mapped(mean), classifier.shape)
        output = classifier(pixels[None])
    scores = output.ravel()[: output.shape[1]]
    print_prediction(image, scores, read_names(paths.mapped(labels), len(scores)), 5, False)


def _prepared(path: str, mean_file: str, shape: "Shape") -> "Array":
    """Caffe's program ignores the EXIF tag, and makes an image grey only after decoding it."""
    import cv2
    import numpy as np

    from caffelike.data import images
    from caffelike.data.preprocessing import read_mean

    channels, height, width = shape
    mean = read_mean(mean_file).mean((1, 2), float, keepdims=True).astype(np.float32)
    require(len(mean) == channels, f"{mean_file} has {len(mean)} channels, not {channels}")
    with error_context(path):
        image = images.decode(Path(path).read_bytes(), None, path)[:3]
    if len(image) > channels:
        image = cv2.cvtColor(image.transpose(1, 2, 0), cv2.COLOR_BGR2GRAY)[None]
    prepared: Array = np.subtract(images.resize(image, height, width), mean, order="C")
    return prepared


@click.command("convert-mnist-pairs")
@click.argument("images")
@click.argument("labels")
@click.argument("database")
def convert_mnist_pairs(images: str, labels: str, database: str) -> None:
    """Write a LevelDB of random pairs of images, with the label 1 where their classes agree."""
    import numpy as np

    from caffelike.data import datum
    from caffelike.data.conversion import read_mnist

    pixels, classes = read_mnist(images, labels)
    count = len(pixels)
    glog.note(f"A total of {count} items.")
    pairs = np.random.default_rng().integers(count, size=(count, 2))  # Caffe's has no seed either.
    records = (
        (b"%08d" % index, datum.encode(pixels[[a, b]], int(classes[a] == classes[b])))
        for index, (a, b) in enumerate(pairs)
    )
    write_database(database, records, "leveldb")


COMMANDS = [classification, convert_mnist_pairs]

if __name__ == "__main__":
    for command in COMMANDS:
        caffelike.add_command(command)
    main()
