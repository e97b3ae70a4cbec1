"""Batches from a list of image files, as the ImageData layer makes them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from caffelike.data import images
from caffelike.data.batches import Batch, Collator, Position, in_parallel
from caffelike.data.epochs import Epochs
from caffelike.data.transform import Transform
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import ImageDataParameter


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

    def seek(self, position: Position) -> None:
        self._epochs.seek(position)
        self._collator.restore(position.transform)

    def read(self) -> Batch:
        chosen = self._epochs.take(self._size)
        files = [self.files[index] for index in chosen]
        pixels = self._collator(in_parallel(self._load, files), files.__getitem__)
        following = replace(self._epochs.position, transform=self._collator.state())
        return Batch(pixels, self._labels[chosen], following)
