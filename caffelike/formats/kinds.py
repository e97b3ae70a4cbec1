"""What is known of a layer type without running it. Other code asks this, not the type."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from caffelike.formats.schema import LayerParameter


@dataclass(frozen=True)
class Kind:
    # Its first top has a loss_weight of 1, unless the net gives another.
    is_loss: bool = False
    # It only scores a prediction, as Accuracy does.
    is_metric: bool = False
    # It only writes its bottoms to a file, or drops them.
    is_sink: bool = False
    # It is a sink that writes nothing.
    discards: bool = False
    # How many of the first bottoms of a loss may be the net's predictions.
    predictions: int = 1
    # Data enters the net through it.
    is_data: bool = False
    # Its tops are what the caller gives.
    is_input: bool = False
    # Its tops come from fillers.
    is_dummy: bool = False
    # It has no data of its own, so a caller must feed it.
    is_fed: bool = False
    # Its tops are its bottom under other names.
    is_split: bool = False
    # It makes one top of bottoms that have the same height and width.
    joins: bool = False
    # It drops random values in training, and otherwise passes its bottom on.
    drops: bool = False
    # The function with which it turns the scores in its first bottom into probabilities.
    squash: Literal["", "softmax", "sigmoid"] = ""
    has_weights: bool = False
    # Its blobs are statistics, which the forward pass keeps up and no solver changes.
    has_statistics: bool = False
    # The block that has its `source`, `batch_size` or `weight_filler`.
    block: str = ""
    # What its `source` names.
    source: Literal["", "database", "images", "image pairs", "windows", "hdf5 files", "blob"] = ""
    # It applies its transform_param.
    transforms: bool = False
    # Of the blocks that several types have, those in which it honours the forks' fields.
    fork_blocks: tuple[str, ...] = ()
    # A sweep over fillers replaces its weight_filler.
    is_filled: bool = False
    # A class of the user's runs it, and takes whatever fields its layer has.
    is_plugin: bool = False
    # A function of the user's takes those fields of its layer that the schema lacks.
    is_extended: bool = False
    # If not, the other facts are guessed from the layer.
    is_known: bool = True

    @property
    def ends_net(self) -> bool:
        """Whether it takes a prediction, and so is no part of a deploy net."""
        return self.is_loss or self.is_metric or self.is_sink


PLAIN, LEARNED = Kind(), Kind(has_weights=True)
LOSS, METRIC, SINK = Kind(is_loss=True), Kind(is_metric=True), Kind(is_sink=True)
CONVOLUTION = Kind(has_weights=True, block="convolution_param", is_filled=True)
DATA = Kind(is_data=True, block="data_param", source="database", transforms=True)
IMAGE_DATA = replace(DATA, block="image_data_param", source="images")

KINDS: dict[str, Kind] = {}
_BUILT_IN: dict[str, Kind] = {}


def declare(kind: Kind, types: str) -> None:
    """Record the kind of one or more types, whose names are separated by spaces."""
    for name in types.split():
        KINDS[name] = _BUILT_IN[name] = kind


def declare_plugin(name: str, *, is_data: bool, is_loss: bool | None) -> None:
    """A plug-in inherits the other facts from the type that it replaces."""
    old = _BUILT_IN.get(name, PLAIN)
    is_loss = old.is_loss if is_loss is None else is_loss
    # A plug-in that is named like a loss, but is not registered as one, only scores.
    ends_net = (_BUILT_IN.get(name) or _guessed(name, has_bottoms=not is_data)).ends_net
    KINDS[name] = replace(
        old,
        is_loss=is_loss,
        is_metric=ends_net and not is_loss,
        is_data=is_data,
        has_weights=not is_data,
        is_plugin=True,
    )


def _guessed(name: str, *, has_bottoms: bool) -> Kind:
    return Kind(
        is_loss=has_bottoms and "loss" in name.lower(),
        is_metric=has_bottoms and name.endswith("Accuracy"),
        is_known=False,
    )


declare(
    PLAIN,
    """AbsVal ArgMax BatchReindex BNLL Clip Crop ELU Exp Filter Flatten Log
    LRN LSTMUnit MVN Pooling Power Reduction ReLU Reshape Slice SPP Swish TanH
    Threshold Tile""",
)
declare(Kind(joins=True), "Concat Eltwise")
declare(replace(LEARNED, has_statistics=True), "BatchNorm")
declare(LEARNED, "Bias Embed Im2col LSTM Parameter PReLU Python RNN Scale")
declare(CONVOLUTION, "Convolution Deconvolution")
declare(replace(CONVOLUTION, block="inner_product_param"), "InnerProduct")
declare(LOSS, "HingeLoss MultinomialLogisticLoss")
declare(replace(LOSS, squash="softmax", fork_blocks=("loss_param",)), "SoftmaxWithLoss")
declare(replace(LOSS, squash="sigmoid", predictions=2), "SigmoidCrossEntropyLoss")
declare(replace(LOSS, predictions=2), "ContrastiveLoss EuclideanLoss")
declare(replace(LOSS, block="infogain_loss_param", source="blob"), "InfogainLoss")
declare(METRIC, "Accuracy")
declare(SINK, "HDF5Output")
declare(replace(SINK, discards=True), "Silence")
declare(Kind(is_split=True), "Split")
declare(Kind(drops=True), "Dropout")
declare(Kind(squash="softmax"), "Softmax")
declare(Kind(squash="sigmoid"), "Sigmoid")
declare(replace(DATA, fork_blocks=("transform_param", "data_param")), "Data")
declare(replace(IMAGE_DATA, fork_blocks=("transform_param",)), "ImageData")
declare(replace(DATA, block="window_data_param", source="windows"), "WindowData")
declare(Kind(is_data=True, block="hdf5_data_param", source="hdf5 files"), "HDF5Data")
declare(Kind(is_data=True, is_fed=True, block="memory_data_param"), "MemoryData")
declare(Kind(is_data=True, is_dummy=True), "DummyData")
declare(Kind(is_data=True, is_input=True, is_fed=True), "Input")


def kind_of(layer: "LayerParameter") -> Kind:
    """A Python layer, or one of a type that we do not know, goes by its name and its blobs."""
    is_data = bool(layer.top and not layer.bottom)
    if layer.type == "Python":
        return replace(KINDS["Python"], is_data=is_data)
    return KINDS.get(layer.type) or replace(
        _guessed(layer.type, has_bottoms=bool(layer.bottom)),
        is_data=is_data,
        transforms=layer.HasField("transform_param"),
    )


def block_of(layer: "LayerParameter") -> Any:
    """The block that has the layer's `source`, `batch_size` or `weight_filler`, or None."""
    name = kind_of(layer).block
    return getattr(layer, name) if name else None
