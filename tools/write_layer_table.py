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
INTRODUCTION = """# Supported layers

caffelike has every layer type of BVLC Caffe, and those of [several forks](forks.md). They are
listed by what the [tests](testing.md#parity) compare them with. The gradients of the forks' layers
are also checked against finite differences. `python -m tools.write_layer_table` writes this page.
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
    "SegNetAccuracy": "Accuracy with the top `per_class_accuracy`",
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


def lacks_onnx(kind: type[Layer]) -> bool:
    is_left_out = issubclass(kind, (Source, *LOSSES)) or kind.__name__ in LEFT_OUT
    return not kind.onnx and not is_left_out


def lacks_port(kind: type[Layer]) -> bool:
    has_dataset = getattr(kind, "ported", Source.ported) is not Source.ported
    is_left_out = kind.__name__ in {*LEFT_OUT, "Input"}
    return kind.lower is Layer.lower and not has_dataset and not is_left_out


def item(title: str, kinds: Iterable[type[Layer]]) -> list[str]:
    names = sorted({VARIANT_NAMES.get(kind.__name__, kind.__name__) for kind in kinds})
    return [f"- **{title}:** {'; '.join(names)}."] if names else []


def page() -> str:
    in_caffe = {name for case in CASES.values() for name in re.findall(r'type: "(\w+)"', case.net)}
    by_opencv = [case.net for name, case in FORK_CASES.items() if name not in BY_FORMULA]
    references = {
        "Caffe 1.0": in_caffe | ALSO_IN_CAFFE,
        "The fork's code": classes_in(case.net for case in RECORDED_CASES.values()) | ALSO_IN_FORK,
        "OpenCV 4's forward pass": classes_in(by_opencv),
    }
    kinds = [*LAYER_TYPES.values(), *(kind for listed in VARIANTS.values() for _, kind in listed)]
    kinds = [kind for kind in kinds if not kind.__module__.endswith("plugin")]
    lines = [INTRODUCTION]
    for title, package in (("BVLC Caffe", "caffelike.layers"), ("Forks", "caffelike.forks")):
        lines.append(f"## {title}\n")
        rest = [kind for kind in kinds if kind.__module__.startswith(package)]
        for reference, names in references.items():
            lines += item(reference, [kind for kind in rest if kind.__name__ in names])
            rest = [kind for kind in rest if kind.__name__ not in names]
        lines += [*item("A formula", rest), ""]
    lines.append("## What cannot be converted\n")
    lines += item("By [`export`](export.md)", filter(lacks_onnx, kinds))
    lines += [*item("By [`port`](port.md)", filter(lacks_port, kinds)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
