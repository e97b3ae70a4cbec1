"""Batches from a list of image files, as the ImageData layer makes them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from caffelike.data import images
from caffelike.data.batches import Batch, Collator, Position, Share, in_parallel
from caffelike.data.epochs import Epochs
from caffelike.data.transform import Transform
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import ImageDataParameter
from caffelike.randomness.stream import RandomStream


class ListReader:
    def __init__(
        self,
        files: Sequence[str],
        labels: Sequence[int],
        param: ImageDataParameter,
        transform: Transform,
    ) -> None:
        self.files, self._labels = files, np.array(labels, np.float32)
        self._size, self._epochs = param.batch_size, Epochs(len(files), param.shuffle)
        size = param.new_height, param.new_width
        self._load = partial(images.read, colour=param.is_color, size=size)
        self._collator = Collator(transform)

    def item_shape(self) -> Shape:
        return self._collator.shape([self._load(self.files[0])], self.files.__getitem__)

    def prepare(self, share: Share, *, leaves_raw: bool) -> None:
        self._share, self._collator.leaves_raw = share, leaves_raw

    def seek(self, position: Position) -> None:
        self._epochs.seek(position)
        self._collator.restore(position.transform)

    def __len__(self) -> int:
        return len(self.files)

    def item(self, index: int, stream: RandomStream) -> tuple[Array, float]:
        file = self.files[index]
        return self._collator.one(self._load(file), file, stream), self._labels[index]

    def read(self) -> Batch:
        chosen = self._epochs.take(self._size, self._share)
        files = [self.files[index] for index in chosen]
        loaded = in_parallel(self._load, files)
        return self._collator(
            loaded, self._labels[chosen], files.__getitem__, self._epochs.position
        )
