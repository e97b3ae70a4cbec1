"""The image functions that `scipy.misc` had until SciPy 1.2. Like those, they are made of PIL's."""

from typing import Any

import numpy as np
from PIL import Image

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "cubic": 3}


def bytescale(data: Any, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0) -> Any:
    """Anything but bytes is stretched from its own least to its own greatest value."""
    if data.dtype == np.uint8:
        return data
    cmin, cmax = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
    scaled = (data - cmin) * (float(high - low) / float(cmax - cmin or 1)) + low
    return (scaled.clip(low, high) + 0.5).astype(np.uint8)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    pal: Any = None,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Image.Image:
    data = np.asarray(arr)
    if data.ndim == 2:
        if mode == "F":
            return Image.fromarray(data.astype(np.float32))
        if mode == "1":
            return Image.fromarray(data > high)
        if mode == "I":
            cmin, cmax = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
            scaled = (data * 1.0 - cmin) * (high - low) / (cmax - cmin) + low
            return Image.fromarray(scaled.astype(np.int32))
        image = Image.fromarray(bytescale(data, cmin, cmax, high, low))
        if pal is not None:
            image.putpalette(np.asarray(pal, np.uint8).tobytes())
        return image
    if data.ndim != 3 or not {3, 4} & set(data.shape):
        raise ValueError(f"an array of the shape {data.shape} is no image")
    if channel_axis is None:
        channel_axis = data.shape.index(3 if 3 in data.shape else 4)
    pixels = np.moveaxis(bytescale(data, cmin, cmax, high, low), channel_axis, 2)
    mode = mode or ("RGB" if pixels.shape[2] == 3 else "RGBA")
    return Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())


def fromimage(im: Image.Image, flatten: bool = False, mode: str | None = None) -> Any:
    if mode is None and im.mode == "P":
        mode = "RGBA" if "transparency" in im.info else "RGB"
    im = im.convert(mode) if mode else im
    return np.array(im.convert("F") if flatten else im.convert("L") if im.mode == "1" else im)


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> Any:
    with Image.open(name) as image:
        return fromimage(image, flatten, mode)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> Any:
    """`size` is a percentage if an integer, a fraction if a float, or else rows and columns."""
    image = toimage(arr, mode=mode)
    if np.ndim(size) == 0:
        fraction = size / 100 if isinstance(size, int | np.integer) else size
        size = image.height * fraction, image.width * fraction
    return fromimage(image.resize((int(size[1]), int(size[0])), _FILTERS[interp]))


def imrotate(arr: Any, angle: float, interp: str = "bilinear") -> Any:
    return fromimage(toimage(arr).rotate(angle, Image.Resampling(_FILTERS[interp])))
