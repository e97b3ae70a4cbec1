"""SSD's augmentation of one record: distort, expand, sample, resize, add noise, crop and mirror.

The draws come first and in order, and the pixels afterwards, so that threads can share that work.
"""

from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import cv2
import numpy as np

from caffelike.data import Image
from caffelike.data.transform import channel_advice
from caffelike.errors import InputError, error_context, require
from caffelike.forks.ssd.data import boxes, effects
from caffelike.forks.ssd.data.draws import Draws
from caffelike.forks.ssd.data.records import BOX, COLUMNS, Annotated
from caffelike.forks.ssd.data.sampling import Sampler
from caffelike.formats.blobs import Array, describe
from caffelike.formats.schema import LayerParameter

f32 = np.float32

_MOST_PIXELS = 2**28
_MOST_EXPANSION = 100
_JPEG_BLOCK = 16
_RAW_CANVAS = 32  # The fork fills the canvas of a raw record with spaces.


@dataclass
class Plan:
    """The steps that a record's pixels have before them, and the size and objects after those."""

    record: Annotated
    size: boxes.Size
    objects: Array
    steps: list[effects.Step] = field(default_factory=list)

    @classmethod
    def of(cls, record: Annotated) -> "Plan":
        objects = np.zeros((0, COLUMNS), f32) if record.objects is None else record.objects
        return cls(record, (record.image.shape[1], record.image.shape[2]), objects)

    def run(self) -> Image:
        pixels = self.record.image.transpose(1, 2, 0)
        with error_context(self.record.name):
            try:
                for step in self.steps:
                    pixels = np.atleast_3d(step(pixels))
            except cv2.error as error:
                shape = describe(self.record.image.shape)
                raise InputError(f"transform_param does not suit {shape}: {error.err}") from None
        return pixels.transpose(2, 0, 1)


class Augmentation:
    def __init__(self, spec: LayerParameter, training: bool, narrows_ratios: bool) -> None:
        self.param = param = spec.transform_param
        self.mean_image: Array | None = None
        stated = spec.annotated_data_param.batch_sampler
        self._samplers = [Sampler(s, narrows_ratios) for s in stated if s.use_original_image]
        self.crop = (param.crop_size or param.crop_h, param.crop_size or param.crop_w)
        self._random_crop = training
        # Whether the fork seeds a stream for cropping and mirroring.
        self.is_seeded = bool(param.mirror or (training and param.crop_size))
        require(all(self.crop) == any(self.crop), "give both crop_h and crop_w, or neither")
        resize, noise = param.resize_param, param.noise_param
        require(
            not param.HasField("resize_param") or 0 < resize.height * resize.width <= _MOST_PIXELS,
            f"resize_param needs a height and a width, of at most {_MOST_PIXELS} pixels",
        )
        require(
            not param.HasField("expand_param")
            or 1 < param.expand_param.max_expand_ratio <= _MOST_EXPANSION,
            f"expand_param.max_expand_ratio must be above 1 and at most {_MOST_EXPANSION}",
        )
        require(
            0 <= noise.saltpepper_param.fraction <= 1, "saltpepper_param.fraction must be 0 to 1"
        )
        require(not noise.convert_to_lab, "noise_param.convert_to_lab is not supported")
        effects.check_distortion(param.distort_param)

    def plan(self, record: Annotated, draws: Draws, placing: Draws) -> Plan:
        """`placing` decides the mirroring and the last crop, and `draws` all that comes before."""
        plan = Plan.of(record)
        if record.is_encoded and self.param.HasField("distort_param"):
            plan.steps += effects.distortions(self.param.distort_param, len(record.image), draws)
            plan.steps.append(effects.through_jpeg)
        self._expand_and_sample(plan, draws)
        self.fit(plan, draws, placing)
        return plan

    def fit(self, plan: Plan, draws: Draws, placing: Draws) -> None:
        """The steps from resizing on, which the fork's other data layers take too."""
        param, sampled = self.param, plan.size
        if param.HasField("resize_param"):
            self._resize(plan, draws)
        if plan.record.is_encoded:
            plan.steps += effects.noise(param.noise_param, plan.size, draws)
        window = self._crop_and_mirror(plan, placing)
        if boxes.has_own_scale(param.resize_param):
            own = plan.objects[:, BOX]
            own[:] = boxes.rescaled(own, sampled, window, param.resize_param)

    def _expand_and_sample(self, plan: Plan, draws: Draws) -> None:
        """The fork stores an encoded image as JPEG after each of the two."""
        corner = self._expand(plan, draws)
        canvas, part = plan.size, self._sample(plan, draws)
        if corner is not None:
            channels, is_encoded = len(plan.record.image), plan.record.is_encoded
            means = effects.per_channel(self.param.mean_value, channels, "mean_value")
            fill = effects.as_bytes(means if is_encoded else [_RAW_CANVAS] * channels)
            wanted = part or (slice(0, canvas[0]), slice(0, canvas[1]))
            plan.steps.append(partial(_expanded, canvas, corner, fill, wanted, is_encoded))
        elif part:
            plan.steps.append(itemgetter(part))
        if part and plan.record.is_encoded:
            plan.steps.append(effects.through_jpeg)

    def _expand(self, plan: Plan, draws: Draws) -> tuple[int, int] | None:
        """Where the image lies on a larger canvas, if it gets one."""
        param, (height, width) = self.param.expand_param, plan.size
        if not self.param.HasField("expand_param"):
            return None
        if draws.uniform() > param.prob or param.max_expand_ratio < 1.01:
            return None
        ratio = draws.uniform(1, param.max_expand_ratio)
        rows, columns = plan.size = int(height * ratio), int(width * ratio)
        top, left = int(draws.uniform(0, rows - height)), int(draws.uniform(0, columns - width))
        window = boxes.box(-left, -top, columns - left, rows - top) / boxes.extent(height, width)
        plan.objects = boxes.cropped(plan.objects, window, self.param)
        return top, left

    def _sample(self, plan: Plan, draws: Draws) -> tuple[slice, ...]:
        """The rows and columns of one of the samplers' crops, if they find any."""
        found = [
            w for sampler in self._samplers for w in sampler.windows(plan.objects[:, BOX], draws)
        ]
        if not found:
            return ()
        window = found[draws.below(len(found))].clip(0, 1)
        plan.objects = boxes.cropped(plan.objects, window, self.param)
        left, top, right, bottom = window * boxes.extent(*plan.size)
        height, width = plan.size = max(1, int(bottom - top)), max(1, int(right - left))
        return slice(int(top), int(top) + height), slice(int(left), int(left) + width)

    def _resize(self, plan: Plan, draws: Draws) -> None:
        param, before = self.param.resize_param, plan.size
        plan.size, plan.objects = effects.resized_size(before, param), plan.objects.copy()
        plan.objects[:, BOX] = boxes.resized(plan.objects[:, BOX], before, param)
        if plan.record.is_encoded or plan.size != before:
            plan.steps.append(effects.resizing(param, draws))

    def _crop_and_mirror(self, plan: Plan, placing: Draws) -> Array:
        """Returns the crop, as a box."""
        is_mirrored = self.param.mirror and placing.below(2)
        whole, (top, left) = plan.size, (0, 0)
        if all(self.crop):
            slack = [side - wanted for side, wanted in zip(whole, self.crop, strict=True)]
            require(min(slack) >= 0, f"it is {describe(whole)}, smaller than the crop")
            top, left = (placing.below(n + 1) if self._random_crop else n // 2 for n in slack)
            plan.size = self.crop
        bottom, right = top + plan.size[0], left + plan.size[1]
        steps: list[effects.Step] = [itemgetter(np.s_[top:bottom, left:right])]
        window = boxes.box(left, top, right, bottom) / boxes.extent(*whole)
        plan.objects = boxes.cropped(plan.objects, window, self.param)
        if is_mirrored:
            steps.append(np.fliplr)
            plan.objects[:, [2, 4]] = 1 - plan.objects[:, [4, 2]]
        if (mean := self.mean_image) is not None:
            # For an encoded image, the fork has a mean of the crop's size, and does not mirror it.
            is_last = plan.record.is_encoded and mean.shape[1:] == plan.size
            steps.insert(len(steps) if is_last else 0, partial(_without_mean, mean))
        plan.steps += steps
        return window


def _without_mean(mean: Array, image: Image) -> Image:
    shape = image.transpose(2, 0, 1).shape
    if shape != mean.shape:
        advice = channel_advice(shape[0], len(mean))
        raise InputError(
            f"it is {describe(shape)}, but mean_file is {describe(mean.shape)}{advice}"
        )
    return np.subtract(image, mean.transpose(1, 2, 0))


def _expanded(
    size: boxes.Size,
    corner: tuple[int, int],
    fill: Any,
    wanted: tuple[slice, ...],
    is_encoded: bool,
    image: Image,
) -> Image:
    """The `wanted` part of a canvas. JPEG looks only one block further, so no more is painted."""
    starts, stops = np.array([(part.start, part.stop) for part in wanted]).T
    near = ((starts // _JPEG_BLOCK - 1) * _JPEG_BLOCK).clip(min=0)
    far = ((stops // _JPEG_BLOCK + 2) * _JPEG_BLOCK).clip(max=size)
    rows, columns = far - near
    require(rows * columns <= _MOST_PIXELS, f"expand_param makes it {rows} x {columns}, too large")
    canvas = np.tile(np.tile(fill.astype(image.dtype), (columns, 1)), (rows, 1, 1))
    first, last = np.clip(corner, near, far), np.add(corner, image.shape[:2]).clip(near, far)
    if (first < last).all():
        canvas[_part(first - near, last - near)] = image[_part(first - corner, last - corner)]
    canvas = effects.through_jpeg(canvas) if is_encoded else canvas
    return canvas[_part(starts - near, stops - near)]


def _part(starts: Any, stops: Any) -> tuple[slice, ...]:
    return tuple(map(slice, starts, stops))
