"""Write docs/layers.md from the registries and the tests: python -m tools.write_layer_table"""

import re
from collections.abc import Iterable
from pathlib import Path

from caffelike.formats import prototxt
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import NetParameter
from caffelike.layers.base import LAYER_TYPES, VARIANTS, Layer, layer_class
from caffelike.layers.sources import Source
from tests.layers.forks.cases import BY_FORMULA, FORK_CASES
from tests.layers.forks.recorded_cases import RECORDED_CASES
from tests.parity.cases import CASES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "layers.md"
LOSSES = tuple(LAYER_TYPES[name] for name, kind in KINDS.items() if kind.is_loss)
INTRODUCTION = """# Layers

caffelike has every layer type of BVLC Caffe, and the types of [several forks](forks.md). Each runs
forward and, if it has a gradient, backward. You can [add a type](plugins.md) of your own.

**Tested against** names the reference that the tests compare a type with:

| Reference | What the tests do |
|---|---|
| Caffe | They [run nets with the layer](testing.md#parity) in Caffe 1.0 and here, and compare |
| its fork | They compare results and gradients with recordings from the fork's own code |
| OpenCV | They compare the forward pass with that of OpenCV 4's `cv2.dnn` |
| formula | They work out the expected result themselves |

The gradients of the forks' layers are also checked against finite differences.

**ONNX** and **Port** say whether [`export`](export.md) and [`port`](port.md) can write the type. A
dash means that there is nothing to write: the layer is left out, or its tops become inputs.

`python -m tools.write_layer_table` generates this page.
"""
# When a fork's class takes the place of another.
VARIANT_NAMES = {
    "NVBatchNorm": "BatchNorm with scale and bias",
    "GroupedBatchNorm": "BatchNorm with `stats_batch_size`",
    "RunningBN": "BN, as in PSPNet",
    "Proposal": "Python, for `rpn.proposal_layer`",
    "ForkDropout": "Dropout with `scale_train` or `sample_weights_test`",
    "ForkData": "Data with shuffling or resizing",
    "ForkImageData": "ImageData with resizing",
    "ShorterSideImageData": "ImageData with `new_dim`",
    "StreamLstm": "Lstm with `batch_size` or a second bottom",
    "SSDData": "Data with SSD's `resize_param` or `noise_param`",
    "SSDImageData": "ImageData with SSD's `resize_param` or `noise_param`",
    "RefineDetDetectionEvaluate": "DetectionEvaluate, as in RefineDet",
    "RefineDetDetectionOutput": "DetectionOutput, as in RefineDet",
    "RefineDetMultiBoxLoss": "MultiBoxLoss, as in RefineDet",
    "TextBoxesAnnotatedData": "AnnotatedData, as in TextBoxes",
    "TextBoxesDetectionOutput": "DetectionOutput, as in TextBoxes",
    "TextBoxesMultiBoxLoss": "MultiBoxLoss, as in TextBoxes",
    "TextBoxesPriorBox": "PriorBox, as in TextBoxes",
    "WeightedSoftmaxWithLoss": "SoftmaxWithLoss with `class_weighting`",
    "DeepLabSoftmaxWithLoss": "SoftmaxWithLoss with `softmaxloss_param`",
    "NearestUpsample": "Upsample with one bottom",
    "RcfLabelmapData": "ImageLabelmapData, as in RCF",
    "DssLabelmapData": "ImageLabelmapData, as in DSS",
    "UnitInnerProduct": "InnerProduct with `normalize`",
    "UnitNormalize": "Normalize, as in AMSoftmax",
    "AlignedCrop": "Crop, as in HED and the first FCN",
    "PoseData": "Data, as in PoseNet",
    "HEDLoss": "SigmoidCrossEntropyLoss, as in HED",
    "RCFLoss": "SigmoidCrossEntropyLoss, as in RCF",
    "MultiLabelSoftmaxWithLoss": "SoftmaxWithLoss, as in bottom-up-attention",
}
# Compared with real Caffe outside the parity table: in scripts, or as what Caffe inserts.
ALSO_IN_CAFFE = {"Python", "MemoryData", "Split"}
# Compared with their forks outside RECORDED_CASES' own types.
ALSO_IN_FORK = {"RcfLabelmapData", "HEDLoss", "RCFLoss", "MultiLabelSoftmaxWithLoss"}
# And in tests/ssd.
ALSO_IN_FORK |= {
    "AnnotatedData",
    "DetectionEvaluate",
    "DetectionOutput",
    "MultiBoxLoss",
    "PriorBox",
}
ALSO_IN_FORK |= {name for name in VARIANT_NAMES if name.startswith(("RefineDet", "TextBoxes"))}
LEFT_OUT = {"Accuracy", "HDF5Output", "Silence", "Split"}
LEFT_OUT |= {"BoxAnnotatorOHEM", "LabelsequenceAccuracy", "MatWrite", "SegAccuracy"}
LEFT_OUT |= {"DetectionEvaluate", "RefineDetDetectionEvaluate"}


def classes_in(texts: Iterable[str]) -> set[str]:
    nets = (prototxt.parse(text, NetParameter, "case") for text in texts)
    return {layer_class(spec).__name__ for net in nets for spec in net.layer}


def row(kind: type[Layer], references: dict[str, set[str]]) -> str:
    name = kind.__name__
    reference = next((title for title, names in references.items() if name in names), "formula")
    is_absent = issubclass(kind, Source) or name in LEFT_OUT
    onnx = "yes" if kind.onnx else "-" if is_absent or issubclass(kind, LOSSES) else "no"
    is_lowered = kind.lower is not Layer.lower and name not in ("Silence", "Split")
    ported = is_lowered or getattr(kind, "ported", Source.ported) is not Source.ported
    port = "yes" if ported else "-" if name in {*LEFT_OUT, "Input"} else "no"
    return f"| {VARIANT_NAMES.get(name, name)} | {reference} | {onnx} | {port} |"


def page() -> str:
    in_caffe = {name for case in CASES.values() for name in re.findall(r'type: "(\w+)"', case.net)}
    by_opencv = [case.net for name, case in FORK_CASES.items() if name not in BY_FORMULA]
    references = {
        "Caffe": in_caffe | ALSO_IN_CAFFE,
        "its fork": classes_in(case.net for case in RECORDED_CASES.values()) | ALSO_IN_FORK,
        "OpenCV": classes_in(by_opencv),
    }
    kinds = [*LAYER_TYPES.values(), *(kind for listed in VARIANTS.values() for _, kind in listed)]
    lines = [INTRODUCTION]
    for title, package in (("BVLC Caffe", "caffelike.layers"), ("Forks", "caffelike.forks")):
        own = [
            kind
            for kind in kinds
            if kind.__module__.startswith(package) and not kind.__module__.endswith("plugin")
        ]
        lines += [f"## {title}\n", "| Type | Tested against | ONNX | Port |", "|---|---|---|---|"]
        lines += [*sorted({row(kind, references) for kind in own}), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
