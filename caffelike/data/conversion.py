"""Records for new databases, from images, MNIST and CIFAR, and their validation split."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffelike import glog
from caffelike.data import Image, Record, datum, images, lists
from caffelike.data.batches import in_parallel
from caffelike.errors import InputError, error_context, require
from caffelike.formats import idx
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import Datum
from caffelike.paths import Paths

_IMAGES_AT_ONCE = 64
_CIFAR_SHAPE = (3, 32, 32)
_MOST_NAMED = 10


class Listed(NamedTuple):
    name: str
    path: str
    # A class, or the file that annotates the image.
    label: int | str


def locator(root: str, first: str, paths: Paths) -> Callable[[str], str]:
    """Caffe joins the root and a name with nothing between, so a root may be a prefix."""
    if not os.path.exists(paths.mapped(root + first)) and os.path.isdir(paths.mapped(root)):
        root = os.path.join(root, "")

    def locate(name: str) -> str:
        file = paths.mapped(root + name)
        return file if os.path.exists(file) else file.replace("\\", "/")

    return locate


def read_list(path: str, root: str, paths: Paths) -> list[Listed]:
    names, labels = lists.read_image_list(path)
    locate = locator(root, names[0], paths)
    return [Listed(name, locate(name), label) for name, label in zip(names, labels, strict=True)]


class Converted(NamedTuple):
    shape: Shape
    content: bytes
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Converter:
    colour: bool
    size: tuple[int, int]
    encoded: bool
    encode_type: str | None
    check_size: bool
    # That of the first image, which holds for every database that this converter makes.
    _shapes: list[Shape] = field(default_factory=list, init=False)

    def records(self, entries: Sequence[Listed]) -> Iterator[Record]:
        """An image that cannot be read is logged, and left out."""
        shapes = self._shapes
        for start in range(0, len(entries), _IMAGES_AT_ONCE):
            group = {
                b"%08d_" % index + os.fsencode(entry.name): entry
                for index, entry in enumerate(entries[start : start + _IMAGES_AT_ONCE], start)
            }
            results = in_parallel(lambda item: self._convert(*item), list(group.items()))
            for (key, entry), result in zip(group.items(), results, strict=True):
                if isinstance(result, InputError):
                    self._log_unreadable(result)
                    continue
                shape, content, warnings = result
                for warning in warnings:
                    glog.warn(warning)
                shapes[:] = shapes or [shape]
                require(
                    not self.check_size or shape == shapes[0],
                    f"{entry.path} is {describe(shape)}, but the first is {describe(shapes[0])}",
                )
                yield key, content

    def _log_unreadable(self, error: InputError) -> None:
        glog.say("io.cpp:80", f"Could not open or find file {error}", level=logging.ERROR)

    def _convert(self, key: bytes, entry: Listed) -> Converted | InputError:
        try:
            image = images.read(entry.path, self.colour, self.size)
        except InputError as error:
            return error
        if not (self.encoded or self.encode_type):
            return Converted(image.shape, datum.encode(image, int(entry.label), encoded=False))
        suffix = entry.name.rpartition(".")[2].lower()
        suffix = suffix if images.can_encode(suffix) else ""
        kind = (self.encode_type or suffix).lower()
        # Caffe keeps the file even under --gray, and so stores colour.
        keeps = (
            self.colour and not any(self.size) and kind in (suffix, suffix.replace("jpeg", "jpg"))
        )
        content = Path(entry.path).read_bytes() if keeps else b""
        # Under --encode_type, Caffe 1.0 stores a photo upright. Data does not turn a kept file.
        if not keeps or (self.encode_type and images.is_turned(content)):
            content = images.encode(image, kind or "png")  # A name such as 1.jfif tells no kind.
        record = Datum(data=content, label=entry.label, encoded=True)
        return Converted(image.shape, record.SerializeToString())


def read_mnist(pixels_file: str, labels_file: str) -> tuple[Image, list[int]]:
    pixels, labels = idx.read(pixels_file, 3), idx.read(labels_file, 1)
    require(
        len(pixels) == len(labels),
        f"{pixels_file} has {len(pixels)} items, but {labels_file} has {len(labels)}",
    )
    return pixels, labels.tolist()


def cifar_records(paths: Sequence[str]) -> list[Record]:
    """From the binary version of CIFAR-10: a byte of label, then an image's three planes."""
    width, records = 1 + int(np.prod(_CIFAR_SHAPE)), list[Record]()
    for path in paths:
        with error_context(path):
            content = np.fromfile(path, np.uint8)
            require(
                content.size and content.size % width == 0, "this is not a whole CIFAR-10 batch"
            )
        for row in content.reshape(-1, width):
            record = datum.encode(row[1:].reshape(_CIFAR_SHAPE), int(row[0]))
            records.append((b"%05d" % len(records), record))
    return records


def held_out(entries: Sequence[Listed], share: float, seed: int) -> set[Listed]:
    """A share of each class, for validation.

    The files' contents and the seed decide, so copies of a file stay on one side.
    Names and order do not matter, and new images move only a few of the old ones.
    """
    classes: dict[int | str, dict[bytes, list[Listed]]] = defaultdict(lambda: defaultdict(list))
    digests = in_parallel(lambda entry: _digest(entry, seed), entries)
    for entry, digest in zip(entries, digests, strict=True):
        classes[entry.label][digest].append(entry)
    is_held: dict[bytes, bool] = {}
    chosen, lacking, seen = set[Listed](), [], 0
    for _, copies in sorted(classes.items()):
        # Rounding is carried from class to class, so that the whole has the share too.
        before, seen = seen, seen + sum(map(len, copies.values()))
        wanted = max(1, round(share * seen) - round(share * before))
        own = [entry for digest in copies if is_held.get(digest) for entry in copies[digest]]
        for digest in sorted(copies.keys() - is_held.keys()):
            # The last image of a class is always left to train on.
            is_held[digest] = len(own) < wanted and digest != max(copies)
            own += copies[digest] if is_held[digest] else []
        chosen.update(own)
        lacking += [] if own else [next(iter(copies.values()))[0].name]
    require(chosen, "no class has two different images, so none can be held out for validation")
    if lacking:
        glog.warn(
            f"{len(lacking)} classes have too few images to hold one out, such as those of "
            + ", ".join(lacking[:_MOST_NAMED])
        )
    if repeats := len(entries) - len(is_held):
        glog.warn(f"{repeats} files are copies of others; each stays in the set of its original")
    return chosen


def _digest(entry: Listed, seed: int) -> bytes:
    content = entry.name.encode(errors="replace")
    with suppress(OSError):  # The conversion reports it.
        content = Path(entry.path).read_bytes()
    return hashlib.sha256(b"%d " % seed + content).digest()
