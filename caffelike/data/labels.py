"""Label maps: the names of a database's classes, a line each, in a file beside it."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import combinations

from caffelike import glog
from caffelike.data import lists
from caffelike.errors import InputError, require
from caffelike.formats.schema import LayerParameter
from caffelike.paths import Paths


def map_path(database: str) -> str:
    return f"{os.path.normpath(database)}.labels.txt"


def class_name(text: str) -> str:
    """One spelling for a folder's name and its line in a map. macOS stores accents apart."""
    return glog.one_line(unicodedata.normalize("NFC", text).strip())


def read_map(path: str) -> list[str]:
    names = list(map(class_name, lists.read_text(path).strip().split("\n")))
    require(all(names), f"{path}: a blank line between two classes leaves their labels unclear")
    return names


def require_agreement(databases: Iterable[tuple[str, str]]) -> None:
    """Takes each database with the name of the blob that gets its labels.

    Other classes in another blob belong to another task, and are not compared.
    """
    maps = [
        (blob, file, read_map(file))
        for database, blob in dict.fromkeys(databases)
        if (file := find_map(database))
    ]
    for (blob, file, names), (other_blob, other_file, others) in combinations(maps, 2):
        fewer, more = sorted((set(names), set(others)), key=len)
        if blob != other_blob and not fewer <= more:
            continue
        # Either map may end early, which moves no label.
        for label, (name, other) in enumerate(zip(names, others, strict=False)):
            require(
                name == other,
                f"the label maps disagree: {label} is {name!r} in {file}, but {other!r} in "
                f"{other_file}; make the second database again, with convert-imageset --labels "
                f"{file}, or remove a map that does not apply",
            )


def find_map(database: str) -> str | None:
    places = (database, os.path.realpath(database))
    return next(filter(os.path.isfile, map(map_path, places)), None)


def renumbered(trained: Sequence[str], names: Sequence[str]) -> dict[int, int]:
    """For each label of `names` whose class a model knows by another number, that number."""
    numbers = {name: label for label, name in enumerate(trained)}
    return {
        label: numbers[name]
        for label, name in enumerate(names)
        if name in numbers and name not in trained[label : label + 1]
    }


def sources_of(layers: Iterable[LayerParameter], paths: Paths) -> list[tuple[str, str]]:
    """The databases and lists that are at hand, each with the blob that gets its labels."""
    found = []
    for layer in layers:
        for block in (layer.data_param, layer.image_data_param, layer.hdf5_data_param):
            if block.source and len(layer.top) > 1:
                with suppress(InputError), glog.collected_warnings():
                    found.append((paths.find(block.source), layer.top[1]))
    return found


def names_beside(sources: Iterable[str]) -> list[str]:
    """From the longest of their maps, since a map may end early."""
    return max(map(read_map, filter(None, map(find_map, sources))), key=len, default=[])


def read_names(path: str, classes: int) -> list[str]:
    """A file that the user gives must name every class."""
    names = [name.strip() for name in lists.read_text(path).strip().split("\n")]
    require(
        len(names) == classes, f"{path} has {len(names)} lines, but the net has {classes} classes"
    )
    return names
