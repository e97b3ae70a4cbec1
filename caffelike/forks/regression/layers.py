"""A Euclidean loss whose third bottom holds weights."""

import math

from caffelike.errors import require
from caffelike.forks.regression.nn import weighted_euclidean_loss
from caffelike.formats.blobs import Shape
from caffelike.layers.losses import Comparing
from caffelike.layers.op import Op


class WeightedEuclideanLoss(Comparing):
    bottom_count = (3, 3)
    gradient_count = 2

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        # Other forks give this name to losses with a weight for each item, or with a matrix.
        require(math.prod(bottoms[2]) == math.prod(bottoms[0]), "it takes a weight for each value")
        return super().top_shapes(*bottoms)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(weighted_euclidean_loss)
