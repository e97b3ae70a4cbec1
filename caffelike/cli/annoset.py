"""SSD's tools: databases of images with boxes, label maps, and lists of sizes."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from caffelike import glog
from caffelike.cli.convert import image_options, report_missing, shuffled, store, tool_options
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles
from caffelike.errors import require
from caffelike.files import write_whole
from caffelike.paths import Paths

_limit_option = partial(click.option, default=0, type=click.IntRange(0, clamp=True), metavar="N")


@click.command("convert-annoset")
@click.argument("root")
@click.argument("listing", metavar="LIST")
@click.argument("database")
@click.option(
    "--anno_type",
    type=click.Choice(["classification", "detection"]),
    default="classification",
    help="What the list gives for each image: a label, or a file of boxes.",
)
@click.option(
    "--label_type",
    type=click.Choice(["xml", "json", "txt"]),
    default="xml",
    help="The annotation files' format.",
)
@click.option("--label_map_file", metavar="FILE", help="Gives each name its label.")
@click.option("--check_label", cls=Switch, help="Stop if the label map has a name twice.")
@click.option("--shuffle", cls=Switch, help="Store the images in a random order.")
@_limit_option("--min_dim", help="Enlarge until the shorter side is N.")
@_limit_option("--max_dim", help="Shrink until the longer side is N.")
@image_options
def convert_annoset(
    root: str,
    listing: str,
    database: str,
    anno_type: str,
    label_type: str,
    label_map_file: str | None,
    check_label: bool,
    shuffle: bool,
    skip_unreadable: bool,
    backend: str,
    seed: int | None,
    paths: Paths,
    logs: LogFiles,
    **settings: Any,
) -> None:
    """Turn images and their annotation files into a database for SSD's AnnotatedData.

    Each line of LIST names an image and its annotation file, both under ROOT.
    """
    if anno_type == "detection" and label_type != "txt" and not label_map_file:
        raise click.UsageError(f"the names in {label_type} files need a --label_map_file")

    from caffelike.data.conversion import read_list
    from caffelike.data.database import new_database, require_absent
    from caffelike.forks.ssd.data import conversion, label_maps

    logs.open()
    listing, database, labels = paths.mapped(listing), paths.mapped(database), {}
    require_absent(database)
    if anno_type == "detection":
        entries = conversion.read_pairs(listing, root, paths)
        if label_map_file:
            labels = label_maps.labels_by_name(paths.mapped(label_map_file), unique=check_label)
    else:
        entries = read_list(listing, root, paths)
    if shuffle:
        glog.say("convert_annoset.cpp:119", "Shuffling data")
        entries = shuffled(entries, seed)
    glog.say("convert_annoset.cpp:122", f"A total of {len(entries)} images.")
    converter = conversion.AnnotatedConverter(label_type=label_type, labels=labels, **settings)
    with new_database(database, backend) as put:
        stored = store(converter, entries, put, "convert_annoset.cpp:195")
    glog.say("convert_annoset.cpp:201", f"Processed {stored} files.")
    report_missing([database], stored, len(entries), skip_unreadable)


@click.command("create-label-map")
@click.argument("names")
@click.argument("output")
@click.option("--include_background", cls=Switch, help="Begin with a background, of label 0.")
@click.option("--delimiter", default=" ", show_default=False, help="What parts a line's fields.")
@tool_options
def create_label_map(
    names: str, output: str, include_background: bool, delimiter: str, paths: Paths, logs: LogFiles
) -> None:
    """Write SSD's label map for a list of class names.

    Each line of NAMES has a name, and perhaps its label, and then perhaps a name for display.
    """
    from caffelike.forks.ssd.data import label_maps
    from caffelike.formats import prototxt

    logs.open()
    label_map = label_maps.from_list(paths.mapped(names), delimiter, include_background)
    write_whole({paths.mapped(output): [prototxt.render(label_map).encode()]})


@click.command("get-image-size")
@click.argument("root")
@click.argument("listing", metavar="LIST")
@click.argument("output")
@click.option("--name_id_file", metavar="FILE", help="Write the ids in this file, not the names.")
@tool_options
def get_image_size(
    root: str, listing: str, output: str, name_id_file: str | None, paths: Paths, logs: LogFiles
) -> None:
    """Write SSD's name_size_file: each listed image's name, height and width."""
    from caffelike.data import images, lists
    from caffelike.data.batches import in_parallel
    from caffelike.forks.ssd.data import conversion

    logs.open()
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
