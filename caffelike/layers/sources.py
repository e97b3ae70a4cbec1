"""Layers with no bottoms, where data enters the net."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffelike import glog
from caffelike.data.batches import BatchReader, Position
from caffelike.data.prefetch import Prefetcher
from caffelike.data.transform import Transform
from caffelike.errors import blame, require
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import FillerParameter, SourceState
from caffelike.layers.base import MANY, Layer, register
from caffelike.randomness import fillers
from caffelike.randomness.stream import RandomStream
from caffelike.runtime import Randomness


class Source(Layer):
    bottom_count = (0, 0)
    top_count = (1, MANY)
    # An empty tensor that moves with the module, and so tells where batches belong.
    placement: Tensor

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self.register_buffer("placement", torch.empty(0, device=device), persistent=False)
        self.stream = randomness.stream

    def place(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.placement, non_blocking=True)

    def per_top(self, entries: Sequence[Any], field: str) -> list[Any]:
        count = len(self.spec.top)
        require(len(entries) in (1, count), f"give {field} once, or once for each top")
        return list(entries) * (count // len(entries))


@register
class Input(Source):
    """Its tops are zeros unless the caller gives them."""

    blocks = ("input_param",)

    def configure(self) -> None:
        shapes = [tuple(shape.dim) for shape in self.param.shape] or [()]
        self.shapes: list[Shape] = self.per_top(shapes, "input_param.shape")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.shapes

    def forward(self) -> list[Tensor]:
        return [self.placement.new_zeros(shape) for shape in self.shapes]


@register
class DummyData(Source):
    blocks = ("dummy_data_param",)

    def configure(self) -> None:
        param = self.param
        axes = {name: getattr(param, name) for name in ("num", "channels", "height", "width")}
        if any(axes.values()):
            require(not param.shape, "dummy_data_param takes shape or num, not both")
            lengths = [self.per_top(axes[name], f"dummy_data_param.{name}") for name in axes]
            self.shapes: list[Shape] = list(zip(*lengths, strict=True))
        else:
            shapes = [tuple(shape.dim) for shape in param.shape]
            self.shapes = self.per_top(shapes, "dummy_data_param.shape")
        given = param.data_filler or [FillerParameter()]
        self.fillers = self.per_top(given, "dummy_data_param.data_filler")
        for filler, shape in zip(self.fillers, self.shapes, strict=True):
            with blame("dummy_data_param.data_filler"):
                fillers.check(filler, shape)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.shapes

    def forward(self) -> list[Tensor]:
        return [
            self.placement.new_full(shape, filler.value)
            if filler.type == "constant"
            else self.place(fillers.fill(filler, shape, self.stream))
            for filler, shape in zip(self.fillers, self.shapes, strict=True)
        ]


@register
class Data(Source):
    blocks = ("data_param", "transform_param")
    top_count = (1, 2)

    def configure(self) -> None:
        from caffelike.data.lmdb import open_database  # Nets without a database need no lmdb.

        param = self.param
        require(param.batch_size > 0, "data_param.batch_size must be positive")
        require(param.prefetch > 0, "data_param.prefetch must be positive")
        require(
            param.backend == param.LMDB,
            "data_param.backend LEVELDB, which is the default, is not supported yet",
        )
        with blame("data_param.source"):
            self.database = open_database(self.paths.find(param.source))
        glog.say("db_lmdb.cpp:35", f"Opened lmdb {self.database.path}")

    def ignored_fields(self) -> list[str]:
        unread = ("rand_skip", "scale", "mean_file", "crop_size", "mirror", "force_encoded_color")
        unused = [f"data_param.{name}" for name in unread if self.param.HasField(name)]
        return super().ignored_fields() + unused

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        transform = Transform(self.spec.transform_param, self.in_train_phase, self.paths)
        self.reader = BatchReader(self.database, transform, self.param.batch_size)
        shape = self.reader.first_shape()
        glog.say("data_layer.cpp:45", f"output data size: {','.join(map(str, shape))}")
        return [shape, shape[:1]][: len(self.spec.top)]

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        random = None
        if self.reader.transform.draws_per_image:
            # Caffe seeds the transform twice, and the second seed stays.
            random = RandomStream(int(self.stream.raw(2)[1])).state()
        self.stream.raw(1)  # The seed of Caffe's prefetch thread.
        self.batches = Prefetcher(self.reader, self.param.prefetch, Position(b"", random))

    def forward(self) -> list[Tensor]:
        batch = self.batches.take()
        for _ in range(batch.wraps):
            glog.say("data_layer.cpp:73", "Restarting data prefetching from start.")
        return [self.place(top) for top in (batch.images, batch.labels)[: len(self.spec.top)]]

    def state(self) -> SourceState:
        position = self.batches.position
        return SourceState(
            layer=self.spec.name,
            source=self.param.source,
            position=position.key,
            transform=position.random,
        )

    def restore(self, state: SourceState) -> None:
        random = state.transform if state.HasField("transform") else self.batches.position.random
        self.batches.seek(Position(state.position, random))
