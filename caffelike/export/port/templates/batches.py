"""Caffe's data layers, as endless iterators."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from caffelike.export.port.templates.databases import parse_message
from caffelike.export.port.templates.settings import ROOT, Batches

# An image of (channels, height, width), in BGR order, and its label.
Example = tuple[NDArray[Any], int]


def unpack_datum(record: bytes) -> Example:
    fields = parse_message(record)
    shape = [sum(fields[number]) for number in (1, 2, 3)]
    pixels, floats = b"".join(fields[4]), b"".join(fields[6])
    image = np.frombuffer(pixels or floats, np.uint8 if pixels else np.float32)
    label = (sum(fields[5]) + 2**31) % 2**32 - 2**31  # It may be negative.
    return (image if any(fields[7]) else image.reshape(shape)), label


def decode_datums(records: Iterator[bytes], flags: int = cv2.IMREAD_UNCHANGED) -> Iterator[Example]:
    """For records that may hold image files."""
    for image, label in map(unpack_datum, records):
        yield (decode_image(image, flags) if image.ndim == 1 else image), label


def decode_image(
    content: NDArray[Any], flags: int, size: tuple[int, int] | None = None
) -> NDArray[Any]:
    image = cv2.imdecode(content, flags)
    if image is None:
        raise ValueError("an image cannot be decoded")
    resized = cv2.resize(image, size[::-1]) if size else image
    return np.atleast_3d(resized).transpose(2, 0, 1)


def listed_images(
    source: Path,
    prefix: str = "",
    written_prefix: str = "",
    flags: int = cv2.IMREAD_COLOR,
    size: tuple[int, int] | None = None,
    shuffle: bool = False,
    rand_skip: int = 0,
) -> Iterator[Example]:
    """From lines of a name and a label. `prefix` replaces a name's `written_prefix`."""
    text = source.read_text("utf-8-sig", "surrogateescape").replace("\\", "/")
    lines = [line.strip().rsplit(maxsplit=1) for line in text.split("\n")]
    lines = [line for line in lines if line]
    draws = random.Random(torch.initial_seed())
    start = draws.randrange(rand_skip or 1)
    while lines:
        if shuffle:
            draws.shuffle(lines)
        for name, *label in lines[start:]:
            path = ROOT / (prefix + name.removeprefix(written_prefix))
            image = decode_image(np.fromfile(path, np.uint8), flags, size)
            yield image, int(float(label[0])) if label else 0
        start = 0
    raise ValueError(f"{source} lists no images")


class Transform:
    """(image - mean) * scale, cropped and mirrored. Caffe mirrors in testing too."""

    def __init__(
        self,
        mean_values: Sequence[float] = (0,),
        mean_image: NDArray[np.float32] | None = None,
        scale: float = 1,
        crop: int = 0,
        random_crop: bool = False,
        mirror: bool = False,
    ):
        self.mean_values = np.array(mean_values, np.float32)[:, None, None]
        self.mean_image = mean_image
        self.scale, self.crop = np.float32(scale), crop
        self.random_crop, self.mirror = random_crop, mirror
        self.draws = random.Random(random.random())

    def __call__(self, image: NDArray[Any]) -> NDArray[Any]:
        if self.mean_image is None:
            image = image - self.mean_values
        else:
            image = image - self.mean_image.reshape(image.shape)
        if self.crop:
            top, left = (
                self.draws.randint(0, room) if self.random_crop else room // 2
                for room in (size - self.crop for size in image.shape[1:])
            )
            image = image[:, top : top + self.crop, left : left + self.crop]
        if self.mirror and self.draws.random() < 0.5:
            image = image[:, :, ::-1]
        return np.asarray(image * self.scale, np.float32)


def image_batches(
    examples: Iterator[Example], transform: Transform, size: int, labelled: bool = True
) -> Batches:
    """Each batch is read while the one before is in use."""

    def read() -> list[torch.Tensor]:
        images, labels = zip(*islice(examples, size), strict=True)
        pixels = torch.from_numpy(np.stack([transform(image) for image in images]))
        return [pixels, torch.tensor(labels).float()] if labelled else [pixels]

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read)
        while True:
            batch, coming = coming.result(), reader.submit(read)
            yield batch


def hdf5_batches(
    source: Path,
    datasets: Sequence[str],
    size: int,
    prefix: str = "",
    written_prefix: str = "",
    shuffle: bool = False,
) -> Batches:
    """From the files that `source` lists, one of which is in memory at a time."""
    names = source.read_text("utf-8-sig").replace("\\", "/").split()
    draws = np.random.default_rng(torch.initial_seed())

    def in_turn(count: int) -> Any:
        return draws.permutation(count) if shuffle else range(count)

    def rows() -> Iterator[list[NDArray[Any]]]:
        held = None
        while names:
            for name in (names[index] for index in in_turn(len(names))):
                if name != held:
                    held = name
                    path = ROOT / (prefix + name.removeprefix(written_prefix))
                    with h5py.File(path, locking=False) as file:
                        arrays = [np.asarray(file[key], np.float32) for key in datasets]
                for index in in_turn(len(arrays[0])):
                    yield [array[index] for array in arrays]
        raise ValueError(f"{source} lists no files")

    endless = rows()
    while True:
        columns = zip(*islice(endless, size), strict=True)
        yield [torch.from_numpy(np.stack(column)) for column in columns]


def filled_batches(*tops: tuple[Sequence[int], Any]) -> Batches:
    """Each top is a shape, and a function that fills a tensor."""
    while True:
        batch = [torch.empty(shape) for shape, _ in tops]
        for tensor, (_, fill) in zip(batch, tops, strict=True):
            fill(tensor)
        yield batch


def joined_batches(*sources: Batches) -> Batches:
    while True:
        yield [tensor for source in sources for tensor in next(source)]
