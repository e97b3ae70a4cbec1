"""The text files that go with detections: label maps, and lists of images' names and sizes."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from caffelike import glog
from caffelike.data.labels import read_map
from caffelike.data.lists import numbered_lines, read_text
from caffelike.errors import InputError, require
from caffelike.forks.ssd.data.boxes import Size
from caffelike.formats import prototxt
from caffelike.formats.schema import LabelMap, LayerParameter
from caffelike.paths import Paths
from caffelike.strings import is_utf8


class NamedSize(NamedTuple):
    name: str
    size: Size


def whole_number(word: str, place: str) -> int:
    digits = word.removeprefix("-")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 11 and int(digits) < 2**31):
        raise InputError(f"{place}: {word!r} is not a whole number of 32 bits")
    return int(word)


def read_sizes(path: str) -> list[NamedSize]:
    found = []
    for place, line in numbered_lines(path):
        name, *sides = line.rsplit(maxsplit=2)
        require(len(sides) == 2, f"{place}: {line!r} is not a name, a height and a width")
        height, width = (whole_number(side, place) for side in sides)
        require(min(height, width) > 0, f"{place}: the height and width must be positive")
        found.append(NamedSize(name, (height, width)))
    return found


def _items(path: str) -> LabelMap:
    items = prototxt.read(path, LabelMap).item
    require(items, f"{path}: the label map has no items")
    for item in items:
        require(item.HasField("label"), f"{path}: the item {item.name!r} has no label")
    return items


def labels_by_name(path: str, *, unique: bool) -> dict[str, int]:
    """Of two items with one name, the later counts, unless names must be `unique`."""
    labels: dict[str, int] = {}
    for item in _items(path):
        require(not (unique and item.name in labels), f"{path}: two items are named {item.name!r}")
        labels[item.name] = item.label
    return labels


def names_by_label(path: str) -> dict[int, str]:
    names: dict[int, str] = {}
    for item in _items(path):
        if item.label in names:
            both = f"{names[item.label]!r} and {item.name!r}"
            raise InputError(f"{path}: {both} both have label {item.label}")
        names[item.label] = item.name
    return names


def display_names(path: str) -> dict[int, str]:
    return {item.label: item.display_name or item.name for item in _items(path)}


def names_in_net(layers: Iterable[LayerParameter], paths: Paths) -> dict[int, str]:
    """From the first label map that a layer names, and that is at hand."""
    for layer in layers:
        for block in (layer.annotated_data_param, layer.detection_output_param.save_output_param):
            if block.label_map_file:
                with suppress(InputError), glog.collected_warnings():
                    return display_names(paths.find(block.label_map_file))
    return {}


def read_names(path: str, labels: Sequence[int]) -> dict[int, str]:
    """A label map, or a name on each line. `labels` are those that the net detects, if known."""
    text = read_text(path)
    if re.search(r"\bitem\s*:?\s*\{", text):
        return display_names(path)
    names = read_map(path)
    if len(names) == len(labels):
        return dict(zip(labels, names, strict=True))
    # Lists come with and without the background, and a wrong guess would shift every name.
    if labels:
        require(
            len(names) == len(labels) + 1,
            f"{path} has {len(names)} lines, but the net detects {len(labels)} classes",
        )
    else:
        require(
            re.search(r"background|none_of_the_above|^bg$", names[0], re.IGNORECASE),
            f"{path}: it is not clear whether {names[0]!r} is class 0 or 1; "
            "begin with a line 'background', or give a label map",
        )
    return dict(enumerate(names))


def from_list(path: str, delimiters: str, with_background: bool) -> LabelMap:
    """Each line is a name, or a name and a label, or those and a name for display."""
    label_map, width = LabelMap(), 0
    if with_background:
        label_map.item.add(name="none_of_the_above", label=0, display_name="background")
    for place, line in numbered_lines(path):
        fields = line.translate(dict.fromkeys(map(ord, delimiters), "\n")).split("\n")
        width = width or len(fields)
        require(len(fields) <= 3, f"{place}: it has {len(fields)} fields, and at most 3 are read")
        require(
            len(fields) == width, f"{place}: it has {len(fields)} fields, but line 1 has {width}"
        )
        require(is_utf8(line), f"{place}: it is not UTF-8")
        label = whole_number(fields[1].strip(), place) if width > 1 else len(label_map.item)
        label_map.item.add(name=fields[0], label=label, display_name=fields[2 if width > 2 else 0])
    return label_map
