"""What surrounds a model's body: data layers before it, and a cost or a prediction after it."""

from typing import Any

from caffelike.errors import require
from caffelike.experiments.zoo.design import Design
from caffelike.experiments.zoo.stack import Stack
from caffelike.formats.schema import LayerParameter

_TEST_ONLY = [{"phase": "TEST"}]


def data_layer(design: Design, phase: str) -> LayerParameter:
    trains = phase == "TRAIN"
    block: dict[str, Any] = {
        "source": design.train if trains else design.test,
        "batch_size": design.batch_size if trains else design.test_batch_size,
    }
    fields: dict[str, Any] = {"transform_param": _transform(design, trains) or None}
    if design.backend == "hdf5":
        fields = {"type": "HDF5Data", "hdf5_data_param": block | {"shuffle": trains}}
    elif design.backend == "images":
        channels, *size = design.input_size
        require(channels in (1, 3), f"image files have 1 channel or 3, not {channels}")
        height, width = design.resize or size
        block |= {"new_height": height, "new_width": width, "is_color": channels == 3}
        fields |= {"type": "ImageData", "image_data_param": block | {"shuffle": trains}}
    else:
        fields |= {"type": "Data", "data_param": block | {"backend": design.backend.upper()}}
    return LayerParameter(name="data", top=["data", "label"], include=[{"phase": phase}], **fields)


def _transform(design: Design, trains: bool) -> dict[str, Any]:
    channels, height, width = design.input_size
    transform: dict[str, Any] = {}
    if design.scale != 1:
        transform["scale"] = design.scale
    if design.mirror and trains:
        transform["mirror"] = True
    if design.crop:
        require(height == width, "Caffe's crops are square; give --nocrop for this input size")
        transform["crop_size"] = height
    try:
        means = [float(value) for value in design.mean.split(",")] if design.mean else []
    except ValueError:
        return transform | {"mean_file": design.mean}
    require(
        len(means) in (0, 1, channels),
        f"the mean {design.mean} does not suit {channels} channels; give --mean",
    )
    return transform | ({"mean_value": means} if any(means) else {})


def add_cost(net: Stack, design: Design, scores: str) -> None:
    match design.cost:
        case "quadratic":
            output = net.add("Sigmoid", "output", [scores])
            net.add("EuclideanLoss", "loss", [output, _one_hot(net, design.classes)])
        case "cross-entropy":
            net.add("SigmoidCrossEntropyLoss", "loss", [scores, _one_hot(net, design.classes)])
        case "hinge":
            net.add("HingeLoss", "loss", [scores, "label"])
        case _:
            net.add("SoftmaxWithLoss", "loss", [scores, "label"])
    net.add("Accuracy", "accuracy", [scores, "label"], include=_TEST_ONLY)
    if design.classes > 5 and design.cost is None:
        top5 = {"top_k": 5}
        net.add("Accuracy", "top5", [scores, "label"], include=_TEST_ONLY, accuracy_param=top5)


def add_prediction(net: Stack, design: Design, scores: str) -> None:
    """A hinge cost gives its scores no meaning as probabilities."""
    if design.cost != "hinge":
        net.add("Softmax" if design.cost in (None, "softmax") else "Sigmoid", "prob", [scores])


def _one_hot(net: Stack, classes: int) -> str:
    """1 - [(label - k)^2 > 1/2] for each class k, since Caffe has no layer for it."""
    numbers = [f"minus{number}" for number in range(classes)]
    block = {"shape": [{"dim": [1]}], "data_filler": [{"value": -k} for k in range(classes)]}
    net.layers.append(
        LayerParameter(name="classes", type="DummyData", top=numbers, dummy_data_param=block)
    )
    net.add("Concat", "minus_class", numbers, concat_param={"axis": 0})
    net.add("Reshape", "label_column", ["label"], reshape_param={"shape": {"dim": [-1, 1]}})
    net.add("Tile", "label_rows", ["label_column"], tile_param={"tiles": classes})
    net.add("Bias", "gap", ["label_rows", "minus_class"])
    net.add("Power", "gap_squared", ["gap"], power_param={"power": 2})
    net.add("Threshold", "is_other", ["gap_squared"], threshold_param={"threshold": 0.5})
    return net.add("Power", "target", ["is_other"], power_param={"scale": -1, "shift": 1})
