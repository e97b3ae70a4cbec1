"""Batches of windows cut out of images, as the WindowData layer makes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffelike.data import images, lists
from caffelike.data.batches import Allocator, Batch, Position, Share, in_parallel
from caffelike.data.transform import Transform
from caffelike.errors import InputError, error_context, require
from caffelike.formats.blobs import Array, describe
from caffelike.formats.schema import WindowDataParameter
from caffelike.randomness.stream import RandomStream

# A row of these is: image, label, left, top, right, bottom. The bounds are inclusive.
Windows = NDArray[np.int32]
_FIELDS_OF_A_WINDOW = 6


@dataclass(frozen=True)
class WindowFile:
    names: list[str]
    background: Windows
    foreground: Windows


def read_window_file(path: str, param: WindowDataParameter) -> WindowFile:
    words = iter(lists.read_text(path).split())
    names: list[str] = []
    backgrounds, foregrounds = [], []
    for mark in words:
        try:
            index, name, _channels, _height, _width, stated = islice(words, 6)
            count = int(stated)
            rows = np.array(list(islice(words, _FIELDS_OF_A_WINDOW * count)), np.float32)
            rows = rows.reshape(count, _FIELDS_OF_A_WINDOW)
            if mark != "#" or int(index) != len(names) or not (np.abs(rows) < 2**31).all():
                raise ValueError
        except (ValueError, OverflowError):
            raise InputError(
                f"{path}: the entry of image {len(names)} is not '# {len(names)}', a name, "
                "channels, height, width, a count, and six numbers for each window"
            ) from None
        overlaps = rows[:, 1]
        windows = np.c_[np.full(count, len(names)), rows[:, 0], rows[:, 2:]].astype(np.int32)
        is_object = overlaps >= param.fg_threshold
        require((windows[is_object, 1] > 0).all(), f"{path}: an object in {name} has no class")
        windows[~is_object, 1] = 0
        foregrounds.append(windows[is_object])
        backgrounds.append(windows[~is_object & (overlaps < param.bg_threshold)])
        names.append(name)
    file = WindowFile(names, np.concatenate(backgrounds), np.concatenate(foregrounds))
    require(len(file.foreground), f"{path}: no window reaches fg_threshold")
    require(len(file.background), f"{path}: no window is below bg_threshold")
    return file


class WindowReader:
    def __init__(
        self,
        windows: WindowFile,
        files: Sequence[str],
        param: WindowDataParameter,
        transform: Transform,
    ) -> None:
        self._files, self._param = files, param
        self._crop, self._mirror = transform.crop, transform.mirror
        self._windows = windows
        self._cached: dict[str, bytes] = {}
        self._mean = _centre_of_mean(transform)
        self._stream = RandomStream(0)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cached": {}}

    def prepare(self, share: Share, allocate_raw: Allocator | None) -> None:
        """Windows are drawn at random, and each rank has its own seed."""
        for file in self._files if self._param.cache_images else ():
            with error_context(file):
                self._cached[file] = Path(file).read_bytes()

    def seek(self, position: Position) -> None:
        require(position.picker is not None, "it has no random state")
        self._stream.restore(position.picker)

    def read(self) -> Batch:
        size = self._param.batch_size
        objects = int(np.float32(size) * np.float32(self._param.fg_fraction))
        pools = [self._windows.background] * (size - objects) + [self._windows.foreground] * objects
        draws = self._stream.raw(size * (1 + self._mirror)).reshape(-1, 1 + self._mirror)
        picks = [
            (pool[drawn[0] % len(pool)].tolist(), self._mirror and drawn[-1] % 2 == 1)
            for pool, drawn in zip(pools, draws.tolist(), strict=True)
        ]
        pixels = np.stack(in_parallel(lambda pick: self._cut(*pick), picks))
        labels = np.array([window[1] for window, _ in picks], np.float32)
        return Batch(pixels, labels, Position(picker=self._stream.state()))

    def __len__(self) -> int:
        return len(self._windows.background) + len(self._windows.foreground)

    def item(self, index: int, stream: RandomStream) -> tuple[Array, float]:
        """The background windows come first."""
        background, foreground = self._windows.background, self._windows.foreground
        past = index - len(background)
        window = (background[index] if past < 0 else foreground[past]).tolist()
        return self._cut(window, self._mirror and stream.raw(1)[0] % 2 == 1), window[1]

    def _cut(self, window: list[int], mirrored: bool) -> Array:
        """What lies outside the image stays zero."""
        index, _, left, top, right, bottom = window
        file = self._files[index]
        image = images.read(file, colour=True, content=self._cached.get(file))
        sides = [bottom - top + 1, right - left + 1]
        rows, target_rows = self._span(top, sides[0], max(sides), image.shape[1], False)
        columns, target_columns = self._span(left, sides[1], max(sides), image.shape[2], mirrored)
        result = np.zeros((3, self._crop, self._crop), np.float32)
        target = slice(None), target_rows, target_columns
        require(
            min(rows.start, columns.start) >= 0
            and rows.start < rows.stop <= image.shape[1]
            and columns.start < columns.stop <= image.shape[2]
            and result[target].size,
            f"the window {window[2:]} lies outside {file}",
        )
        warped = images.resize(image[:, rows, columns], *result[target].shape[1:])
        warped = warped[:, :, ::-1] if mirrored else warped
        result[target] = (warped - self._mean[target]) * np.float32(self._param.scale)
        return result

    def _span(
        self, start: int, length: int, longer_side: int, size: int, mirrored: bool
    ) -> tuple[slice, slice]:
        """Along one axis: the part of the image to take, and where in the result it goes."""
        square = self._param.crop_mode == "square"
        if not (square or self._param.context_pad):
            return slice(start, start + length), slice(0, self._crop)
        crop = np.float32(self._crop)
        half = np.float32((longer_side if square else length) / 2)
        half *= crop / np.float32(self._crop - 2 * self._param.context_pad)
        centre = np.float32(start + length / 2)
        first, last = _rounded(centre - half), _rounded(centre + half)
        before, after = max(0, -first), max(0, last - size + 1)
        scale = crop / np.float32(max(1, last - first + 1))
        source = slice(first + before, last - after + 1)
        offset = _rounded(np.float32(after if mirrored else before) * scale)
        return source, slice(offset, offset + _rounded((source.stop - source.start) * scale))


def _rounded(value: np.float32) -> int:
    """Halves go away from zero, as in C."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def _centre_of_mean(transform: Transform) -> Array:
    mean, crop = transform.mean_image, transform.crop
    if mean is None:
        means = transform.channel_means if len(transform.channel_means) else np.float32(0)
        require(np.size(means) in (1, 3), "give transform_param.mean_value once, or three times")
        return np.broadcast_to(means, (3, crop, crop))
    offset = (mean.shape[2] - crop) // 2  # By the width along both axes, as in Caffe.
    centre = mean[:, offset : offset + crop, offset : offset + crop]
    require(
        offset >= 0 and centre.shape == (3, crop, crop),
        f"transform_param.mean_file is {describe(mean.shape)}, too small for the crop",
    )
    return centre
