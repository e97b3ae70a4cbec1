"""AnnotatedDatum records, from a list of images and their annotation files or labels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from caffelike import glog
from caffelike.data import Image, Record, datum, images
from caffelike.data.batches import in_parallel
from caffelike.errors import InputError, error_context, require
from caffelike.forks.ssd.data import annotation_files
from caffelike.forks.ssd.data.label_maps import numbered_lines
from caffelike.forks.ssd.data.records import is_sideways
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import AnnotatedDatum, Datum
from caffelike.paths import Paths

_IMAGES_AT_ONCE = 64


class Listed(NamedTuple):
    name: str
    path: str
    # An annotation file, or for classification the label.
    label: str | int


def read_pairs(path: str, root: str, paths: Paths) -> list[Listed]:
    """The fork joins the root and a name with nothing between, so a root may be a prefix."""
    pairs = []
    for place, line in numbered_lines(path):
        words = line.split("\t") if "\t" in line and len(line.split()) > 2 else line.split()
        require(
            len(words) == 2,
            f"{place}: {line!r} is not an image and its annotation file; "
            "if names have spaces, put a tab between the two",
        )
        pairs.append([word.strip() for word in words])
    if not os.path.exists(paths.mapped(root + pairs[0][0])) and os.path.isdir(paths.mapped(root)):
        root = os.path.join(root, "")

    def locate(name: str) -> str:
        file = paths.mapped(root + name)
        return file if os.path.exists(file) else file.replace("\\", "/")

    return [Listed(image, locate(image), locate(annotation)) for image, annotation in pairs]


class _Converted(NamedTuple):
    shape: Shape
    content: bytes
    doubts: list[str]


@dataclass(frozen=True)
class Converter:
    colour: bool
    size: tuple[int, int]
    min_dim: int
    max_dim: int
    encoded: bool
    encode_type: str
    check_size: bool
    label_type: str
    labels: Mapping[str, int]

    def records(self, entries: Sequence[Listed]) -> Iterator[Record | None]:
        """None stands for an image that cannot be read, which is logged."""
        keyed = [
            (b"%08d_" % at + os.fsencode(entry.name), entry) for at, entry in enumerate(entries)
        ]
        shapes: list[Shape] = []
        for start in range(0, len(keyed), _IMAGES_AT_ONCE):
            group = keyed[start : start + _IMAGES_AT_ONCE]
            for (key, entry), result in zip(group, in_parallel(self._convert, group), strict=True):
                if isinstance(result, InputError):
                    glog.warn(f"Failed to read {result}")
                    yield None
                    continue
                for doubt in result.doubts:
                    glog.warn(f"{_place(key)}: {doubt}")
                shapes = shapes or [result.shape]
                require(
                    not self.check_size or result.shape == shapes[0],
                    f"{entry.path} is {describe(result.shape)}, "
                    f"but the first is {describe(shapes[0])}",
                )
                yield key, result.content

    def _convert(self, keyed: tuple[bytes, Listed]) -> _Converted | InputError:
        key, entry = keyed
        try:
            original = images.read(entry.path, self.colour)
        except InputError as error:
            return error
        record, doubts = AnnotatedDatum(), list[str]()
        with error_context(_place(key)):
            if isinstance(entry.label, str):
                record.type = record.BBOX
                original, doubts = self._annotate(record, entry.path, entry.label, original)
            image = self._resized(original)
            record.datum.MergeFromString(self._datum(entry, image))
        return _Converted(image.shape, record.SerializeToString(), doubts)

    def _annotate(
        self, record: AnnotatedDatum, path: str, file: str, image: Image
    ) -> tuple[Image, list[str]]:
        """Return the image on which the file's boxes lie, and what is doubtful."""
        if not os.path.exists(file):
            return image, [f"{file} is not there, so the image has no objects"]
        with error_context(file):
            stated, objects = annotation_files.READERS[self.label_type](Path(file).read_bytes())
            if is_sideways(stated, image):
                image = images.decode(Path(path).read_bytes(), self.colour, path, upright=False)
            size = image.shape[1], image.shape[2]
            doubts = annotation_files.annotate(record, stated, objects, size, self.labels)
        return image, [f"{file}: {doubt}" for doubt in doubts]

    def _resized(self, image: Image) -> Image:
        if not (self.min_dim or self.max_dim):
            return images.resize(image, *self.size) if all(self.size) else image
        shorter, longer = (np.float32(side) for side in sorted(image.shape[1:]))
        factor = max(np.float32(1), self.min_dim / shorter)
        if 0 < self.max_dim < int(factor * longer):
            factor = self.max_dim / longer
        require(
            shorter * factor > 0.5 and shorter * longer * factor**2 < 2**30,
            f"an image of {describe(image.shape)} cannot be scaled by {factor:g}",
        )
        scaled = cv2.resize(image.transpose(1, 2, 0), None, fx=float(factor), fy=float(factor))
        return np.atleast_3d(scaled).transpose(2, 0, 1)

    def _datum(self, entry: Listed, image: Image) -> bytes:
        label = entry.label if isinstance(entry.label, int) else -1
        if not (self.encoded or self.encode_type):
            return datum.encode(image, label, encoded=False)
        suffix, kind = entry.name.rpartition(".")[2].lower(), self.encode_type.lower()
        is_changed = not self.colour or any(self.size) or self.min_dim or self.max_dim
        # The fork keeps the file only if encode_type names its kind.
        if not is_changed and kind in (suffix, suffix.replace("jpeg", "jpg")):
            content = Path(entry.path).read_bytes()
        else:
            content = images.encode(image, kind or (suffix if images.can_encode(suffix) else "png"))
        shape = dict(zip(("channels", "height", "width"), image.shape, strict=True))
        return bytes(Datum(**shape, data=content, label=label, encoded=True).SerializeToString())


def _place(key: bytes) -> str:
    return f"record {key.decode(errors='backslashreplace')!r}"
