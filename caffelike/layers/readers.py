"""Layers that read labelled images ahead of the net: Data, ImageData and WindowData."""

import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffelike import glog, hooks
from caffelike.data import lists
from caffelike.data.batches import DatabaseReader, Position, Reader, shuffled_start
from caffelike.data.database import open_database
from caffelike.data.feeds import Feed, ResidentFeed, StreamedFeed, load_table
from caffelike.data.labels import require_agreement
from caffelike.data.transform import Transform
from caffelike.devices import profile
from caffelike.errors import error_context, require, require_choice
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import LayerState
from caffelike.layers.base import Layer
from caffelike.layers.sources import DataLayer, PortedDataset
from caffelike.lazily import Lazily
from caffelike.randomness.generators import Randomness, TorchStream
from caffelike.randomness.stream import stored_orders

_MOVED_TO_TRANSFORM = ("scale", "mean_file", "crop_size", "mirror")
_PREFETCHED_ON_CPU = 2  # Batches. Caffe's 4 take more memory, and gain nothing.
_MOST_PREFETCHED = 10_000
_BATCHES_BEFORE_RESIDING = 50
_FOR_ENCODED = ("force_color", "force_gray")


class Prefetching(DataLayer):
    top_count = (2, 2)
    opens_data = True
    size_line: str
    reader: Reader
    colour_axes: Tensor | None
    # Files may be rewritten under a run, so they are read at the moments when Caffe reads them.
    reads_files = True

    def configure(self) -> None:
        require(self.param.batch_size > 0, f"{self.blocks[0]}.batch_size must be positive")
        require(
            0 < self.spec.data_param.prefetch <= _MOST_PREFETCHED,
            f"data_param.prefetch must be from 1 to {_MOST_PREFETCHED}",
        )

    def unread(self, block: str, names: tuple[str, ...]) -> list[str]:
        return [f"{block}.{name}" for name in names if getattr(self.spec, block).HasField(name)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.transform = self.make_transform()
        shape = (self.param.batch_size, *self.open())
        glog.say(self.size_line, f"output data size: {','.join(map(str, shape))}")
        return [shape, shape[:1]][: len(self.spec.top)]

    def open(self) -> Shape:
        """Set `reader`, and return the shape of one item."""
        raise NotImplementedError

    def make_transform(self) -> Transform:
        return Transform(self.spec.transform_param, self.in_train_phase, self.paths)

    def find_source(self) -> str:
        with error_context(f"{self.blocks[0]}.source"):
            return self.paths.find(self.param.source)

    def find_images(self, names: Sequence[str], source: str) -> Sequence[str]:
        """Caffe joins root_folder and a name with nothing between."""
        with error_context(source):
            written = Lazily(partial(operator.add, self.param.root_folder), names)
            return self.paths.find_all(written, os.path.dirname(source))

    def stated_shape(self, given: Shape | None) -> Shape | None:
        item = self.stated_item() if given is None else given
        if item is None or len(item) != 3:
            return given
        crop = self.spec.transform_param.crop_size
        return (self.param.batch_size, *((item[0], crop, crop) if crop else item))

    def stated_item(self) -> Shape | None:
        """The shape of an item before cropping, if the settings alone tell it."""
        transform = self.spec.transform_param
        colour = transform.force_color or len(transform.mean_value) == 3
        known = transform.crop_size and (colour or transform.force_gray)
        return (3 if colour else 1, 0, 0) if known else None

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        self.randomness, self._tops = randomness, len(self.spec.top)
        self.register_buffer("colour_axes", None, persistent=False)
        # Caffe seeds the transform twice, and the second seed stays.
        self.stream.raw(1 if self.transform.is_random else 0)
        position = self.first_position()
        if self.transform.is_random:
            position = replace(position, transform=self.stream.spawn(self.share.rank).state())
        self.stream.raw(1)  # The seed of Caffe's prefetch thread.
        self._start = position
        self.batches = self._make_feed()

    def _make_feed(self) -> Feed:
        device = self.placement.device
        block = self.spec.data_param
        is_free = not (
            profile(device).raw_batches or block.HasField("prefetch") or self.reads_files
        )
        depth = _PREFETCHED_ON_CPU if is_free else block.prefetch
        feed = StreamedFeed(self.reader, self.transform, self.share, depth, self._start, device)
        if self.reads_files:
            feed.read_ahead()
        return feed

    batches = cached_property(_make_feed)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the position along, and makes a feed only when it is asked for a batch."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if "batches" in state:
            state["_start"] = state.pop("batches").position
        return state

    def __len__(self) -> int:
        return len(self.reader)

    def item(self, index: int) -> tuple[Array, float]:
        return self.reader.item(index, TorchStream())

    def first_position(self) -> Position:
        return Position()

    def forward(self) -> list[Tensor]:
        images, labels, wraps = self.batches.take()
        for _ in range(wraps):
            glog.say("data_layer.cpp:73", "Restarting data prefetching from start.")
        tops, like = [images, labels][: self._tops], self.placement
        if images.dtype != like.dtype or images.device != like.device:
            tops = [top.to(like) for top in tops]
        if (axes := self.colour_axes) is not None:
            draws = self.randomness.fill_normal(tops[0].new_empty(tops[0].shape[:2]))
            tops[0] += (draws @ axes)[:, :, None, None]
        return tops

    def shift_colours(self, axes: Array) -> None:
        """Add PCA colour noise. Its draws leave Caffe's stream, and so the crops, as they are."""
        self.colour_axes = self.place(axes * np.float32(self.pixel_scale))

    @property
    def pixel_scale(self) -> float:
        return float(self.transform.scale)

    def state_in(self, module: Any) -> LayerState:
        at = self.batches.position
        return LayerState(
            source=self.param.source,
            key=at.key,
            indices=[at.index],
            orders=[] if at.order is None else [at.order.astype("<u4").tobytes()],
            transform=at.transform,
            picker=at.picker,
        )

    def restore_in(self, module: Any, state: LayerState) -> None:
        now, orders = self.batches.position, stored_orders(state)
        self.batches.seek(
            Position(
                state.key,
                state.indices[0] if state.indices else 0,
                orders[0] if orders and now.order is not None else now.order,
                state.transform if state.HasField("transform") else now.transform,
                state.picker if state.HasField("picker") else now.picker,
            )
        )


class Data(Prefetching):
    blocks = ("data_param", "transform_param")
    top_count = (1, 2)
    size_line = "data_layer.cpp:45"
    reads_files = False
    # Whether a small database may be decoded once, and kept on the device.
    keeps_records = True

    def ignored_fields(self) -> list[str]:
        unread = ("rand_skip", *_MOVED_TO_TRANSFORM, "force_encoded_color")
        return super().ignored_fields() + self.unread("data_param", unread)

    def connect(self) -> None:
        backend = self.param.DB.Name(self.param.backend).lower()
        source = self.find_source()
        with error_context("data_param.source"):
            self.database = open_database(source, backend)
        line = "db_lmdb.cpp:35" if backend == "lmdb" else "db_leveldb.cpp:18"
        glog.say(line, f"Opened {backend} {source}")

    def open(self) -> Shape:
        self.reader = reader = self.make_reader()
        if self.transform.colour is not None and not reader.is_encoded:
            glog.warn(f"{self.spec.name}: force_color and force_gray act only on encoded images")
        both = self.spec.transform_param.force_color and self.spec.transform_param.force_gray
        require(
            not (both and reader.is_encoded),
            "transform_param takes force_color or force_gray, not both",
        )
        shape = reader.item_shape()
        for hook in hooks.AFTER_DATABASE_OPENS:
            hook(self)
        return shape

    def forward(self) -> list[Tensor]:
        if isinstance(feed := self.batches, StreamedFeed):
            # The run has now shown that it is not a short one.
            if feed.taken == _BATCHES_BEFORE_RESIDING - 1 and self.keeps_records:
                colour, device = self.transform.colour, self.placement.device
                feed.loading = load_table(self.database, colour, device)
            if feed.table:
                table, size = feed.hand_over(feed.table), self.param.batch_size
                self.batches = ResidentFeed(table, self.transform, size, self.share)
                self.batches.seek(feed.position)
        return super().forward()

    def make_reader(self) -> DatabaseReader:
        return DatabaseReader(self.database, self.transform, self.param.batch_size)

    def record_count(self) -> int:
        return len(self.database)

    def ported(self) -> PortedDataset | None:
        decodes = not hasattr(self, "reader") or getattr(self.reader, "is_encoded", True)
        if self.param.backend == self.param.LMDB:
            return PortedDataset("LMDBDataset", sampling={}, decodes=decodes)
        return PortedDataset("LevelDBDataset", decodes=decodes)


def require_one_label_map(layers: Iterable[Layer]) -> None:
    """The databases of a run must number their classes alike."""
    labelled = [layer for layer in layers if isinstance(layer, Data) and len(layer.spec.top) > 1]
    require_agreement((layer.database.path, layer.spec.top[1]) for layer in labelled)


class ImageData(Prefetching):
    blocks = ("image_data_param", "transform_param", "data_param")
    size_line = "image_data_layer.cpp:90"

    def configure(self) -> None:
        super().configure()
        require(
            bool(self.param.new_height) == bool(self.param.new_width),
            "give image_data_param both new_height and new_width, or neither",
        )

    def ignored_fields(self) -> list[str]:
        unread = self.unread(self.blocks[0], _MOVED_TO_TRANSFORM)
        return super().ignored_fields() + unread + self.unread("transform_param", _FOR_ENCODED)

    def stated_item(self) -> Shape | None:
        param = self.param
        known = param.new_height or self.spec.transform_param.crop_size
        return (3 if param.is_color else 1, param.new_height, param.new_width) if known else None

    def open(self) -> Shape:
        from caffelike.data.image_list import ListReader  # OpenCV takes a while to import.

        transform, source = self.transform, self.find_source()
        glog.say("image_data_layer.cpp:38", f"Opening file {source}")
        names, labels = lists.read_image_list(source, labels_optional=not self.in_train_phase)
        if self.param.shuffle:
            glog.say("image_data_layer.cpp:53", "Shuffling data")
        glog.say("image_data_layer.cpp:63", f"A total of {len(names)} images.")
        self.reader = reader = ListReader(
            self.find_images(names, source), labels, self.param, transform, self.loader()
        )
        return reader.item_shape()

    def loader(self) -> Any:
        from caffelike.data import images

        size = self.param.new_height, self.param.new_width
        return partial(images.read, colour=self.param.is_color, size=size)

    def record_count(self) -> int:
        return len(self)

    def first_position(self) -> Position:
        position = shuffled_start(len(self), self.stream) if self.param.shuffle else Position()
        if self.param.rand_skip:
            skip = int(self.stream.raw(1)[0]) % self.param.rand_skip
            glog.say("image_data_layer.cpp:70", f"Skipping first {skip} data points.")
            require(skip < len(self), f"rand_skip drew {skip}, past the {len(self)} images")
            position = replace(position, index=skip)
        return position

    def ported(self) -> PortedDataset | None:
        param, size = self.param, (self.param.new_height, self.param.new_width)
        return PortedDataset(
            "ImageListDataset",
            {"colour": None if param.is_color else False, "size": size if all(size) else None},
            {"shuffle": param.shuffle, "rand_skip": param.rand_skip},
            listed=lambda source: lists.read_image_list(source, labels_optional=True)[0],
            folder=param.root_folder,
        )


class WindowData(Prefetching):
    blocks = ("window_data_param", "transform_param", "data_param")
    size_line = "window_data_layer.cpp:180"

    def configure(self) -> None:
        super().configure()
        require_choice("window_data_param.crop_mode", self.param.crop_mode, ("warp", "square"))
        require(0 <= self.param.fg_fraction <= 1, "window_data_param.fg_fraction must be 0 to 1")
        require(
            self.spec.transform_param.crop_size > 2 * self.param.context_pad,
            "transform_param.crop_size must be set, and exceed twice the context_pad",
        )

    def ignored_fields(self) -> list[str]:
        unread = self.unread(self.blocks[0], _MOVED_TO_TRANSFORM[1:])
        unread += self.unread("transform_param", ("scale", *_FOR_ENCODED))
        return super().ignored_fields() + unread

    def stated_item(self) -> Shape | None:
        return 3, 0, 0

    @property
    def pixel_scale(self) -> float:
        return float(self.param.scale)

    def open(self) -> Shape:
        from caffelike.data import windows

        transform, source, param = self.transform, self.find_source(), self.param
        file = windows.read_window_file(source, param)
        files = self.find_images(file.names, source)
        glog.say("window_data_layer.cpp:157", f"Number of images: {len(files)}")
        labels = np.concatenate([file.background[:, 1], file.foreground[:, 1]])
        for label, total in zip(*np.unique(labels, return_counts=True), strict=True):
            glog.say("window_data_layer.cpp:161", f"class {label} has {total} samples")
        glog.say("window_data_layer.cpp:165", f"Amount of context padding: {param.context_pad}")
        glog.say("window_data_layer.cpp:168", f"Crop mode: {param.crop_mode}")
        self.reader = windows.WindowReader(file, files, param, transform)
        return 3, transform.crop, transform.crop

    def first_position(self) -> Position:
        return Position(picker=self.stream.spawn(self.share.rank).state())
