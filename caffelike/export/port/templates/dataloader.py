"""A port's dataloader.py: Caffe's data layers as torch data sets."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import h5py
import lmdb
import numpy as np
import torch
from google.protobuf import descriptor_pb2, message_factory
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from caffelike.data import Image, images, lists
from caffelike.data.leveldb.reader import LevelDB
from caffelike.data.transform import ImageTransform
from caffelike.formats.blobs import Array

Batches = Iterator[Sequence[Tensor]]
# An image of (channels, height, width), in BGR order, and its label.
Example = tuple[Image, np.float32 | Array]
Reader = Callable[[Any], Example]


def warn(text: str) -> None:
    print(text, file=sys.stderr)


def message_class(name: str, **fields: tuple[int, str]) -> Any:
    """A message of caffe.proto, from the number and the type of each field that is read."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto")
    message = file.message_type.add(name=name)
    for field, (number, kind) in fields.items():
        label, kind = kind.upper().split()
        described: dict[str, Any] = {"label": f"LABEL_{label}", "type": f"TYPE_{kind}"}
        message.field.add(name=field, number=number, **described)
    return message_factory.GetMessages([file])[name]


Datum = message_class(
    "Datum",
    channels=(1, "optional int32"),
    height=(2, "optional int32"),
    width=(3, "optional int32"),
    data=(4, "optional bytes"),
    label=(5, "optional int32"),
    float_data=(6, "repeated float"),
    encoded=(7, "optional bool"),
)
BlobProto = message_class("BlobProto", data=(5, "repeated float"), wide=(8, "repeated double"))


@cache
def load_tensor(path: Path) -> Tensor:
    return torch.from_numpy(np.load(path))


def read_blob(path: Path) -> Array:
    """The values of a .binaryproto file, flat."""
    blob = BlobProto.FromString(path.read_bytes())
    return np.array(blob.wide or blob.data, np.float32)


class DataTransformer(ImageTransform):
    """For one image at a time, with random draws of its own."""

    @cached_property
    def generator(self) -> np.random.Generator:
        return np.random.default_rng(random.getrandbits(63))

    def __call__(self, image: Image) -> Image:
        if self.mean_image is not None:
            self.mean_image = self.mean_image.reshape(image.shape)
        draws = self.generator.integers(2**32, size=(1, self.draws_per_image))
        return self.apply([image], draws).squeeze(0)


def unpack_datum(datum: Any) -> Example:
    pixels = np.frombuffer(datum.data, np.uint8) if datum.data else np.array(datum.float_data)
    return pixels.reshape(datum.channels, datum.height, datum.width), np.float32(datum.label)


def decode_datum(datum: Any, colour: bool | None = None) -> Example:
    """For a database whose records may hold image files."""
    if not datum.encoded:
        return unpack_datum(datum)
    return images.decode(datum.data, colour, "a record"), np.float32(datum.label)


def float_labels(datum: Any, read: Reader = unpack_datum) -> Example:
    """PoseNet's Caffe takes `float_data` as the label."""
    image, label = read(datum)
    values = np.array(datum.float_data, np.float32).reshape(-1, 1, 1)
    return image, values if len(values) else label


@cache
def open_lmdb(path: Path) -> Any:
    """Cached, because a process may open a database only once."""
    return lmdb.open(bytes(path / "data.mdb"), subdir=False, readonly=True, lock=False)


class LMDBDataset(Dataset[Example]):
    def __init__(
        self, source: Path, transform: DataTransformer, read: Reader = unpack_datum
    ) -> None:
        self.source, self.transform, self.read = source.resolve(), transform, read
        with open_lmdb(self.source).begin() as transaction:
            self.keys = list(transaction.cursor().iternext(values=False))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Example:
        with open_lmdb(self.source).begin() as transaction:
            image, label = self.read(Datum.FromString(transaction.get(self.keys[index])))
        return self.transform(image), label


class LevelDBDataset(IterableDataset[Example]):
    """Endless, in the order of the keys."""

    def __init__(
        self, source: Path, transform: DataTransformer, read: Reader = unpack_datum
    ) -> None:
        self.source, self.transform, self.read = source, transform, read

    def __iter__(self) -> Iterator[Example]:
        database, key = LevelDB(str(self.source)), b""
        while True:
            [(_, content)], key, _ = database.read(key, 1, rank=0, ranks=1)
            image, label = self.read(Datum.FromString(content))
            yield self.transform(image), label


def locate(names: Iterable[str], root: Path, prefix: str, written_prefix: str) -> list[str]:
    """`prefix` replaces each name's `written_prefix`."""
    stems = (name.replace("\\", "/").removeprefix(written_prefix) for name in names)
    return [str(root / (prefix + stem)) for stem in stems]


class ImageListDataset(Dataset[Example]):
    """From lines of a file name and a label."""

    def __init__(
        self,
        source: Path,
        transform: DataTransformer,
        root: Path,
        prefix: str = "",
        written_prefix: str = "",
        colour: bool = True,
        size: tuple[int, int] = (0, 0),
    ) -> None:
        names, self.labels = lists.read_image_list(str(source), labels_optional=True)
        self.files = locate(names, root, prefix, written_prefix)
        self.transform, self.colour, self.size = transform, colour, size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Example:
        image = images.read(self.files[index], self.colour, self.size)
        return self.transform(image), np.float32(self.labels[index])


class HDF5Dataset(IterableDataset[list[Array]]):
    """Endless rows of the files that `source` lists, one of which is in memory at a time."""

    def __init__(
        self,
        source: Path,
        root: Path,
        datasets: Sequence[str],
        prefix: str = "",
        written_prefix: str = "",
        shuffle: bool = False,
    ) -> None:
        self.files = locate(lists.read_text(str(source)).split(), root, prefix, written_prefix)
        self.datasets, self.shuffle = datasets, shuffle

    def __iter__(self) -> Iterator[list[Array]]:
        generator, held = np.random.default_rng(torch.initial_seed()), None
        in_turn: Callable[[int], Any] = generator.permutation if self.shuffle else range
        while True:
            for path in (self.files[index] for index in in_turn(len(self.files))):
                if path != held:
                    with h5py.File(held := path, locking=False) as file:
                        arrays = [np.asarray(file[key], np.float32) for key in self.datasets]
                    if not len(arrays[0]):
                        raise ValueError(f"{path} holds no rows")
                for row in in_turn(len(arrays[0])):
                    yield [array[row] for array in arrays]


class EndlessSampler(Sampler[int]):
    """Goes round and round, so that a batch can span two epochs, as in Caffe."""

    def __init__(self, length: int, shuffle: bool = False, rand_skip: int = 0) -> None:
        if not length:
            raise ValueError("the data set is empty")
        self.length, self.shuffle, self.rand_skip = length, shuffle, rand_skip

    def __iter__(self) -> Iterator[int]:
        draws, order = random.Random(torch.initial_seed()), list(range(self.length))
        start = draws.randrange(self.rand_skip or 1)
        while True:
            if self.shuffle:
                draws.shuffle(order)
            yield from order[start:]
            start = 0


def prefetched(loader: DataLoader[Any]) -> Batches:
    """A thread reads each batch while the one before is in use."""
    batches = iter(loader)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches)
        while True:
            batch, coming = coming.result(), reader.submit(next, batches)
            yield batch


def without_labels(batches: Batches) -> Batches:
    return (batch[:1] for batch in batches)


def filled_batches(*tops: tuple[Sequence[int], Callable[[Tensor], object]]) -> Batches:
    """Each top is a shape, and a function that fills a tensor."""
    while True:
        batch = [torch.empty(shape) for shape, _ in tops]
        for tensor, (_, fill) in zip(batch, tops, strict=True):
            fill(tensor)
        yield batch


def joined_batches(*sources: Batches) -> Batches:
    while True:
        yield [tensor for source in sources for tensor in next(source)]
