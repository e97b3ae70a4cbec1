"""What distort_param, resize_param and noise_param do to pixels.

Each function takes its draws at once, and gives steps that any thread may then run. A step maps
an image of (height, width, channels), as OpenCV has it, to another.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import cv2
import numpy as np

from caffelike.data import Image
from caffelike.errors import require
from caffelike.forks.ssd.data import boxes
from caffelike.forks.ssd.data.draws import Draws

f32 = np.float32
Step = Callable[[Image], Image]

_LEVELS = np.arange(256, dtype=f32)
_BORDERS = {
    "CONSTANT": cv2.BORDER_CONSTANT,
    "MIRRORED": cv2.BORDER_REFLECT_101,
    "REPEAT_NEAREST": cv2.BORDER_REPLICATE,
}


def through_jpeg(image: Image, quality: int = 95) -> Image:
    require(
        max(image.shape) <= 65500, "it grows too large for JPEG, through which the fork passes it"
    )
    content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.atleast_3d(np.asarray(cv2.imdecode(content, cv2.IMREAD_UNCHANGED)))


def as_bytes(values: Any) -> Image:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def per_channel(values: Sequence[float], channels: int, field: str) -> list[float]:
    require(len(values) in (0, 1, channels), f"give {field} once, or for {channels} channels")
    return list(values or [0]) * (channels // (len(values) or 1))


def check_distortion(param: Any) -> None:
    for name in ("brightness", "hue", "contrast", "saturation"):
        if getattr(param, f"{name}_prob") > 0:
            low, high = _range(param, name)
            require(
                low <= high < math.inf and (low >= 0 or name in ("brightness", "hue")),
                f"distort_param's range of {name}, {low:g} to {high:g}, is empty or negative",
            )


def _range(param: Any, name: str) -> tuple[float, float]:
    if name in ("brightness", "hue"):
        return -getattr(param, f"{name}_delta"), getattr(param, f"{name}_delta")
    return getattr(param, f"{name}_lower"), getattr(param, f"{name}_upper")


def distortions(param: Any, channels: int, draws: Draws) -> Iterator[Step]:
    colours = ["saturation", "hue"]
    others = ["contrast", *colours] if draws.uniform() > 0.5 else [*colours, "contrast"]
    for name in ["brightness", *others]:
        if draws.uniform() < getattr(param, f"{name}_prob"):
            amount = draws.uniform(*_range(param, name))
            table = as_bytes(
                _LEVELS + amount if name in ("brightness", "hue") else _LEVELS * amount
            )
            if name not in colours:
                yield partial(cv2.LUT, lut=table)
            elif channels > 1 and (amount or name == "saturation"):
                yield partial(_in_hsv, table, int(name == "saturation"))
    if draws.uniform() < param.random_order_prob and channels > 1:
        order = draws.libc.shuffled(np.arange(3, dtype=np.uint32))
        yield partial(np.take, indices=order, axis=2)


def _in_hsv(table: Image, channel: int, image: Image) -> Image:
    tables = np.stack([table if at == channel else as_bytes(_LEVELS) for at in range(3)], 1)
    changed = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), tables[None])
    return cv2.cvtColor(changed, cv2.COLOR_HSV2BGR)


def resized_size(size: boxes.Size, param: Any) -> boxes.Size:
    if param.resize_mode != param.FIT_SMALL_SIZE:
        return param.height, param.width
    height, width = boxes.fitted(size, param)
    return int(height), int(width)


def resizing(param: Any, draws: Draws) -> Step:
    name = "LINEAR"
    if modes := param.interp_mode:
        limits = np.full(len(modes), 1 / f32(len(modes))).cumsum()
        name = param.Interp_mode.Name(modes[limits.searchsorted(draws.uniform(0, limits[-1]))])
    return partial(_resized, param, getattr(cv2, f"INTER_{name}"))


@contextmanager
def _without_ipp() -> Iterator[None]:
    """Intel's library, which only some builds of OpenCV have, rounds CUBIC differently."""
    before = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)  # For this thread alone.
    try:
        yield
    finally:
        cv2.ipp.setUseIPP(before)


def _resized(param: Any, method: int, image: Image) -> Image:
    rows, columns, channels = image.shape
    height, width = (max(1, int(side)) for side in boxes.fitted((rows, columns), param))
    with _without_ipp():
        image = cv2.resize(image, (width, height), interpolation=method)
    if param.resize_mode != param.FIT_LARGE_SIZE_AND_PAD:
        return image
    down, across = param.height - height, param.width - width
    margins = down // 2, down - down // 2, across // 2, across - across // 2
    fill = per_channel(param.pad_value, channels, "resize_param.pad_value")
    return cv2.copyMakeBorder(
        image, *margins, _BORDERS[param.Pad_mode.Name(param.pad_mode)], value=fill
    )


def noise(param: Any, size: boxes.Size, draws: Draws) -> Iterator[Step]:
    if param.decolorize:
        yield _decolorized
    if param.gauss_blur:
        yield partial(cv2.GaussianBlur, ksize=(7, 7), sigmaX=1.5)
    if param.hist_eq:
        yield partial(_on_luma, cv2.equalizeHist)
    if param.clahe:
        yield partial(_on_luma, cv2.createCLAHE(4).apply)
    if param.jpeg > 0:
        yield partial(through_jpeg, quality=int(min(param.jpeg, 100)))
    if param.erode:
        yield partial(cv2.erode, kernel=cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 3)))
    if param.posterize:
        yield lambda image: image // 64 * 64 + 32
    if param.inverse:
        yield np.invert
    if param.saltpepper:
        (height, width), specks = size, param.saltpepper_param
        count = int(f32(specks.fraction) * width * height)
        places = [(draws.below(width), draws.below(height)) for _ in range(count)]
        yield partial(_speckled, places, specks.value)
    if param.convert_to_hsv:
        yield partial(cv2.cvtColor, code=cv2.COLOR_BGR2HSV)


def _decolorized(image: Image) -> Image:
    if image.shape[2] == 1:
        return image
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def _on_luma(change: Step, image: Image) -> Image:
    if image.shape[2] == 1:
        return change(image)
    planes = cv2.cvtColor(image, cv2.COLOR_BGR2YCrCb)
    planes[:, :, 0] = change(planes[:, :, 0].copy())
    return cv2.cvtColor(planes, cv2.COLOR_YCrCb2BGR)


def _speckled(places: Sequence[tuple[int, int]], values: Sequence[float], image: Image) -> Image:
    columns, rows = np.array(places, int).reshape(-1, 2).T
    fill = per_channel(values, image.shape[2], "saltpepper_param.value")
    speckled = image.copy()
    speckled[rows, columns] = as_bytes(np.trunc(fill))
    return speckled
