"""The user's data: a torch Dataset as a data layer, and a function that changes images."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from caffelike.data import Image
from caffelike.data.batches import Epochs, Position, shuffled_start
from caffelike.data.transform import Transform
from caffelike.errors import error_context, require, require_choice
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import LayerParameter, LayerState
from caffelike.layers.base import listed, register_variant
from caffelike.layers.foreign import Arguments, Registered
from caffelike.layers.readers import Data, ImageData, Prefetching
from caffelike.layers.sources import DataLayer, GivenShapes, Source
from caffelike.layers.user_code import user_code
from caffelike.randomness.generators import Randomness
from caffelike.randomness.stream import RandomStream, stored_orders

_PATH_FIELDS = ("source", "root_folder", "mean_file")


class DataPlugin(Registered, DataLayer):
    """The layer makes the batches and keeps the position, so that a run resumes exactly."""

    own_fields = "batch_size|shuffle"
    opens_data = True

    def configure(self) -> None:
        super().configure()
        self.batch_size = (self.fields.left | self.fields.given).get("batch_size", 1)
        require(type(self.batch_size) is int and self.batch_size > 0, "batch_size must be positive")

    def connect(self) -> None:
        phase = "TRAIN" if self.in_train_phase else "TEST"
        arguments = self.fields.offer(phase=phase, spec=self.spec)
        for name in _PATH_FIELDS:
            if (written := arguments.get(name)) and isinstance(written, str):
                with error_context(name):
                    found = self.paths.find(written)
                # A root_folder is joined to a name with nothing between.
                arguments[name] = found.rstrip("/") + "/" if written.endswith("/") else found
        with user_code(self.title), seeded(0):
            # Not as a submodule, in case it is a module too.
            vars(self)["dataset"] = dataset = self.module_type(**arguments)
            self._count = len(dataset)
        require(self._count, f"{self.module_type.__name__} has no items")
        with seeded(0):
            self.shapes = [(self.batch_size, *part.shape) for part in self.item(0)]

    def shapes_with(self, given: GivenShapes, found: list[Shape] | None) -> list[Shape] | None:
        """No setting tells the shape of a top."""
        is_known = found is not None or given.keys() >= set(self.spec.top)
        return super().shapes_with(given, found) if is_known else None

    def stated_shape(self, given: Shape | None) -> Shape | None:
        return (self.batch_size, *given) if given and len(given) == 3 else given

    def __len__(self) -> int:
        return self._count

    def item(self, index: int) -> list[Tensor]:
        with user_code(f"{self.title}, item {index}"):
            found: Any = vars(self)["dataset"][index]
            parts = found if isinstance(found, tuple) else (found,)
            tensors = [torch.from_numpy(np.array(np.asarray(part), np.float32)) for part in parts]
        require(
            len(tensors) >= len(self.spec.top),
            f"it has {len(self.spec.top)} tops, so an item of {self.module_type.__name__} "
            f"must be a tuple of as many arrays, not of {len(tensors)}",
        )
        return tensors[: len(self.spec.top)]

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        shuffles = bool(self.fields.left.get("shuffle"))
        self._epochs = Epochs(len(self), shuffles)
        self._epochs.seek(shuffled_start(len(self), self.stream) if shuffles else Position())

    def forward(self) -> list[Tensor]:
        self._passes += 1
        chosen = self._epochs.take(self.batch_size, self.share)
        with seeded(zlib.crc32(b"%d %d" % (self.share.rank, self._passes), self._seed)):
            items = list(map(self.item, chosen))
        first, *others = ([tuple(part.shape) for part in item] for item in items)
        for index, shapes in zip(chosen[1:], others, strict=True):
            require(
                shapes == first,
                f"item {index} is {listed(shapes)}, but item {chosen[0]} of its batch "
                f"is {listed(first)}",
            )
        return [torch.stack(parts).to(self.placement) for parts in zip(*items, strict=True)]

    def state_in(self, module: Any) -> LayerState:
        at = self._epochs.position
        orders = [] if at.order is None else [at.order.astype("<u4").tobytes()]
        indices = [at.index, self._passes, self._seed]
        return LayerState(indices=indices, orders=orders, picker=at.picker)

    def restore_in(self, module: Any, state: LayerState) -> None:
        orders, now = stored_orders(state), self._epochs.position
        is_alike = len(state.indices) == 3 and bool(orders) == (now.order is not None)
        require(is_alike, "it had another type, or another setting of shuffle")
        order, picker = (orders[0], state.picker) if orders else (None, None)
        self._epochs.seek(Position(index=state.indices[0], order=order, picker=picker))
        self._passes, self._seed = state.indices[1:]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The three generators that augmentation uses. The caller's draws go on as they would."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed ^ 1)  # It has NumPy's algorithm.
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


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
