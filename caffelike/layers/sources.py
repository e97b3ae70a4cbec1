"""Layers where data enters the net from the caller, or from nowhere."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from caffelike.data.batches import Share
from caffelike.errors import InputError, error_context, require
from caffelike.formats.blobs import Array, Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import MANY, Impure
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.dense import Constant
from caffelike.randomness import fillers
from caffelike.randomness.generators import Randomness

# Shapes that stand in for data, by blob name. The empty name means the first data layer's.
GivenShapes = Mapping[str, Shape]
# What a port fills each top with.
FilledTops = list[tuple[Shape, FillerParameter]]


class PortedDataset(NamedTuple):
    """The class of a port's dataloader.py that reads a layer's `source`."""

    name: str
    options: Mapping[str, Any] = {}
    # EndlessSampler's options, if the class has indices.
    sampling: Mapping[str, Any] | None = None
    decodes: bool = False  # Whether records may hold image files.
    # If `source` lists files: what reads their names, and the folder that goes before each.
    listed: Callable[[str], Sequence[str]] | None = None
    folder: str = ""


class Source(Impure):
    bottom_count = (0, 0)
    top_count = (1, MANY)
    # Whether `top_shapes` needs the data.
    opens_data = False
    shapes: list[Shape]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.shapes

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        self.randomness, self.stream = randomness, randomness.stream
        self.share = Share(randomness.rank, randomness.ranks) if self.training else Share()

    def place(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.placement, non_blocking=True)

    def shapes_with(self, given: GivenShapes, found: list[Shape] | None) -> list[Shape] | None:
        """The tops' shapes: those `given`, or else those `found`, or else what the settings say."""
        first, *others = self.spec.top
        stated = self.stated_shape(given.get(first))
        if found is None:
            if stated is None:
                return None
            found = [stated] + [stated[:1]] * len(others)
        elif stated is not None and first in given:
            # The other tops keep their own items, and follow a new batch size.
            batch = found[0][:1]
            rest = [stated[:1] + shape[1:] if shape[:1] == batch else shape for shape in found[1:]]
            found = [stated, *rest]
        return [found[0], *map(given.get, others, found[1:])]

    def stated_shape(self, given: Shape | None) -> Shape | None:
        """The first top's shape, as far as `given` and the settings tell it."""
        return given

    def record_count(self) -> int | None:
        """How many items there are before the data repeats itself."""
        return None

    def ported(self) -> PortedDataset | FilledTops | None:
        """How a port gets this layer's batches, if it can. The data need not be at hand."""
        return None

    def per_top(self, entries: Sequence[Any], field: str) -> list[Any]:
        count = len(self.spec.top)
        require(len(entries) in (1, count), f"give {field} once, or once for each top")
        return list(entries) * (count // len(entries))


class DataLayer(Source, Dataset[tuple[Tensor, ...]]):
    """An item has a CPU tensor for each top. Reading one leaves the net's position as it is."""

    def __len__(self) -> int:
        raise NotImplementedError

    def item(self, index: int) -> Sequence[Array | Tensor | float]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        count, number = len(self), operator.index(index)
        if not -count <= number < count:
            raise IndexError(f"{self.title} has {count} items, and so no item {number}")
        with error_context(self.title):
            parts = self.item(number % count)[: len(self.spec.top)]
        kind = self.placement.dtype
        return tuple(torch.as_tensor(part, dtype=kind, device="cpu") for part in parts)

    def __bool__(self) -> bool:
        """True like any module, without counting the items."""
        return True


class Input(Source):
    """Its tops are zeros unless the caller gives them."""

    is_traceable = True

    def configure(self) -> None:
        shapes = [tuple(shape.dim) for shape in self.param.shape] or [()]
        self.shapes = self.per_top(shapes, "input_param.shape")

    def forward(self) -> list[Tensor]:
        return [self.placement.new_zeros(shape) for shape in self.shapes]

    def ported(self) -> FilledTops:
        return [(shape, FillerParameter()) for shape in self.shapes]


class DummyData(Source):
    def configure(self) -> None:
        param = self.param
        axes = {name: getattr(param, name) for name in ("num", "channels", "height", "width")}
        if any(axes.values()):
            require(not param.shape, "dummy_data_param takes shape or num, not both")
            lengths = [self.per_top(axes[name], f"dummy_data_param.{name}") for name in axes]
            self.shapes = list(zip(*lengths, strict=True))
        else:
            shapes = [tuple(shape.dim) for shape in param.shape]
            self.shapes = self.per_top(shapes, "dummy_data_param.shape")
        given = param.data_filler or [FillerParameter()]
        self.fillers = self.per_top(given, "dummy_data_param.data_filler")
        for filler, shape in zip(self.fillers, self.shapes, strict=True):
            with error_context("dummy_data_param.data_filler"):
                fillers.check(filler, shape)
        self.is_traceable = all(filler.type == "constant" for filler in self.fillers)
        self.values = [filler.value for filler in self.fillers]

    def forward(self) -> list[Tensor]:
        if self.is_traceable:
            pairs = zip(self.shapes, self.values, strict=True)
            return [self.placement.new_full(shape, value) for shape, value in pairs]
        with self.randomness.drawing():
            return [
                self.placement.new_full(shape, filler.value)
                if filler.type == "constant"
                else self.place(fillers.fill(filler, shape, self.stream))
                for filler, shape in zip(self.fillers, self.shapes, strict=True)
            ]

    def ported(self) -> FilledTops:
        return list(zip(self.shapes, self.fillers, strict=True))

    def lower(self, *bottoms: Shape) -> Op:
        """An export keeps only constant DummyData. Any other is one of the net's inputs."""
        return Op(Constant, self.shapes, self.values)

    def onnx(self, g: Writer) -> list[Wire]:
        return [
            g.op("Identity", np.full(shape, filler.value, np.float32))
            for filler, shape in zip(self.fillers, self.shapes, strict=True)
        ]


class MemoryData(DataLayer):
    """Goes round the arrays that it is fed, untransformed."""

    top_count = (2, 2)

    def configure(self) -> None:
        param = self.param
        self.shape: Shape = (param.batch_size, param.channels, param.height, param.width)
        require(all(self.shape), "memory_data_param needs batch_size, channels, height and width")
        self.shapes = [self.shape, self.shape[:1]]
        self.arrays: list[Tensor] = []

    def feed(self, images: Array | Tensor, labels: Array | Tensor) -> None:
        """The arrays are not copied, so later changes to them reach the net."""
        pixels, classes = torch.as_tensor(images), torch.as_tensor(labels)
        count = classes.numel()
        require(
            pixels.shape == (count, *self.shape[1:]) and count and count % self.shape[0] == 0,
            f"MemoryData takes whole batches of {describe(self.shape)}, with a label for each "
            f"item, but got {describe(pixels.shape)} and {count} labels",
        )
        self.arrays, self._position = [pixels, classes.reshape(-1, 1, 1, 1)], 0

    def __len__(self) -> int:
        return len(self.arrays[0]) if self.arrays else 0

    def item(self, index: int) -> list[Tensor]:
        return [array[index].clone() for array in self.arrays]

    def forward(self) -> list[Tensor]:
        if not self.arrays:
            raise InputError("MemoryData has no data; from Python, call its feed(images, labels)")
        start, end = self._position, self._position + self.shape[0]
        self._position = end % len(self.arrays[0])
        return [array[start:end].to(self.placement, copy=True) for array in self.arrays]
