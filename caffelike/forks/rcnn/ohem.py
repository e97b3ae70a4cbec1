"""R-FCN's online hard example mining."""

from caffelike.errors import require
from caffelike.forks.rcnn.nn import hardest_regions, smooth_l1_losses, softmax_losses
from caffelike.formats.blobs import Shape
from caffelike.layers.base import Layer, four_axes
from caffelike.layers.classifying import SoftmaxWithLoss
from caffelike.layers.losses import normalization_of
from caffelike.layers.op import Op


class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """A third top has each label's own loss."""

    top_count = (1, 3)

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        return super().top_shapes(scores, labels) + ([labels] if len(self.spec.top) == 3 else [])

    def lower(self, *bottoms: Shape) -> Op:
        op = super().lower(*bottoms)
        if len(self.spec.top) < 3:
            return op
        del op.kwargs["with_probabilities"]
        return Op(softmax_losses, **op.kwargs)


class SmoothL1LossOHEM(Layer):
    """A third bottom weighs the differences. A second top has each region's own loss."""

    blocks = ("loss_param",)
    gradient_note = "its gradient leaves out the weights' factor, and only the loss passes one"
    bottom_count, top_count = (2, 3), (1, 2)

    def configure(self) -> None:
        param = self.param
        require(not param.weight_by_label_freqs, "it does not support weight_by_label_freqs")
        is_fixed = param.normalization == param.PRE_FIXED
        self.divisor = param.pre_fixed_normalizer if is_fixed else normalization_of(param, "VALID")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(len(set(map(four_axes, bottoms))) == 1, "the bottoms' shapes differ")
        items, _, *sizes = four_axes(bottoms[0])
        return [(), (items, 1, *sizes)][: max(1, len(self.spec.top))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(smooth_l1_losses, normalization=self.divisor, with_terms=len(self.spec.top) == 2)


class BoxAnnotatorOHEM(Layer):
    """Of regions, losses, labels and box weights, it keeps the last two where the loss is high."""

    bottom_count, top_count = (4, 4), (2, 2)
    chooses = True
    positive_fields = ("roi_per_img",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        regions, losses, labels, weights = map(four_axes, bottoms)
        each = (weights[0], 1, *weights[2:])
        fits = losses == labels == each and regions == (each[0], 5, *each[2:])
        require(fits, "it takes regions of five values, each with a loss, a label and box weights")
        return [each, weights]

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        return Op(hardest_regions, most=param.roi_per_img, ignore_label=param.ignore_label)
