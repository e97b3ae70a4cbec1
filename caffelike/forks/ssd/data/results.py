"""save_output_param: detections in the files that VOC's, COCO's and ILSVRC's tools score."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from caffelike import glog, strings
from caffelike.errors import InputError, MissingInputError, error_context, require, require_choice
from caffelike.files import expand_home, write_whole
from caffelike.forks.ssd.data import boxes, label_maps
from caffelike.formats.blobs import Array
from caffelike.paths import Paths
from caffelike.strings import json_text

_NEEDED = ("output_directory", "output_format", "label_map_file", "name_size_file")


def writer_for(param: Any, labels: list[int], paths: Paths, layer: str) -> "ResultWriter | None":
    """Published deploy nets name their authors' files, so a missing one stops nothing."""
    reason = next((f"it has no {name}" for name in _NEEDED if not getattr(param, name)), None)
    if reason is None:
        try:
            with error_context("save_output_param"):
                return ResultWriter(param, labels, paths)
        except MissingInputError as error:
            reason = f"{error.path!r} is not found"
    glog.warn(f"{layer}: save_output_param writes nothing, since {reason}")
    return None


class ResultWriter:
    """Takes the images to be those of name_size_file, in order, and writes when all have come."""

    def __init__(self, param: Any, labels: list[int], paths: Paths) -> None:
        self._param, self._map = param, paths.find(param.label_map_file)
        images = label_maps.read_sizes(listing := paths.find(param.name_size_file))
        require_choice("output_format", param.output_format, ("VOC", "COCO", "ILSVRC"))
        count = param.num_test_image if param.HasField("num_test_image") else len(images)
        require(
            0 < count <= len(images),
            f"num_test_image is {count}, but {listing} has {len(images)} images",
        )
        self.images, self._labels = images[:count], labels
        self._names = label_maps.names_by_label(self._map)
        if unnamed := [label for label in labels if label not in self._names]:
            glog.warn(f"{self._map} lacks label {unnamed[0]}, so its detections cannot be saved")
        self._folder = expand_home(paths.output(param.output_directory))
        for name in self._names.values() if param.output_format == "VOC" else ():
            require(not {"/", "\\", "\0"} & set(name), f"{self._map}: {name!r} cannot name a file")
        # For each image so far, rows of class, score and box.
        self.waiting: list[Array] = []

    def add(self, rows: Array) -> None:
        """The next image's detections."""
        if unnamed := set(map(int, rows[:, 0].tolist())) - self._names.keys():
            image = self.images[len(self.waiting)].name
            raise InputError(f"{self._map} lacks label {min(unnamed)}, found in image {image!r}")
        self.waiting.append(rows)
        if len(self.waiting) == len(self.images):
            self._write()
            self.waiting = []

    def _detections(self) -> Iterator[tuple[str, int, float, list[float]]]:
        """Here a box is its corner, its width and its height, in pixels, to two decimals."""
        for (name, size), rows in zip(self.images, self.waiting, strict=True):
            found = boxes.in_pixels(rows[:, 2:], size, self._param.resize_param)
            found[:, 2:] -= found[:, :2]
            rounded = np.floor((found * 100).astype(float) + 0.5) / 100
            for (label, score), box in zip(rows[:, :2].tolist(), rounded.tolist(), strict=True):
                yield name, int(label), score, box

    def _contents(self) -> dict[str, list[str]]:
        """Each file's lines, by the end of its name."""
        names, kind = self._names, self._param.output_format
        if kind == "COCO":
            entries = [
                {
                    "image_id": _id(name),
                    "category_id": _id(names[label]),
                    "bbox": box,
                    "score": score,
                }
                for name, label, score, box in self._detections()
            ]
            return {".json": ["[\n", ",\n".join(map(json_text, entries)), "\n]\n"]}
        stems = (
            [names[label] for label in self._labels if label in names] if kind == "VOC" else [""]
        )
        files: dict[str, list[str]] = {f"{stem}.txt": [] for stem in stems}
        for name, label, score, box in self._detections():
            left, top, width, height = map(int, box)
            stem, head = (names[label], name) if kind == "VOC" else ("", f"{name} {label}")
            line = f"{head} {score:g} {left} {top} {left + width} {top + height}\n"
            files[f"{stem}.txt"].append(line)
        return files

    def _write(self) -> None:
        start = os.path.join(self._folder, strings.native(self._param.output_name_prefix))
        files = {
            start + strings.native(end): [strings.to_bytes("".join(lines))]
            for end, lines in self._contents().items()
        }
        with error_context(self._folder):
            os.makedirs(self._folder, exist_ok=True)
        write_whole(files)


def _id(word: str) -> int | str:
    return int(word) if word.isascii() and word.isdigit() and len(word) < 20 else word
