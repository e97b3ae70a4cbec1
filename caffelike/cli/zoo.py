"""`caffelike zoo`."""

import math
from typing import Any

import click

from caffelike.cli.gflags import Switch
from caffelike.cli.options import (
    count_option,
    finite,
    mean_option,
    overrides_option,
    parse_dims,
    scale_option,
)
from caffelike.cli.outputs import folder_option, overwrite_option, say_wrote, write_into


def _one_of(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _size(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    dims, is_input = parse_dims(text, option.opts[0]), option.name == "input_size"
    if len(dims) > 2 + is_input or math.prod(dims) >= 2**31:
        raise click.BadParameter(f"give {option.metavar}, of fewer than 2^31 values")
    return dims if is_input else (dims * 2)[:2]


@click.command()
@click.argument("name")
@folder_option(help="The folder to write into. By default, NAME.")
@count_option("--classes", help="The number of classes. By default, the data's.")
@click.option(
    "--input-size",
    metavar="[C,]H,W",
    callback=_size,
    help="The net's input size. By default, the data's.",
)
@click.option("--filler", metavar="TYPE[:FIELD=VALUE,...]", help="The filler of the weights.")
@click.option("--train", metavar="PATH", help="The source of the training data.")
@click.option("--test", metavar="PATH", help="The source of the test data.")
@click.option(
    "--backend", type=_one_of("lmdb", "leveldb", "images", "hdf5"), help="The kind of both sources."
)
@count_option("--batch-size", help="The batch size in training.")
@count_option("--test-batch-size", help="By default, a size that divides the test set.")
@mean_option(help="A .binaryproto, or channel means; 0 for none.")
@scale_option(help="Multiplies pixels, after the mean.")
@click.option("--mirror", cls=Switch, default=None, help="Mirror training images, or --nomirror.")
@click.option("--crop", cls=Switch, default=None, help="Crop to the input size, or --nocrop.")
@click.option(
    "--resize",
    metavar="H,W",
    callback=_size,
    help="Resize listed images to this before they are cropped.",
)
@click.option(
    "--activation",
    type=_one_of("relu", "tanh", "sigmoid"),
    help="The activation, except in ResNets.",
)
@click.option(
    "--cost",
    type=_one_of("quadratic", "cross-entropy", "softmax", "hinge"),
    help="The perceptron's loss.",
)
@click.option(
    "--bias",
    type=float,
    callback=finite,
    help="The first value of those AlexNet biases that start at 1.",
)
@click.option(
    "--shortcut", type=_one_of("A", "B", "C"), help="The ResNet paper's option for shortcuts."
)
@click.option(
    "--stem",
    type=_one_of("cifar", "imagenet"),
    help="A ResNet's first layers. imagenet shrinks each side to a quarter.",
)
@click.option(
    "--dropout",
    type=click.FloatRange(0, 1, max_open=True),
    callback=finite,
    help="The dropout ratio of AlexNet and WRNs.",
)
@click.option(
    "--width-scale",
    type=click.FloatRange(0, 100, min_open=True),
    callback=finite,
    help="Multiplies every layer's width.",
)
@click.option("--rules", cls=Switch, help="Add a solver for each update rule of a published study.")
@overrides_option
@overwrite_option
def zoo(name: str, folder: str | None, overwrite: bool, **choices: Any) -> None:
    """Write a well-known model's train_val, deploy and solver files.

    \b
    NAME is one of:
      lenet, perceptron, alexnet
      resnet-N, plain-N              ImageNet's, for N of 18, 34, 50, 101 or 152
      cifar-resnet-N, cifar-plain-N  for N = 6n + 2; cifar- may go if N is not above
      wrn-N-K                        depth N = 6n + 4 and width K, such as wrn-28-10
    """
    from caffelike.experiments.zoo.catalogue import generate

    folder = folder or name
    files = generate(name, folder, **choices)
    write_into(folder, {path: [text.encode()] for path, text in files.items()}, overwrite)
    say_wrote(*files)
