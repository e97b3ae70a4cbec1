"""Commands that make databases, and their mean images."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

import click

from caffelike import glog
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import Command, finite, path_map_option, seed_option, stacked
from caffelike.errors import require
from caffelike.files import write_whole
from caffelike.paths import Paths
from caffelike.progress import progress_bar

if TYPE_CHECKING:
    from caffelike.data.conversion import Converter, Listed

Item = TypeVar("Item")

_VALIDATION_SHARE = 0.2
_BACKEND = click.Choice(["lmdb", "leveldb"], case_sensitive=False)
_backend_option = click.option(
    "--backend", type=_BACKEND, default="lmdb", help="The kind of database."
)
tool_options = stacked(path_map_option, log_options)


def image_options(command: Command) -> Command:
    """The flags of the tools that store images. Those of a `Converter` come as its keywords."""

    @click.option("--gray", cls=Switch, help="Store one channel.")
    @click.option("--resize_height", default=0, metavar="N", help="Resize images to this height.")
    @click.option("--resize_width", default=0, metavar="N", help="Resize images to this width.")
    @click.option("--check_size", cls=Switch, help="Stop if the images' sizes differ.")
    @click.option("--encoded", cls=Switch, help="Store image files, not their pixels.")
    @click.option("--encode_type", metavar="png|jpg", help="Encode the images in this format.")
    @click.option("--skip-unreadable", cls=Switch, help="Exit with 0 though images were left out.")
    @_backend_option
    @seed_option
    @tool_options
    @wraps(command)
    def with_size(gray: bool, resize_height: int, resize_width: int, **others: Any) -> None:
        size = max(0, resize_height), max(0, resize_width)
        if any(size) != all(size):
            raise click.UsageError("give both --resize_height and --resize_width, or neither")
        command(colour=not gray, size=size, **others)

    return with_size


def shuffled(entries: Sequence[Item], seed: int | None) -> list[Item]:
    import numpy as np

    from caffelike.randomness.stream import RandomStream

    seed = secrets.randbits(31) if seed is None else seed
    glog.note(f"--seed {seed} repeats this order")
    order = RandomStream(seed).shuffled(np.arange(len(entries), dtype=np.uint32))
    return [entries[index] for index in order]


def _counted(
    items: Iterable[Item],
    total: int,
    origin: str = "",
    every: int = 0,
    size: Callable[[Item], int] = lambda item: 1,
) -> Iterator[Item]:
    with progress_bar("Processing", total) as show:
        done, due = 0, every or total
        for item in items:
            yield item
            show(done := done + size(item))
            if due <= done and due < total:
                glog.say(origin, f"Processed {due} files.")
                due += every


@click.command("convert-mnist")
@click.argument("images")
@click.argument("labels")
@click.argument("database")
@_backend_option
@tool_options
def convert_mnist(
    images: str, labels: str, database: str, backend: str, paths: Paths, logs: LogFiles
) -> None:
    """Turn MNIST-style idx files, plain or .gz, into a database."""
    from caffelike.data import datum
    from caffelike.data.conversion import read_mnist
    from caffelike.data.database import write_database

    logs.open()
    pixels, classes = read_mnist(paths.mapped(images), paths.mapped(labels))
    count, rows, columns = pixels.shape
    glog.say("convert_mnist_data.cpp:88", f"A total of {count} items.")
    glog.say("convert_mnist_data.cpp:89", f"Rows: {rows} Cols: {columns}")
    records = (
        (b"%08d" % index, datum.encode(pixels[index, None], label))
        for index, label in enumerate(classes)
    )
    write_database(paths.mapped(database), _counted(records, count), backend)
    glog.say("convert_mnist_data.cpp:108", f"Processed {count} files.")


@click.command("convert-cifar")
@click.argument("source")
@click.argument("target")
@click.argument("backend", type=_BACKEND, default="lmdb")
@tool_options
def convert_cifar(source: str, target: str, backend: str, paths: Paths, logs: LogFiles) -> None:
    """Turn CIFAR-10's .bin files in the folder SOURCE into two databases in the folder TARGET."""
    from caffelike.data.conversion import cifar_records
    from caffelike.data.database import require_absent, write_database

    logs.open()
    files = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
    waiting = {}
    for part, names in files.items():
        database = os.path.join(paths.mapped(target), f"cifar10_{part}_{backend}")
        require_absent(database)
        waiting[database] = cifar_records([os.path.join(paths.mapped(source), n) for n in names])
    headings = {52: "Writing Training data", 73: "Writing Testing data"}
    for (database, records), (line, heading) in zip(waiting.items(), headings.items(), strict=True):
        glog.say(f"convert_cifar_data.cpp:{line}", heading)
        write_database(database, _counted(records, len(records)), backend)


@click.command("convert-imageset")
@click.argument("root")
@click.argument("rest", nargs=-1, metavar="[LIST] DATABASE")
@click.option(
    "--shuffle",
    cls=Switch,
    default=None,
    help="Store the images in a random order. That is the default only without a LIST.",
)
@click.option("--labels", metavar="FILE", help="Number the folders as this label map does.")
@click.option("--validation", metavar="PATH", help="Hold out part of each class in this database.")
@click.option(
    "--validation-share",
    "share",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    callback=finite,
    help=f"The share of each class to hold out. By default, {_VALIDATION_SHARE}.",
)
@image_options
def convert_imageset(
    root: str,
    rest: tuple[str, ...],
    shuffle: bool | None,
    labels: str | None,
    validation: str | None,
    share: float | None,
    skip_unreadable: bool,
    backend: str,
    seed: int | None,
    paths: Paths,
    logs: LogFiles,
    **settings: Any,
) -> None:
    """Turn the images that LIST names under ROOT into a database.

    Without LIST, each folder of ROOT is a class, and their names go to DATABASE.labels.txt.
    Give the training set's to --labels when you convert a validation set.
    """
    if share and not validation:
        raise click.UsageError("--validation-share needs --validation")
    if len(rest) not in (1, 2):
        raise click.UsageError("give ROOT LIST DATABASE, or ROOT DATABASE")
    if labels is not None and len(rest) == 2:
        raise click.UsageError("--labels numbers folders; a LIST has labels of its own")

    from caffelike.data import conversion, folders
    from caffelike.data.database import new_database, require_absent
    from caffelike.data.labels import map_path

    logs.open()
    *listing, database = map(paths.mapped, rest)
    databases = [database, *([paths.mapped(validation)] if validation else [])]
    if len(set(map(os.path.realpath, databases))) < len(databases):
        raise click.UsageError("--validation must name another database than DATABASE")
    for each in databases:
        require_absent(each)
    classes: list[str] = []
    if listing:
        entries = conversion.read_list(listing[0], root, paths)
    else:
        label_map = None if labels is None else paths.mapped(labels)
        entries, classes = folders.list_classes(paths.mapped(root), label_map)
    held = set()
    if validation:
        # Without a fixed seed, a second conversion would validate on the first's training images.
        seed = 1 if seed is None else seed
        held = conversion.held_out(entries, share or _VALIDATION_SHARE, seed)
    if shuffle or (shuffle is None and classes):
        glog.say("convert_imageset.cpp:86", "Shuffling data")
        entries = shuffled(entries, seed)
    glog.say("convert_imageset.cpp:89", f"A total of {len(entries)} images.")
    converter = conversion.Converter(**settings)
    if converter.encode_type and not converter.encoded:
        glog.say("convert_imageset.cpp:92", "encode_type specified, assuming encoded=true.")
    counts = {}
    with ExitStack() as stack:  # No database appears before all are whole, and have their maps.
        for each in databases:
            part = [entry for entry in entries if (entry in held) == (each != database)]
            put = stack.enter_context(new_database(each, backend))
            counts[each] = store(converter, part, put, "convert_imageset.cpp:147")
        if classes:
            names = "".join(f"{name}\n" for name in classes).encode()
            write_whole({map_path(each): [names] for each in databases})
    stored = sum(counts.values())
    glog.say("convert_imageset.cpp:153", f"Processed {stored} files.")
    if validation:
        glog.note(", and ".join(f"{each} has {count} images" for each, count in counts.items()))
    report_missing(databases, stored, len(entries), skip_unreadable)


def store(
    converter: "Converter", entries: list["Listed"], put: Callable[..., None], origin: str
) -> int:
    stored = 0
    for record in _counted(converter.records(entries), len(entries), origin, 1000):
        put(*record)
        stored += 1
    require(stored, f"none of the {len(entries)} images can be read")
    return stored


def report_missing(databases: list[str], stored: int, total: int, is_accepted: bool) -> None:
    if stored < total:
        subject = " and ".join(databases) + (" lack" if len(databases) > 1 else " lacks")
        loss = f"{subject} {total - stored} of the {total} images, named above"
        require(is_accepted, f"{loss}; --skip-unreadable accepts that")
        glog.warn(loss)


@click.command("compute-image-mean")
@click.argument("database")
@click.argument("output", required=False)
@click.option("--backend", type=_BACKEND, help="By default, whichever the database is.")
@click.option("--pca", metavar="FILE", help="Also write the statistics for train --pca-noise.")
@tool_options
def compute_image_mean(
    database: str,
    output: str | None,
    backend: str | None,
    pca: str | None,
    paths: Paths,
    logs: LogFiles,
) -> None:
    """Log the channel means of a database, and write its mean image to OUTPUT."""
    from caffelike.data.database import open_database
    from caffelike.data.groups import decoded_groups, mean_image
    from caffelike.formats.schema import BlobProto
    from caffelike.randomness.colour import ColourStatistics

    logs.open()
    opened = open_database(paths.find(database), backend)
    count = len(opened)
    glog.say("compute_image_mean.cpp:70", "Starting iteration")
    images = (group.images for group in decoded_groups(opened))
    groups = _counted(images, count, "compute_image_mean.cpp:95", 10000, len)
    colours = ColourStatistics()
    mean = mean_image(groups, colours if pca else None)
    if pca:
        write_whole({paths.mapped(pca): [colours.as_json().encode()]})
    glog.say("compute_image_mean.cpp:101", f"Processed {count} files.")
    channels, height, width = mean.shape
    if output:
        glog.say("compute_image_mean.cpp:108", f"Write to {output}")
        blob = BlobProto(num=1, channels=channels, height=height, width=width)
        blob.data.extend(mean.flatten().tolist())
        write_whole({paths.mapped(output): [blob.SerializeToString()]})
    glog.say("compute_image_mean.cpp:114", f"Number of channels: {channels}")
    for channel, plane in enumerate(mean):
        value = plane.cumsum()[-1] / plane.size  # Added in order, as Caffe adds.
        glog.say("compute_image_mean.cpp:119", f"mean_value channel [{channel}]: {value:g}")
