"""Batches from a list of image files, as the ImageData layer makes them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from caffelike.data import Image
from caffelike.data.batches import Allocator, Batch, Collator, Epochs, Position, Share, in_parallel
from caffelike.data.transform import Transform
from caffelike.errors import error_context
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import ImageDataParameter
from caffelike.randomness.stream import RandomStream

_MOST_KEPT_BYTES, _BYTES_PER_ENTRY = 1 << 28, 512


class ListReader:
    def __init__(
        self,
        files: Sequence[str],
        labels: Sequence[int],
        param: ImageDataParameter,
        transform: Transform,
        load: Callable[..., Image],
    ) -> None:
        """`load` takes a file, and its `content` if that has been read."""
        self.files, self._labels = files, np.array(labels, np.float32)
        self._size, self._epochs = param.batch_size, Epochs(len(files), param.shuffle)
        self._load = load
        self._collator = Collator(transform)
        # By line of the list: the hash of the file's content, and its image.
        self._kept: dict[int, tuple[int, Image]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kept": {}}

    def item_shape(self) -> Shape:
        return self._collator.shape([self._load(self.files[0])], self.files.__getitem__)

    def prepare(self, share: Share, allocate_raw: Allocator | None) -> None:
        self._share, self._collator.allocate_raw = share, allocate_raw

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
        loaded, labels = in_parallel(self._load_once, chosen), self._labels[chosen]
        position = self._epochs.position
        return self._collator(loaded, labels, lambda at: self.files[chosen[at]], position)

    def _load_once(self, index: int) -> Image:
        """A short list is decoded once. Its files are still read, since they may be rewritten."""
        with error_context(file := self.files[index]):
            content = Path(file).read_bytes()
        kept = self._kept.get(index)
        if kept and kept[0] == hash(content):
            return kept[1]
        image = self._load(file, content=content)
        if (image.nbytes + _BYTES_PER_ENTRY) * len(self) <= _MOST_KEPT_BYTES:
            self._kept[index] = hash(content), image
        return image
