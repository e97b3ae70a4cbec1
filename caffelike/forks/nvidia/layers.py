"""Data and ImageData with NVCaffe's and Intel's shuffling and resizing."""

from typing import Any

from caffelike.data import Record
from caffelike.data.batches import DatabaseReader, Epochs, Position, shuffled_start
from caffelike.data.database import Database
from caffelike.data.transform import Transform
from caffelike.errors import require
from caffelike.formats.dialect import added_fields
from caffelike.formats.schema import LayerParameter
from caffelike.layers.base import register_variant
from caffelike.layers.readers import Data, ImageData, Prefetching
from caffelike.layers.sources import Source

_DEEPLABS = {"scale_factors", "crop_height", "crop_width"}
_NO_RESIZING = {"allow_upscale", "interpolation_algo_down", "interpolation_algo_up"}


def _resizes(spec: LayerParameter) -> bool:
    return bool(set(added_fields(spec.transform_param)) - _NO_RESIZING)


class Resizing(Prefetching):
    # A port neither resizes images nor shuffles a database.
    ported: Any = Source.ported

    def configure(self) -> None:
        super().configure()
        names = ", ".join(sorted(_DEEPLABS.intersection(added_fields(self.spec.transform_param))))
        require(not names, f"{self.spec.type} does not support {names}")

    def make_transform(self) -> Transform:
        if not _resizes(self.spec):
            return super().make_transform()
        from caffelike.forks.nvidia.resizing import ResizingTransform  # It imports OpenCV.

        return ResizingTransform(self.spec.transform_param, self.in_train_phase, self.paths)


@register_variant("ImageData", _resizes)
class ForkImageData(Resizing, ImageData):
    pass


@register_variant("Data", lambda spec: _resizes(spec) or spec.data_param.shuffle)
class ForkData(Resizing, Data):
    keeps_records = False

    def make_reader(self) -> DatabaseReader:
        kind = _ShuffledReader if self.param.shuffle else DatabaseReader
        return kind(self.database, self.transform, self.param.batch_size)

    def first_position(self) -> Position:
        return shuffled_start(len(self.database), self.stream) if self.param.shuffle else Position()


class _ShuffledReader(DatabaseReader):
    """Holds all keys in memory, and goes through them in a new order each time."""

    def __init__(self, database: Database, transform: Transform, size: int) -> None:
        super().__init__(database, transform, size)
        self._epochs = Epochs(len(self), shuffles=True)

    def seek(self, position: Position) -> None:
        self._epochs.seek(position)
        super().seek(position)

    def take(self) -> tuple[list[Record], Position, int]:
        chosen = self._epochs.take(self.size, self.share)
        return [self.database[index] for index in chosen], self._epochs.position, 0
