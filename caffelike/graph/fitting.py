"""The shapes of a net's inputs, as far as its weights tell them."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from caffelike.data.preprocessing import image_feed
from caffelike.errors import InputError
from caffelike.formats import binary, blobs
from caffelike.formats.blobs import Shape, StoredLayer, describe
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TEST, LayerParameter, NetParameter
from caffelike.layers.base import LAYER_TYPES, Layer, layer_class
from caffelike.paths import Paths

_SIDES = range(1, 2049)
# The least multiple of this that fits stands in for the size of a net that takes any.
_NOMINAL_SIDE = 64
_MNIST_SIDE = 28


class FittedShape(NamedTuple):
    shape: Shape
    # The sides of all square images that fit, if the layer's settings tell no size.
    sides: range = range(0)

    @property
    def takes_any_size(self) -> bool:
        return _SIDES[-1] in self.sides

    def is_record(self, given: Shape) -> bool:
        """Whether a shape lacks the batch axis. An InnerProduct shows only an image's count."""
        is_flattened = len(given) == 3 and self.shape[1:] == (math.prod(given),)
        return is_flattened or len(given) == len(self.shape) - 1

    @property
    def choice(self) -> str:
        sides = str(self.sides[0])
        if len(self.sides) > 1:
            sides += " or more" if self.takes_any_size else f" to {self.sides[-1]}"
        return f"the weights fit square images of side {sides}"

    @property
    def warning(self) -> str | None:
        if not self.sides:
            return None
        return f"{self.choice}; taking {describe(self.shape[2:])}, unless --shape says otherwise"


def fit_inputs(
    net: NetParameter, model: Sequence[StoredLayer], paths: Paths
) -> dict[str, FittedShape]:
    """For the tops of the layers that do not state their shapes."""
    layers = list(_configured(net, paths))
    fitted = {}
    for spec in filter(_lacks_shapes, net.layer):
        for top in spec.top:
            if shape := _Search(layers, model, spec, top).best(_stated_size(spec, paths)):
                fitted[top] = shape
    return fitted


def weights_fit(net: NetParameter, model: Sequence[StoredLayer], paths: Paths, size: Shape) -> bool:
    """Whether the weights fit the images that the net states, or else any of `size`, or squares."""
    feed = image_feed(net.layer)
    if feed is None:
        return True
    search = _Search(list(_configured(net, paths)), model, feed, feed.top[0])
    if feed.input_param.shape:
        return not search.misfit(tuple(feed.input_param.shape[0].dim))
    return search.best(size or _stated_size(feed, paths)) is not None


def joins_batches(spec: LayerParameter) -> bool:
    return kind_of(spec).joins and 0 in (spec.concat_param.axis, spec.concat_param.concat_dim)


def _lacks_shapes(spec: LayerParameter) -> bool:
    if spec.bottom or kind_of(spec).is_input:
        return not (spec.bottom or spec.input_param.shape)
    known = LAYER_TYPES.get(spec.type)
    return known is None or known.needs_user_code or getattr(known, "opens_data", False)


def _stated_size(spec: LayerParameter, paths: Paths) -> Shape:
    """The height and width, or zeros."""
    transform, listed = spec.transform_param, spec.image_data_param
    if transform.crop_size:
        return transform.crop_size, transform.crop_size
    if transform.mean_file:
        with suppress(InputError):
            return (0, 0, *binary.read_array(paths.find(transform.mean_file)).shape)[-2:]
    return listed.new_height, listed.new_width


def _configured(net: NetParameter, paths: Paths) -> Iterator[Layer]:
    """Those that can be made without running users' code. Building the net reports the others."""
    for spec in net.layer:
        try:
            layer = layer_class(spec)(spec, TEST, paths)
            if not layer.needs_user_code:
                layer.configure()
                yield layer
        except InputError:
            continue


class _Search:
    def __init__(
        self, layers: list[Layer], model: Sequence[StoredLayer], source: LayerParameter, top: str
    ) -> None:
        self._layers, self._source, self._top = layers, source, top
        self._stored = {layer.name: layer for layer in model if layer.blobs}
        sizes = (getattr(block, "batch_size", 0) for _, block in source.ListFields())
        self._batch = max(1, *sizes)

    def best(self, size: Shape) -> FittedShape | None:
        spec = self._source
        first = next((each for each in self._reached() if each.spec.name in self._stored), None)
        if first is None or not (weight := self._stored[first.spec.name].blobs[0]):
            return None
        if first.spec.type == "InnerProduct" and not kind_of(spec).transforms:
            flat = (self._batch, weight.values.size // first.param.num_output)
            return None if self.misfit(flat) else FittedShape(flat)
        taken = (*weight.shape, 1, 1)[1] * first.spec.convolution_param.group
        for channels in dict.fromkeys((1, 3, taken, 2 * taken, weight.values.size)):
            if not all(size):
                if square := self._square(channels):
                    return square
            elif not self.misfit(shape := (self._batch, channels, *size)):
                return FittedShape(shape)
        return None

    def _reached(self) -> Iterator[Layer]:
        names = {self._top}
        for layer in self._layers:
            if names.intersection(layer.spec.bottom):
                names.update(layer.spec.top)
                yield layer

    def _square(self, channels: int) -> FittedShape | None:
        def misfit(side: int) -> int:
            return self.misfit((self._batch, channels, side, side), forcing_joins=True)

        low = bisect_left(_SIDES, 0, key=misfit)
        sides = _SIDES[low : bisect_left(_SIDES, 1, low, key=misfit)]
        # People choose round sizes, such as 32 of 32 to 39, and small grey images are MNIST's.
        roundest = _NOMINAL_SIDE if _SIDES[-1] in sides else len(_SIDES)
        usual = _MNIST_SIDE if channels == 1 and _SIDES[-1] not in sides else None
        for side in sorted(sides, key=lambda side: (side != usual, -math.gcd(side, roundest))):
            if not self.misfit(shape := (self._batch, channels, side, side)):
                return FittedShape(shape, sides)
        return None

    def misfit(self, shape: Shape, *, forcing_joins: bool = False) -> int:
        """-1 if an input of this shape is too small for the weights, 1 if too large, or else 0.

        Branches have equal sizes where they join only for some inputs, which would mislead a
        bisection. `forcing_joins` treats those sizes as equal.
        """
        shapes, has_weights = {self._top: shape}, False
        for layer in self._layers:
            spec = layer.spec
            bottoms = [shapes[name] for name in spec.bottom if name in shapes]
            least = 1 if joins_batches(spec) else max(1, len(spec.bottom))
            if len(bottoms) < least or kind_of(spec).is_loss:
                continue
            if forcing_joins and kind_of(spec).joins:
                bottoms = [(*each[:2], *bottoms[0][2:]) for each in bottoms]
            try:
                layer.declared = layer.declare(*bottoms)
                tops = layer.top_shapes(*bottoms)
            except (InputError, TypeError):  # The latter for a wrong number of bottoms.
                return -1
            if not all(min(top, default=1) > 0 for top in tops):
                return -1
            shapes.update(zip(spec.top, tops, strict=False))
            if spec.name not in self._stored:
                continue
            held = layer.arrange_stored(self._stored[spec.name].blobs)
            for blob, values in zip(layer.declared, held, strict=False):
                has_weights = True
                if values and not blobs.fits(values, blob.shape):
                    return 1 if math.prod(blob.shape) > values.values.size else -1
        return 0 if has_weights else -1
