"""An image's annotation file: PASCAL VOC's XML, COCO's JSON for one image, or lines of numbers."""

import html
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unicodedata import normalize
from xml.etree import ElementTree

import numpy as np

from caffelike import strings
from caffelike.errors import InputError, did_you_mean, require
from caffelike.forks.ssd.data import boxes
from caffelike.forks.ssd.data.label_maps import whole_number
from caffelike.forks.ssd.data.records import lost_boxes
from caffelike.formats.blobs import describe
from caffelike.formats.schema import AnnotatedDatum

_XML_TOKEN = re.compile(
    r"""(?P<text>[^<]+)
    | (?P<closing></[^<>]*>)
    | <(?P<tag>[^\s/>?!]+) (\s*[^\s/<>=?!]+\s*=\s*("[^"]*"|'[^']*'))* \s*(?P<empty>/)?>
    | <!\[CDATA\[(?P<data>.*?)]]>
    | <!--.*?--> | <\?.*?\?> | <!DOCTYPE[^>[]*\[.*?]\s*> | <!(?!--)[^>]*>""",
    re.DOTALL | re.VERBOSE,
)
_ENTITY = re.compile(r"&(amp|apos|gt|lt|quot|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});")


class Object(NamedTuple):
    # A name in the label map, or the label itself.
    name: str | int
    pixels: list[float]
    is_difficult: bool = False


# The height and width that a file states, if it does, and its objects.
Content = tuple[list[float], list[Object]]


def _numbers(words: Any, what: str) -> list[float]:
    try:
        numbers = [float(word) for word in words]
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    require(
        all(abs(number) < 2**31 for number in numbers), f"{what} must be numbers, not {words!r}"
    )
    return numbers


def _parse_xml(text: str) -> ElementTree.Element:
    """Takes what the fork's parser, Boost's read_xml, takes, and gives the outermost element.

    A closing tag may have any name, and an `&` that begins no entity is text.
    """
    require("\0" not in text, "this is UTF-16 or a binary file; save it as UTF-8 text")
    opened, at = [document := ElementTree.Element("")], 0
    while token := _XML_TOKEN.match(text, at):
        if token["tag"]:
            element = ElementTree.SubElement(opened[-1], token["tag"])
            if not token["empty"]:
                opened.append(element)
        elif token["closing"]:
            if len(opened) == 1:
                break
            opened.pop()
        elif token["data"] or token["text"]:
            words = token["data"] or _ENTITY.sub(lambda e: html.unescape(e[0]), token["text"])
            opened[-1].text = (opened[-1].text or "") + words
        at = token.end()
    line = text.count("\n", 0, at) + 1
    require(at == len(text), f"it cannot be read as XML: line {line} has {text[at : at + 20]!r}")
    require(len(opened) == 1, f"it cannot be read as XML: <{opened[-1].tag}> is never closed")
    require(len(document), "it cannot be read as XML: it has no element")
    require(len(document.findall("annotation")) < 2, "it has more than one <annotation>")
    return next(document.iterfind("annotation"), document[0])


def _from_xml(content: bytes) -> Content:
    """As in the fork, names are compared as bytes, whatever encoding the file declares."""
    root = _parse_xml(strings.for_message(content.rstrip(b"\0")))
    require(root.tag == "annotation", f"its outermost element is <{root.tag}>, not <annotation>")
    objects = []
    for element in root.iterfind("object"):
        name = element.findtext("name", "").strip()
        corners = [element.findtext(f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        pixels = _numbers(corners, f"xmin, ymin, xmax and ymax in the bndbox of {name!r}")
        objects.append(Object(name, pixels, element.findtext("difficult", "").strip() == "1"))
    sides = [root.findtext(f"size/{tag}") for tag in ("height", "width")]
    return _numbers(sides, "the height and width") if all(sides) else [], objects


def _from_json(content: bytes) -> Content:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it cannot be read as JSON: {error}") from None
    objects = []
    try:
        for item in document["annotation"]:
            left, top, width, height = np.array(_numbers(item["bbox"], "a bbox"), np.float32)
            pixels = [left, top, left + width, top + height]
            [crowd] = _numbers([item.get("iscrowd") or 0], "iscrowd")
            objects.append(Object(str(item["category_id"]), pixels, bool(crowd)))
        sides = [document.get("image", {}).get(side) for side in ("height", "width")]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            'it needs a list "annotation" of one image\'s objects, each with a "category_id" '
            'and a "bbox" of four numbers'
        ) from None
    return _numbers(sides, "the height and width") if all(sides) else [], objects


def _from_text(content: bytes) -> Content:
    objects = []
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), start=1):
        if words := line.split():
            place = f"line {number}"
            require("\0" not in line, "this is UTF-16 or a binary file; save it as UTF-8 text")
            require(len(words) == 5, f"{place}: {line!r} is not a label, xmin, ymin, xmax and ymax")
            pixels = _numbers(words[1:], f"{place}: the corners")
            objects.append(Object(whole_number(words[0], place), pixels))
    return [], objects


READERS: dict[str, Callable[[bytes], Content]] = {
    "xml": _from_xml,
    "json": _from_json,
    "txt": _from_text,
}


def annotate(
    record: AnnotatedDatum,
    stated: list[float],
    objects: list[Object],
    size: boxes.Size,
    labels: Mapping[str, int],
) -> list[str]:
    """Add a file's objects to the record of an image of this `size`. Return what is doubtful."""
    height, width = stated if min(stated, default=0) > 0 else size
    pixels = np.array([item.pixels for item in objects], np.float32).reshape(-1, 4)
    shares, groups = pixels / boxes.extent(height, width), dict[int, Any]()
    for item, (xmin, ymin, xmax, ymax) in zip(objects, shares.tolist(), strict=True):
        label = item.name if isinstance(item.name, int) else _label(item.name, labels)
        if label not in groups:
            groups[label] = record.annotation_group.add(group_label=label).annotation
        box = {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax}
        groups[label].add(
            instance_id=len(groups[label]), bbox={**box, "difficult": item.is_difficult}
        )
    return list(_doubts(shares, (height, width), size))


def _label(name: str, labels: Mapping[str, int]) -> int:
    """macOS writes an accent as a character of its own."""
    for spelling in (name, normalize("NFC", name), normalize("NFD", name)):
        if spelling in labels:
            return labels[spelling]
    raise InputError(f"the label map has no item {name!r}{did_you_mean(name, labels)}")


def _doubts(shares: Any, stated: tuple[float, float], size: boxes.Size) -> Iterator[str]:
    if stated != size:
        yield f"it states {stated[0]:g} x {stated[1]:g} pixels, but the image is {describe(size)}"
    if lost := list(lost_boxes(shares)):
        yield from (f"{problem}, so training leaves it out" for problem in lost)
    elif ((shares < 0) | (shares > 1)).any():
        yield "a box reaches past the image, so training clips it"
    elif len(shares) and (shares * boxes.extent(*size) <= 1).all():
        yield "its boxes lie within one pixel; corners are given in pixels, not as shares"
