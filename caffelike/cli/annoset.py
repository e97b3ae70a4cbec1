"""SSD's tools: databases of images with boxes, label maps, and lists of sizes."""

import os
from pathlib import Path

import click

from caffelike import __version__, glog
from caffelike.cli.convert import new_size, shuffled
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import path_map_option, seed_option
from caffelike.cli.progress import progress_bar
from caffelike.data.database import BACKENDS, new_database, require_absent
from caffelike.errors import require
from caffelike.files import write_whole
from caffelike.paths import Paths


@click.command("convert-annoset")
@click.argument("root")
@click.argument("listing", metavar="LIST")
@click.argument("database")
@click.option(
    "--anno_type",
    type=click.Choice(["classification", "detection"]),
    default="classification",
    show_default=True,
    help="What the list gives for each image: a label, or a file of boxes.",
)
@click.option(
    "--label_type",
    type=click.Choice(["xml", "json", "txt"]),
    default="xml",
    show_default=True,
    help="The annotation files' format.",
)
@click.option("--label_map_file", default="", metavar="FILE", help="Gives each name its label.")
@click.option("--check_label", cls=Switch, help="Stop if the label map has a name twice.")
@click.option("--gray", cls=Switch, help="Store one channel.")
@click.option("--shuffle", cls=Switch, help="Store the images in a random order.")
@click.option("--min_dim", default=0, metavar="N", help="Enlarge until the shorter side is N.")
@click.option("--max_dim", default=0, metavar="N", help="Shrink until the longer side is N.")
@click.option("--resize_height", default=0, metavar="N", help="Resize the images to this height.")
@click.option("--resize_width", default=0, metavar="N", help="Resize the images to this width.")
@click.option("--check_size", cls=Switch, help="Stop if the images' sizes differ.")
@click.option("--encoded", cls=Switch, help="Store image files, not their pixels.")
@click.option(
    "--encode_type", default="", metavar="png|jpg", help="Encode the images in this format."
)
@click.option("--skip-unreadable", cls=Switch, help="Exit with 0 though images were left out.")
@click.option(
    "--backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    default="lmdb",
    show_default=True,
    help="The kind of database.",
)
@seed_option
@path_map_option
@log_options
def convert_annoset(
    root: str,
    listing: str,
    database: str,
    anno_type: str,
    label_type: str,
    label_map_file: str,
    check_label: bool,
    gray: bool,
    shuffle: bool,
    min_dim: int,
    max_dim: int,
    resize_height: int,
    resize_width: int,
    check_size: bool,
    encoded: bool,
    encode_type: str,
    skip_unreadable: bool,
    backend: str,
    seed: int | None,
    paths: Paths,
    logs: LogFiles,
) -> None:
    """Turn images and their annotation files into a database for SSD's AnnotatedData.

    Each line of LIST names an image and its annotation file, both under ROOT.
    """
    size = new_size(resize_height, resize_width)
    if anno_type == "detection" and label_type != "txt" and not label_map_file:
        raise click.UsageError(f"the names in {label_type} files need a --label_map_file")

    from caffelike.data.conversion import read_list
    from caffelike.forks.ssd.data import conversion, label_maps

    logs.open(f"caffelike {__version__}")
    listing, database, labels = paths.mapped(listing), paths.mapped(database), {}
    require_absent(database)
    if anno_type == "detection":
        entries = conversion.read_pairs(listing, root, paths)
        if label_map_file:
            labels = label_maps.labels_by_name(paths.mapped(label_map_file), unique=check_label)
    else:
        entries = [
            conversion.Listed(e.name, e.path, e.label) for e in read_list(listing, root, paths)
        ]
    if shuffle:
        glog.say("convert_annoset.cpp:119", "Shuffling data")
        entries = shuffled(entries, seed)
    glog.say("convert_annoset.cpp:122", f"A total of {len(entries)} images.")
    limits = max(0, min_dim), max(0, max_dim)
    converter = conversion.Converter(
        not gray, size, *limits, encoded, encode_type, check_size, label_type, labels
    )
    stored = 0
    with new_database(database, backend) as put, progress_bar("Processing", len(entries)) as show:
        for record in filter(None, converter.records(entries)):
            put(*record)
            show(stored := stored + 1)
            if stored % 1000 == 0 and stored < len(entries):
                glog.say("convert_annoset.cpp:195", f"Processed {stored} files.")
        require(stored, f"none of the {len(entries)} images can be read")
    glog.say("convert_annoset.cpp:201", f"Processed {stored} files.")
    if stored < len(entries):
        loss = f"{database} lacks {len(entries) - stored} of the {len(entries)} images, named above"
        require(skip_unreadable, f"{loss}; --skip-unreadable accepts that")
        glog.warn(loss)


@click.command("create-label-map")
@click.argument("names")
@click.argument("output")
@click.option("--include_background", cls=Switch, help="Begin with a background, of label 0.")
@click.option("--delimiter", default=" ", help="The characters that part a line's fields.")
@path_map_option
@log_options
def create_label_map(
    names: str, output: str, include_background: bool, delimiter: str, paths: Paths, logs: LogFiles
) -> None:
    """Write SSD's label map for a list of class names.

    Each line of NAMES has a name, and perhaps its label, and then perhaps a name for display.
    """
    from caffelike.forks.ssd.data import label_maps
    from caffelike.formats import prototxt

    logs.open(f"caffelike {__version__}")
    label_map = label_maps.from_list(paths.mapped(names), delimiter, include_background)
    write_whole({paths.mapped(output): [prototxt.render(label_map).encode()]})


@click.command("get-image-size")
@click.argument("root")
@click.argument("listing", metavar="LIST")
@click.argument("output")
@click.option(
    "--name_id_file",
    default="",
    metavar="FILE",
    help="Write the ids that this file gives, in place of the names.",
)
@path_map_option
@log_options
def get_image_size(
    root: str, listing: str, output: str, name_id_file: str, paths: Paths, logs: LogFiles
) -> None:
    """Write SSD's name_size_file: each listed image's name, height and width."""
    from caffelike.data import images, lists
    from caffelike.data.batches import in_parallel
    from caffelike.forks.ssd.data import conversion

    logs.open(f"caffelike {__version__}")
    entries = conversion.read_pairs(paths.mapped(listing), os.path.join(root, ""), paths)
    glog.say("get_image_size.cpp:61", f"A total of {len(entries)} images.")
    names = [Path(entry.path).stem for entry in entries]
    if name_id_file:
        ids = dict(zip(*lists.read_image_list(paths.mapped(name_id_file)), strict=True))
        for name in names:
            require(name in ids, f"{name_id_file} has no id for {name!r}")
        names = [str(ids[name]) for name in names]
    shapes = in_parallel(lambda entry: images.read(entry.path, colour=False).shape, entries)
    lines = (f"{name} {h} {w}\n" for name, (_, h, w) in zip(names, shapes, strict=True))
    write_whole({paths.mapped(output): map(os.fsencode, lines)})
    glog.say("get_image_size.cpp:105", f"Processed {len(entries)} files.")


COMMANDS = [convert_annoset, create_label_map, get_image_size]
