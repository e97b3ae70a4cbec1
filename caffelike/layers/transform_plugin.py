"""A function of the user's that gives Data or ImageData further fields."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from caffelike.data import Image
from caffelike.data.transform import Transform
from caffelike.errors import require, require_choice
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import register_variant
from caffelike.layers.plugin_arguments import Arguments
from caffelike.layers.readers import Data, ImageData, Prefetching
from caffelike.layers.sources import Source
from caffelike.layers.user_code import user_code
from caffelike.randomness.stream import RandomStream

Function = TypeVar("Function", bound=Callable[..., Any])
_FUNCTIONS: dict[str, Any] = {}


def register_transform(kind: str) -> Callable[[Function], Function]:
    """Let a function change the images of those layers of type `kind` that have unknown fields.

    It takes an image of (height, width, channels) and those fields, and returns the image to
    which transform_param applies.
    """
    classes = {"Data": ExtendedData, "ImageData": ExtendedImageData}
    require_choice("register_transform's type", kind, classes)

    def add(function: Function) -> Function:
        _FUNCTIONS[kind] = function
        KINDS[kind] = replace(KINDS[kind], is_extended=True)
        register_variant(kind, lambda spec: bool(spec.fork_field))(classes[kind])
        return function

    return add


class Extended(Prefetching):
    takes_fork_fields = True
    keeps_records = False
    ported: Any = Source.ported

    def configure(self) -> None:
        super().configure()
        function = _FUNCTIONS[self.spec.type]
        fields = Arguments(function, LayerParameter(fork_field=self.spec.fork_field), "", ())
        phase = "TRAIN" if self.in_train_phase else "TEST"
        self._change = partial(function, **fields.offer(phase=phase))
        self._takes_rng = "rng" in fields.takes

    def make_transform(self) -> Transform:
        settings = self.spec.transform_param, self.in_train_phase, self.paths
        return _UsersTransform(self._change, self._takes_rng, *settings)


class ExtendedData(Extended, Data):
    pass


class ExtendedImageData(Extended, ImageData):
    pass


class _UsersTransform(Transform):
    is_plain = False

    def __init__(self, change: "partial[Any]", takes_rng: bool, *settings: Any) -> None:
        super().__init__(*settings)
        self._change, self._takes_rng = change, takes_rng
        self.is_random |= takes_rng
        self._shapes: dict[Shape, Shape] = {}

    def output_shape(self, shape: Shape) -> Shape:
        if shape not in self._shapes:
            self._shapes[shape] = self._changed(np.zeros(shape, np.uint8), RandomStream(0)).shape
        return super().output_shape(self._shapes[shape])

    def __call__(self, images: Sequence[Image], stream: RandomStream, /) -> Array:
        changed = [self._changed(image, stream) for image in images]
        shapes = {Transform.output_shape(self, image.shape) for image in changed}
        require(len(shapes) == 1, "the plug-in gives images of several sizes; set a crop_size")
        return super().__call__(changed, stream)

    def _changed(self, image: Image, stream: RandomStream) -> Image:
        """The function gets a copy, since readers keep the images that they have decoded."""
        rng = {"rng": np.random.default_rng(stream.raw(1))} if self._takes_rng else {}
        with user_code(title := self._change.func.__name__):
            result = self._change(image.transpose(1, 2, 0).copy(), **rng)
        require(np.ndim(result) in (2, 3), f"{title} must return an image")
        return np.atleast_3d(result).transpose(2, 0, 1)
