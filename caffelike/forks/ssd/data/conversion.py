"""AnnotatedDatum records, from a list of images and their annotation files or labels."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from caffelike import glog
from caffelike.data import Image, datum, images
from caffelike.data.conversion import Converted, Converter, Listed, locator
from caffelike.data.lists import numbered_lines
from caffelike.errors import InputError, error_context, require
from caffelike.forks.ssd.data import annotation_files
from caffelike.forks.ssd.data.records import is_sideways
from caffelike.formats.blobs import describe
from caffelike.formats.schema import AnnotatedDatum, Datum
from caffelike.paths import Paths


def read_pairs(path: str, root: str, paths: Paths) -> list[Listed]:
    pairs = []
    for place, line in numbered_lines(path):
        words = line.split("\t") if "\t" in line and len(line.split()) > 2 else line.split()
        require(
            len(words) == 2,
            f"{place}: {line!r} is not an image and its annotation file; "
            "if names have spaces, put a tab between the two",
        )
        pairs.append([word.strip() for word in words])
    locate = locator(root, pairs[0][0], paths)
    return [Listed(image, locate(image), locate(annotation)) for image, annotation in pairs]


@dataclass(frozen=True)
class AnnotatedConverter(Converter):
    min_dim: int
    max_dim: int
    label_type: str
    labels: Mapping[str, int]

    def _log_unreadable(self, error: InputError) -> None:
        glog.warn(f"Failed to read {error}")

    def _convert(self, key: bytes, entry: Listed) -> Converted | InputError:
        try:
            original = images.read(entry.path, self.colour)
        except InputError as error:
            return error
        record, warnings = AnnotatedDatum(), list[str]()
        with error_context(place := f"record {key.decode(errors='backslashreplace')!r}"):
            if isinstance(entry.label, str):
                record.type = record.BBOX
                original, warnings = self._annotate(record, entry.path, entry.label, original)
            image = self._resized(original)
            record.datum.MergeFromString(self._datum(entry, image))
        warnings = [f"{place}: {warning}" for warning in warnings]
        return Converted(image.shape, record.SerializeToString(), warnings)

    def _annotate(
        self, record: AnnotatedDatum, path: str, file: str, image: Image
    ) -> tuple[Image, list[str]]:
        """Return the image on which the file's boxes lie, and any warnings."""
        if not os.path.exists(file):
            return image, [f"{file} is not there, so the image has no objects"]
        with error_context(file):
            stated, objects = annotation_files.READERS[self.label_type](Path(file).read_bytes())
            if is_sideways(stated, image):
                image = images.decode(Path(path).read_bytes(), self.colour, path, upright=False)
            size = image.shape[1], image.shape[2]
            warnings = annotation_files.annotate(record, stated, objects, size, self.labels)
        return image, [f"{file}: {warning}" for warning in warnings]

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
        suffix, kind = entry.name.rpartition(".")[2].lower(), (self.encode_type or "").lower()
        is_changed = not self.colour or any(self.size) or self.min_dim or self.max_dim
        # The fork keeps the file only if encode_type names its kind.
        if not is_changed and kind in (suffix, suffix.replace("jpeg", "jpg")):
            content = Path(entry.path).read_bytes()
        else:
            content = images.encode(image, kind or (suffix if images.can_encode(suffix) else "png"))
        shape = dict(zip(("channels", "height", "width"), image.shape, strict=True))
        return bytes(Datum(**shape, data=content, label=label, encoded=True).SerializeToString())
