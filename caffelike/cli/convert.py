"""Commands that make databases."""

from collections.abc import Iterator

import click

from caffelike import __version__, glog
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import path_map_option
from caffelike.cli.progress import progress_bar
from caffelike.errors import require
from caffelike.paths import Paths


@click.command("convert-mnist")
@click.argument("images")
@click.argument("labels")
@click.argument("database")
@click.option(
    "--backend", type=click.Choice(["lmdb"]), default="lmdb", help="The kind of database."
)
@path_map_option
@log_options
def convert_mnist(
    images: str, labels: str, database: str, backend: str, paths: Paths, logs: LogFiles
) -> None:
    """Turn MNIST-style idx files, plain or .gz, into a database."""
    from caffelike.data import datum, lmdb
    from caffelike.formats import idx

    logs.open(f"caffelike {__version__}")
    pixels, classes = idx.read(paths.mapped(images), 3), idx.read(paths.mapped(labels), 1)
    count, rows, columns = pixels.shape
    require(count == len(classes), f"{images} has {count} items, but {labels} has {len(classes)}")
    glog.say("convert_mnist_data.cpp:88", f"A total of {count} items.")
    glog.say("convert_mnist_data.cpp:89", f"Rows: {rows} Cols: {columns}")
    with progress_bar("Converting", count) as show:

        def records() -> Iterator[tuple[bytes, bytes]]:
            for index, label in enumerate(classes.tolist()):
                show(index)
                yield b"%08d" % index, datum.encode(pixels[index, None], label)

        lmdb.write_database(paths.mapped(database), records())
    glog.say("convert_mnist_data.cpp:108", f"Processed {count} files.")
