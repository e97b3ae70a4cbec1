"""The augmentation as the readers of labelled images know it."""

from collections.abc import Sequence

from caffelike.data import Image
from caffelike.data.batches import in_parallel
from caffelike.data.transform import Transform
from caffelike.forks.ssd.data import effects
from caffelike.forks.ssd.data.augmentation import Augmentation, Plan
from caffelike.forks.ssd.data.draws import Draws
from caffelike.forks.ssd.data.records import Annotated
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import copy_of
from caffelike.paths import Paths
from caffelike.randomness.stream import RandomStream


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
        plans = [Plan.of(Annotated("an image", image, True, None, 0)) for image in images]
        for plan in plans:
            self._augmentation.fit(plan, draws, draws)
        return super().__call__(in_parallel(Plan.run, plans), stream)
