"""Finding the preprocessing that turns a script's images into the inputs that it gave a net.

Correlation finds the part of an image that an input shows, whatever the mean and scale. Least
squares then gives those two, for each way to resize. A result must reproduce the inputs.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, product
from typing import Any, NamedTuple

import cv2
import numpy as np

from caffelike.data import Image
from caffelike.data.preprocessing import INTERPOLATIONS, Preprocessing
from caffelike.formats.blobs import Array, Shape

# In pixel levels. Versions of OpenCV round a resized byte either way.
_EXACT, _ROUNDING = 0.01, 1.01
# Top, left, bottom and right.
_Box = tuple[int, ...]


class Case(NamedTuple):
    """One item of a batch, and the images that it may have been made of."""

    item: Array
    images: list[Image]


class Explanation(NamedTuple):
    text: str
    # Nothing is known of it, unless it reproduces the inputs.
    preprocessing: Preprocessing = Preprocessing()
    # An image, or the box that the script cut from it, and the item that it became.
    example: tuple[Image, Array] | None = None


class _Match(NamedTuple):
    likeness: float
    item: Array
    image: Image
    # Its number among the ten crops, or None for the centre.
    crop: int | None = None


def explain(cases: Sequence[Case], declared: Shape) -> Explanation:
    """`declared` is the input's height and width in the prototxt."""
    cases = [
        Case(item, [_with_channels(image, len(item)) for image in images])
        for item, images in cases
        if _is_picture(item)
    ]
    if not cases:
        return _unexplained("it got no grey or colour image that the script had opened")
    if all(abs(item.mean()) < 1e-4 * item.std() for item, _ in cases):
        return _unexplained("each input has a mean of 0, so the script subtracts the image's own")
    fits = []
    for way, matches in _geometries(cases, declared):
        for has_mean_image in False, True:
            error, found = _best_fit(way, matches, has_mean_image)
            if error <= _ROUNDING:
                return _accepted(error, found, matches)
            fits.append((has_mean_image, error, found, min(x.likeness for x in matches)))
    _, error, found, likeness = min(fits, key=lambda fit: fit[:2])
    if likeness < 0.8:
        return _unexplained("no part of an image is like the input; the script may mirror or warp")
    return _unexplained(
        f"the nearest is {found.describe(cases[0].item.shape)}, which is off by up to {error:.3g} "
        "pixel levels. The script may filter or pad. A mean image is found only from two "
        "different inputs"
    )


def _is_picture(item: Array) -> bool:
    is_sound = len(item) in (1, 3) and item[0].size >= 16 and abs(item).max() < 1e9
    return bool(is_sound and np.ptp(item, (1, 2)).any())


def _unexplained(reason: str) -> Explanation:
    return Explanation(f"Its preprocessing is not explained: {reason}.")


def _accepted(error: float, found: Preprocessing, matches: Sequence[_Match]) -> Explanation:
    _, item, image, crop = matches[0]
    if len(item) == 3 and not any(np.ptp(match.image, 2).any() for match in matches):
        return _unexplained("the images are grey, so they do not show the order of the channels")
    omitted = list(found.omitted or ())
    if any(match.crop is not None for match in matches):
        omitted.append("crops at the corners, unless predict gets --oversample")
    is_fixed = "any size" not in found.options
    if is_fixed and all(_has_size(found, x) for x in matches):
        omitted.append("way to resize, since the images that it last opened needed none")
    elif is_fixed and not omitted and all(_has_proportions(found, x) for x in matches):
        omitted.append("way to fit images of other proportions, since it was given none")
    prepared = found.preparation(item.shape).prepare(image)
    tried = f"{len(matches)} inputs" if len(matches) > 1 else "its one input"
    closely = "exactly" if error <= _EXACT else "to within one pixel level"
    return Explanation(
        f"It gets {found.describe(item.shape)}. That reproduces {tried} {closely}.",
        replace(found, shape=item.shape, omitted=omitted),
        None if prepared.shape != item.shape else (image, item if crop is None else prepared),
    )


def _has_size(way: Preprocessing, match: _Match) -> bool:
    """Whether the image has the size to which it is resized."""
    sides = _turned(match.image, way).shape[:2]
    return way.size_for(match.item.shape) in (sides, (min(sides),), ())


def _has_proportions(way: Preprocessing, match: _Match) -> bool:
    """Then stretching, cropping and padding give the same input."""
    return _is_similar(match.item.shape[1:], _turned(match.image, way).shape[:2])


def _with_channels(image: Image, channels: int) -> Any:
    """A grey image has only a height and a width."""
    colour = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image[..., :3]
    return colour if channels == 3 else cv2.cvtColor(colour, cv2.COLOR_BGR2GRAY)


def _geometries(cases: list[Case], declared: Shape) -> Iterator[tuple[Preprocessing, list[_Match]]]:
    """The likeliest way to take the whole image, then to crop or pad it, and then to cut boxes."""
    size, plain = cases[0].item.shape[1:], Preprocessing(crops=False, omitted=())
    ways = [replace(plain, options=options) for options in [(), ("transposed",)]]
    way = max(ways, key=lambda way: _match(way, cases[0]).likeness)
    matches = [_match(way, case) for case in cases]
    sides = _turned(matches[0].image, way).shape[:2]
    varies = any(item.shape[1:] != size for item, _ in cases)
    if varies or (size != declared and _is_similar(size, sides)):
        is_resized = not all(_has_size(way, match) for match in matches)
        omitted = ["choice of the image's size"] if is_resized else []
        free = replace(way, options=(*way.options, "any size"), omitted=omitted)
        yield free, matches
        yield free, [_scaled(way, match) for match in matches]
    if varies:
        return
    yield way, matches

    cuts = [(_cut(way, cases[0]), way) for way in ways]
    (cut, image), way = max(cuts, key=lambda found: found[0][0].likeness)
    crops = _crops(way, _turned(image, way).shape[:2], _turned(cut.image, way).shape[:2], size)
    yield from _likeliest(crops, [Case(cut.item, [image]), *cases[1:]], 0)
    yield from _likeliest(chain(*map(_fittings, ways)), cases, matches[0].likeness)

    # A box that reaches past the image's edge is padded, and is found nowhere.
    boxes = [cut] + [_cut(way, case)[0] for case in cases[1:4]]
    boxes.sort(key=lambda box: box.likeness, reverse=True)
    yield replace(way, omitted=["choice of a box in the image"]), boxes[:2]


def _likeliest(
    ways: Iterable[Preprocessing], cases: list[Case], least: float
) -> list[tuple[Preprocessing, list[_Match]]]:
    """One or none. Several rules may give the first image one size, and then the others decide."""
    scored = [(_match(way, cases[0]).likeness, way) for way in ways]
    most = max((likeness for likeness, _ in scored), default=0)
    tied = [(way, [_match(way, case) for case in cases]) for x, way in scored if x == most > least]
    return sorted(tied, key=lambda pair: -sum(match.likeness for match in pair[1]))[:1]


def _fittings(way: Preprocessing) -> Iterator[Preprocessing]:
    """The ways to keep an image's proportions. The padding is NaN until it has been fitted."""
    yield replace(way, options=(*way.options, "central square"))
    for rounding in ("size rounded down",), ():
        yield replace(way, options=(*way.options, *rounding), padding=(np.nan,))


def _scaled(way: Preprocessing, match: _Match) -> _Match:
    """Fast R-CNN gives OpenCV a factor, and no size. Either side may have set that factor."""
    factors = np.divide(match.item.shape[1:], _turned(match.image, way).shape[:2])
    images = [cv2.resize(match.image.astype(np.float32), None, fx=x, fy=x) for x in factors]
    return _match(way, Case(match.item, images))


def _crops(way: Preprocessing, sides: Shape, box: Shape, size: Shape) -> Iterator[Preprocessing]:
    """The ways to resize an image of `sides`, so that a crop of `size` shows about that `box`."""
    if 0.3 * math.prod(sides) > math.prod(box):  # No one crops so much away.
        return
    near = [round(side * crop / part) for side, crop, part in zip(sides, size, box, strict=True)]
    rows, columns = (range(max(n - 4, crop), n + 5) for n, crop in zip(near, size, strict=True))
    sizes = sorted(product(rows, columns), key=lambda pair: pair[0] != pair[1])
    fixed = [pair for pair in sizes if pair[0] == pair[1] or not _is_similar(pair, sides)]
    shorter = [(side,) for side in (rows if sides[0] < sides[1] else columns)]
    for offset, rounding in product([(), ("offset rounded up",)], [(), ("size rounded down",)]):
        for resize in shorter if rounding else [*fixed, *shorter, ()]:
            options = (*way.options, *offset, *rounding)
            yield replace(way, resize=resize, crops=True, options=options)


def _is_similar(size: Shape, other: Shape) -> bool:
    """Whether the two have one aspect ratio, to within a pixel of the first."""
    return abs(size[0] * other[1] - size[1] * other[0]) < max(other) * 1.01


def _turned(image: Image, way: Preprocessing) -> Image:
    return image.swapaxes(0, 1) if "transposed" in way.options else image


def _likeness(one: np.ndarray, other: np.ndarray) -> float:
    """The correlation of two grey pictures."""
    one, other = (one - one.mean()).ravel(), (other - other.mean()).ravel()
    return abs(float(one @ other)) / (float(np.linalg.norm(one) * np.linalg.norm(other)) or 1)


def _match(way: Preprocessing, case: Case) -> _Match:
    preparation, grey = way.preparation(case.item.shape, bool(way.crops)), case.item.sum(0)
    matches = []
    for image in case.images:
        crops = preparation.prepare(image).sum(-3)
        places = [(None, crops[4]), *enumerate(crops[:4])] if way.crops else [(None, crops)]
        inside = np.isfinite(crops) if way.padding else ...
        for at, crop in places:
            matches.append(_Match(_likeness(crop[inside], grey[inside]), case.item, image, at))
    return max(matches, key=lambda match: match.likeness)


def _cut(way: Preprocessing, case: Case) -> tuple[_Match, Image]:
    """The box that is most like the item, and its image. Scripts open one at a time, or all."""
    ends = case.images[:1] + case.images[1:][-1:]
    return max(((_box(way, case.item, x), x) for x in ends), key=lambda pair: pair[0].likeness)


def _box(way: Preprocessing, item: Array, image: Image) -> _Match:
    """It is found roughly on thumbnails, and then to the pixel."""
    turned, target = _turned(image, way), item.sum(0)
    grey = np.ascontiguousarray(np.atleast_3d(turned).sum(2, np.float32))

    @cache
    def likeness(box: _Box) -> float:
        top, left, bottom, right = box
        if not (0 <= top < bottom <= len(grey) and 0 <= left < right <= grey.shape[1]):
            return -1
        return _likeness(cv2.resize(grey[top:bottom, left:right], target.shape[::-1]), target)

    found = []
    for _, box in sorted(_rough_boxes(grey, target))[-3:]:
        for step in 8, 4, 2, 1:
            start = None
            while box != start:
                moves = product((0, -step, step), repeat=4)
                start, box = box, max((tuple(np.add(box, x).tolist()) for x in moves), key=likeness)
        found.append(box)
    top, left, bottom, right = box = max(found, key=likeness)
    return _Match(likeness(box), item, _turned(turned[top:bottom, left:right], way))


def _rough_boxes(grey: Array, target: Array) -> Iterator[tuple[float, _Box]]:
    """The best place for each size of box, in the image's proportions and in the target's."""
    thumbnail = cv2.resize(target, (16, 16), interpolation=cv2.INTER_AREA)
    inscribed = np.multiply(target.shape, min(np.divide(grey.shape, target.shape)))
    for largest, steps in (np.array(grey.shape), 15), (inscribed, 80):
        for sides in (largest * 0.95**step for step in range(steps)):
            if sides.min() >= max(min(target.shape) / 4, 12) or sides.min() == largest.min():
                size = np.round(np.divide(grey.shape, sides) * 16).astype(int).tolist()
                small = cv2.resize(grey, size[::-1], interpolation=cv2.INTER_AREA)
                scores = cv2.matchTemplate(small, thumbnail, cv2.TM_CCOEFF_NORMED)
                _, score, _, place = cv2.minMaxLoc(scores)
                corners = np.add(place[::-1], [[0], [16]]) * np.divide(grey.shape, size)
                yield score, tuple(corners.round().astype(int).ravel().tolist())


def _best_fit(
    way: Preprocessing, matches: Sequence[_Match], has_mean_image: bool
) -> tuple[float, Preprocessing]:
    """The largest error in pixel levels, of the best interpolation and order of the channels."""
    shape, best = matches[0].item.shape, (np.inf, way)
    if has_mean_image and ("any size" in way.options or way.padding):
        return best
    # The last axis has the values that share a mean: a channel's, or those at one place.
    layout = (*shape, -1) if has_mean_image else (shape[0], 1, 1, -1)
    items = np.block([match.item.reshape(layout) for match in matches]).astype(float)
    for interpolation in INTERPOLATIONS[: None if matches[0].image.dtype == np.uint8 else 1]:
        floats = [(), ("floats",)] if interpolation.startswith("cv2.") else [()]
        for kind, order in product(floats, [(), ("RGB",)] if shape[0] == 3 else [()]):
            tried = replace(way, interpolation=interpolation, options=(*order, *way.options, *kind))
            pixels = np.block([_pixels(tried, x).reshape(layout) for x in matches]).astype(float)
            if np.nanstd(pixels, 3).mean((1, 2)).min() < 2:  # A mean would explain anything.
                return best
            apart = _fit(tried, pixels, items, shape[0])
            if apart[0] < best[0] - _EXACT:
                shared = _fit(tried, pixels, items, 1)
                best = shared if shared[0] < apart[0] + _EXACT else apart
            if best[0] <= _EXACT:
                return best
    return best


def _pixels(way: Preprocessing, match: _Match) -> Array:
    """The image, resized and cropped as the item was."""
    preparation = way.without("any size").preparation(match.item.shape, match.crop is not None)
    pixels = preparation.prepare(match.image)
    return pixels if match.crop is None else pixels[match.crop]


def _fit(
    way: Preprocessing, pixels: Array, items: Array, scales: int
) -> tuple[float, Preprocessing]:
    """The error of `items = (pixels - mean) * scale`, and `way` with those two and its padding."""
    weights = inside = np.isfinite(pixels)
    pixels = np.where(inside, pixels, 0)
    for _ in range(2):  # The second time, without the pixels that were rounded the other way.
        centres = [np.average(each, 3, weights, keepdims=True) for each in (pixels, items)]
        weighted = (pixels - centres[0]) * weights
        sums = [(weighted * each).reshape(scales, -1).sum(1) for each in (items, pixels)]
        factors = [float(f"{factor:.7g}") or 1.0 for factor in sums[0] / sums[1]]
        scale = np.reshape(factors, (-1, 1, 1, 1))
        mean = (centres[0] - centres[1] / scale).round(4) + 0  # Adding 0 turns -0 into 0.
        shown = items / scale + mean
        weights = np.where(abs(pixels - shown) < 0.6, 1, 1e-9) * inside
    if not inside.all():
        padding = np.average(shown, 3, ~inside, keepdims=True).round(3) + 0
        pixels = np.where(inside, pixels, padding)
        way = replace(way, padding=tuple(padding.ravel().tolist()))
    # A mean of few values takes up a part of their error.
    error = float(abs(pixels - shown).max()) * pixels.shape[3] / (pixels.shape[3] - 1)
    way = replace(way, mean=mean[..., 0].astype(np.float32))
    return error, replace(way, scale=tuple(factors) if scales > 1 else factors[0])
