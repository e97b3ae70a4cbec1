"""Augmented batches: of AnnotatedDatum records, and of any reader's images without boxes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from caffelike import glog
from caffelike.data import Image, Record
from caffelike.data.batches import Batch, DatabaseReader, Position, in_parallel
from caffelike.data.database import Database
from caffelike.data.transform import Transform
from caffelike.errors import error_context, require
from caffelike.forks.ssd.data import effects, records
from caffelike.forks.ssd.data.augmentation import Augmentation, Plan
from caffelike.forks.ssd.data.draws import Draws
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import copy_of
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream

_MOST_WARNINGS = 20


class AnnotatedReader(DatabaseReader):
    """Its `transform` only takes off the mean values and scales."""

    def __init__(
        self, database: Database, transform: Transform, size: int, augmentation: Augmentation
    ) -> None:
        super().__init__(database, transform, size)
        self._augmentation = augmentation
        self._draws, self._placing = Draws(RandomStream(0)), Draws(RandomStream(0))
        self._warned: set[str] = set()
        # What the net's layers ask of the labels.
        self.classes: list[records.Classes] = []
        first = self._annotated(self._first)
        self.is_encoded, self.has_boxes = first.is_encoded, first.objects is not None
        self._first_count = 0 if first.objects is None else len(first.objects)

    def item_shape(self) -> Shape:
        return self._alone(self._first, RandomStream(0))[0].shape

    def label_shape(self) -> Shape:
        return (1, 1, max(1, self._first_count), 8) if self.has_boxes else (self.size, 1, 1, 1)

    def seek(self, position: Position) -> None:
        self._key = position.key
        self._draws.restore(position.picker)
        self._placing.restore(position.transform)

    def read(self) -> Callable[[], Batch]:
        taken, position, wraps = self.take()
        decoded = in_parallel(self._annotated, taken)
        plans = [self._plan(record, self._draws, self._placing) for record in decoded]
        following = replace(position, picker=self._draws.state(), transform=self._placing.state())

        def finish() -> Batch:
            images, labels = in_parallel(Plan.run, plans), self._labels(plans)
            batch = self._collator(images, labels, lambda at: decoded[at].name, position, wraps)
            return replace(batch, following=following)

        return finish

    def item(self, index: int, stream: RandomStream) -> tuple[Array, Any]:
        """The label has a row for each object, as in a batch."""
        image, plan = self._alone(self.database[index], stream)
        return image, self._labels([plan])[0, 0]

    def _alone(self, record: Record, stream: RandomStream) -> tuple[Array, Plan]:
        draws = Draws(stream.spawn())
        plan = self._plan(self._annotated(record), draws, draws)
        return self._collator.one(plan.run(), plan.record.name, stream), plan

    def _annotated(self, record: Record) -> records.Annotated:
        return records.decode(record, self.database.path, self._collator.transform.colour)

    def _plan(self, record: records.Annotated, draws: Draws, placing: Draws) -> Plan:
        with error_context(record.name):
            self._collator.transform.check_mean_values(record.image.shape)  # Expansion needs them.
            if record.objects is not None:
                self._check(record.name, record.objects)
            else:
                require(not self.has_boxes, "it has a class and no boxes, unlike the first record")
            return self._augmentation.plan(record, draws, placing)

    def _check(self, name: str, objects: Array) -> None:
        for classes in self.classes:
            classes.check(objects)
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            for problem in records.lost_boxes(objects[:, records.BOX]):
                self._warned.add(name)
                glog.warn(f"{name}: {problem}; as in the fork, it is left out")
            if len(self._warned) == _MOST_WARNINGS:
                glog.warn(f"{self.database.path}: further records with such boxes are not named")

    def _labels(self, plans: Sequence[Plan]) -> Array:
        """Each object's row begins with its item. Without any, there is one row of -1."""
        if not self.has_boxes:
            return np.array([plan.record.label for plan in plans], np.float32).reshape(-1, 1, 1, 1)
        rows = np.concatenate([np.insert(plan.objects, 0, at, 1) for at, plan in enumerate(plans)])
        return (rows if len(rows) else np.full((1, 8), -1, np.float32))[None, None]


class LastTransform(Transform):
    """The mean values and the scale. The mean image is handed over to the augmentation."""

    def __init__(self, augmentation: Augmentation, paths: Paths) -> None:
        param = copy_of(augmentation.param)
        param.crop_size, param.mirror = 0, False
        super().__init__(param, False, paths)
        augmentation.mean_image, self.mean_image = self.mean_image, None


class WholeTransform(LastTransform):
    """For images without boxes, by the fork's formulas but with draws of our own."""

    is_plain = False

    def __init__(self, augmentation: Augmentation, paths: Paths) -> None:
        super().__init__(augmentation, paths)
        self._augmentation, self.is_random = augmentation, True

    def output_shape(self, shape: Shape) -> Shape:
        param, crop, size = self._augmentation.param, self._augmentation.crop, (shape[1], shape[2])
        if param.HasField("resize_param"):
            size = effects.resized_size(size, param.resize_param)
        return super().output_shape((shape[0], *(crop if all(crop) else size)))

    def __call__(self, images: Sequence[Image], stream: RandomStream, /) -> Array:
        draws = Draws(stream.spawn())
        plans = [Plan.of(records.Annotated("an image", image, True, None, 0)) for image in images]
        for plan in plans:
            self._augmentation.fit(plan, draws, draws)
        return super().__call__(in_parallel(Plan.run, plans), stream)
