"""Single layers of SSD's family, for the checks of gradients, exports and ports."""

from dataclasses import replace

import numpy as np

from tests.layers.forks.cases import NMS, WITH_IMAGE, ForkCase, detection, priors
from tests.nets import dummy, given, layer


def in_dialect(case, kind, name):
    return replace(case, layers=case.layers.replace(f'"{kind}"', f'"{kind}" dialect: "{name}"'))


def two_stages():
    case, random = (
        detection(f"code_type: CENTER_SIZE objectness_score: 0.4 {NMS}"),
        np.random.RandomState(3),
    )
    first = {"objectness": random.rand(2, 48 * 2), "moves": random.randn(2, 48 * 4)}
    return ForkCase(
        case.layers.replace('bottom: "boxes"', 'bottom: ["boxes", "objectness", "moves"]'),
        case.shapes | {name: values.shape for name, values in first.items()},
        case.values | first,
    )


def loss_net(dialect):
    """With encoded variances, the fork's gradient is not the true one."""
    text = given(x=(1, 1, 2, 2), image=(1, 3, 20, 20), loc=(1, 16), conf=(1, 12))
    text += priors("min_size: 10 variance: [0.1, 0.1, 0.2, 0.2]", "boxes")
    for at, value in enumerate([0, 1, 0, 0.1, 0.15, 0.5, 0.6, 0]):
        text += dummy(f"c{at}", (1, 1, 1, 1), f"value: {value}")
    columns = " ".join(f"c{at}" for at in range(8))
    text += layer("Concat", "label", columns, rest="concat_param { axis: 3 }")
    if dialect == "textboxes":
        text = text.replace("[1, 16]", "[1, 32]").replace("[1, 12]", "[1, 24]")
    fields = "num_classes: 3 code_type: CENTER_SIZE encode_variance_in_target: true"
    rest = f'multibox_loss_param {{ {fields} }} dialect: "{dialect}"'
    return f"force_backward: true {text}" + layer(
        "MultiBoxLoss", "it", "loc conf boxes label", rest=rest
    )


DOUBLED = ForkCase(priors("min_size: 9 max_size: 20 aspect_ratio: [2, 5] flip: false"), WITH_IMAGE)
CLIPPED = in_dialect(detection(f"code_type: CORNER {NMS}"), "PriorBox", "bvlc")
DEPLOYED_CASES = {
    "textboxes-priors": in_dialect(DOUBLED, "PriorBox", "textboxes"),
    "textboxes-detection": in_dialect(CLIPPED, "DetectionOutput", "textboxes"),
    "refinedet-detection": two_stages(),
}
SSD_GRADIENT_NETS = {
    "MultiBoxLoss": loss_net("bvlc"),
    "RefineDetMultiBoxLoss": loss_net("refinedet"),
    "TextBoxesMultiBoxLoss": loss_net("textboxes"),
    "TextBoxesDetectionOutput": DEPLOYED_CASES["textboxes-detection"].net,
    "RefineDetDetectionOutput": DEPLOYED_CASES["refinedet-detection"].net,
}
