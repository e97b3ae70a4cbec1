"""The forks' layers export and port with the numbers of our own pass."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import caffelike
from caffelike.formats.kinds import KINDS
from caffelike.layers.base import LAYER_TYPES, VARIANTS, Impure, Layer
from tests.export.running import (
    TRAINED,
    assert_close,
    assert_tidy,
    operators,
    our_forward,
    prepare,
    refusal,
    run_onnx,
    run_port,
    succeed,
)
from tests.export.training import PORT, log_error, weight_error
from tests.layers.forks.cases import (
    AFFINE,
    FORK_CASES,
    IMAGES,
    NMS,
    PROPOSAL,
    RANDOM,
    WITH_IMAGE,
    ForkCase,
    detection,
    one,
    priors,
)
from tests.layers.forks.corpus import NETS, seeded
from tests.nets import conv, data, dense, given, in_place, layer, pool, softmax_loss
from tests.parity.case import Case
from tests.parity.outcome import Outcome, comparable_lines
from tests.ssd.layer_cases import DEPLOYED_CASES

FLAT = {"x": (6, 4)}
PROPOSED = FORK_CASES["proposal"]
CORNERS = detection(f"variance_encoded_in_target: true background_label_id: -1 {NMS}")
CASES = FORK_CASES | {
    "nothing-detected": detection("confidence_threshold: 2 keep_top_k: 5"),
    "boxes-inside-out": CORNERS,
    "scores-tie": replace(
        CORNERS, values=CORNERS.values | {"scores": CORNERS.values["scores"].round(1)}
    ),
    "prior-box-image": ForkCase(priors("min_size: [9, 14] img_h: 50 img_w: 70"), WITH_IMAGE),
    "proposal-scores": ForkCase(
        layer("Python", "y", "scores deltas info", "y z", PROPOSAL % "'feat_stride': 16"),
        PROPOSED.shapes,
        PROPOSED.values | {"info": np.array([[100, 150, 4.0]])},
    ),
    "interp-like": one("Interp", "", "x image", shapes=WITH_IMAGE),
    "upsample-padded": ForkCase(
        pool("p", "x", "kernel_size: 2 stride: 2", "p mask")
        + layer("Upsample", "y", "p mask", rest="upsample_param { scale: 2 pad_out_h: true }"),
        {"x": (2, 3, 5, 8)},
    ),
    "axpy-flat": one("Axpy", "", "a x b", shapes={"a": IMAGES[:2], "x": IMAGES, "b": IMAGES}),
    "bn-segnet-flat": one("BN", "bn_param { bn_mode: INFERENCE }", shapes=FLAT),
    "bn-pspnet-pinned": one("BN", "phase: TRAIN bn_param { momentum: 0.9 }"),
    "batch-norm-flat": one("BatchNorm", "batch_norm_param { scale_bias: true }", shapes=FLAT),
    "batch-norm-grouped": one("BatchNorm", "batch_norm_param { stats_batch_size: 1 }"),
    **DEPLOYED_CASES,
}


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", CASES)
def test_export_and_port_give_our_outputs(project, record_property, name):
    project.write(CASES[name].net)
    inputs = [*prepare(), arrays(CASES[name].inputs())]
    succeed(project, "export", *TRAINED, "-o", "net.onnx")
    succeed(project, "port", *TRAINED, "-o", "port")
    expected = our_forward(inputs, "net.prototxt")
    record_property("onnx", assert_close(run_onnx(inputs), expected))
    record_property("port", assert_close(run_port(inputs), expected))


def test_every_type_of_the_forks_has_its_forms():
    kinds = [*LAYER_TYPES.values(), *(kind for each in VARIANTS.values() for _, kind in each)]
    forks = [k for k in kinds if k.__module__.startswith("caffelike.forks")]
    layers = [kind for kind in forks if not issubclass(kind, Impure)]
    assert len(layers) > 20
    assert all(kind.lower is not Layer.lower for kind in layers)
    deployed = [kind for kind in layers if not kind.__name__.endswith(("Accuracy", "OHEM"))]
    losses = tuple(LAYER_TYPES[name] for name, kind in KINDS.items() if kind.is_loss)
    lacking = [kind for kind in deployed if not (kind.onnx or issubclass(kind, losses))]
    assert {kind.__name__ for kind in lacking} == {"StreamLstm"}  # As docs/layers.md says.


def detector(step=""):
    """A whole SSD, of one scale."""
    text = given(image=(2, 3, 24, 32)) + conv("x", "image", 8, "kernel_size: 3 stride: 4")
    text += priors(f"min_size: 8 aspect_ratio: 2 clip: true variance: 0.1 {step}", "boxes")
    for name, width in (("offsets", 12), ("scores", 9)):
        text += conv(f"{name}_map", "x", width, "kernel_size: 1")
        text += layer("Permute", f"{name}_last", f"{name}_map", rest=CHANNELS_LAST)
        text += layer("Flatten", name, f"{name}_last")
    block = f"detection_output_param {{ num_classes: 3 code_type: CENTER_SIZE {NMS} }}"
    return text + layer("DetectionOutput", "y", "offsets scores boxes", rest=block)


def region_finder(kind, settings):
    """A whole Faster R-CNN."""
    text = given(image=(1, 3, 96, 128), info=(1, 3))
    text += conv("x", "image", 8, "kernel_size: 16 stride: 16")
    text += conv("scores", "x", 18, "kernel_size: 1") + conv("deltas", "x", 36, "kernel_size: 1")
    text += layer("Python", "rois", "scores deltas info", rest=PROPOSAL % "'feat_stride': 16")
    block = f"{settings} spatial_scale: 0.0625 }}"
    return text + layer(kind, "pooled", "x rois", rest=block) + dense("y", "pooled")


CHANNELS_LAST = "permute_param { order: [0, 2, 3, 1] }"
FREE = {
    "ssd": detector(),
    "ssd-steps": detector("step: 4 img_size: 30"),
    "faster-rcnn": region_finder("ROIPooling", "roi_pooling_param { pooled_h: 3 pooled_w: 2"),
    "r-fcn": region_finder("PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 2"),
}
FREE |= {
    name: CASES[name].net
    for name in ("upsample", "interp-shrink", "interp-like", "reorg", "shuffle-channel")
}


@pytest.mark.parametrize("name", FREE)
def test_free_sizes_in_a_later_opset(project, name):
    project.write(FREE[name])
    inputs = prepare(free_size=True)
    exported = succeed(
        project, "export", *TRAINED, "--free-size", "--opset", "21", "-o", "net.onnx"
    )
    succeed(project, "port", *TRAINED, "-o", "port")
    expected = our_forward(inputs, "net.prototxt")
    assert_close(run_onnx(inputs), expected)
    assert_close(run_port(inputs), expected)
    assert_tidy("port")
    assert len({next(iter(each.values())).shape[2:] for each in inputs}) == 2
    assert ("it takes one image" in exported.log) == ("Proposal" in FREE[name])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (detection("nms_param { nms_threshold: 0.8 eta: 0.7 }"), "nms_param.eta"),
        (one("Dropout", "dropout_param { sample_weights_test: true }"), "sample_weights_test"),
    ],
)
def test_settings_that_only_a_port_can_have(project, case, reason):
    project.write(case.net)
    inputs = [arrays(case.inputs())]
    assert reason in refusal(project, "export", "--model", "net.prototxt", "-o", "net.onnx")
    succeed(project, "port", "--model", "net.prototxt", "-o", "port")
    if reason == "sample_weights_test":
        [[found]] = run_port(inputs)
        assert set(np.unique(found / inputs[0]["x"])) == {0, 2}
    else:
        assert_close(run_port(inputs), our_forward(inputs, "net.prototxt"))


def test_the_check_sees_behind_a_detector_that_finds_nothing(project, monkeypatch):
    project.write(detector().replace("confidence_threshold: 0.3", "confidence_threshold: 99"))
    prepare()
    permute, right = LAYER_TYPES["Permute"], LAYER_TYPES["Permute"].onnx
    monkeypatch.setattr(permute, "onnx", lambda layer, g, x: right(layer, g, x) * 1.01)
    line = refusal(project, "export", *TRAINED, "-o", "net.onnx")
    assert "'offsets_last': this Permute is the first layer that differs" in line


WEIGHTED = "loss_param { weight_by_label_freqs: true class_weighting: [1, 2, 3, 1, 0.5] }"
TRAINING = (
    data()
    + conv("a", "data")
    + layer("ReLU6", "b", "a")
    + in_place("BatchNorm", "b", f"batch_norm_param {{ moving_average_fraction: 0.8 {AFFINE} }}")
    + pool("c", "b", "kernel_size: 2 stride: 2", "c mask")
    + layer("BN", "d", "c", rest=f"bn_param {{ momentum: 0.7 slope_filler {RANDOM} }}")
    + layer("Upsample", "e", "d mask", rest="upsample_param { scale: 2 }")
    + layer("BN", "f", "e", rest=f"bn_param {{ scale_filler {RANDOM} shift_filler {RANDOM} }}")
    + layer("BN", "g", "f", rest=f"bn_param {{ frozen: true slope_filler {RANDOM} }}")
    + layer("Normalize", "h", "g")
    + dense("features", "h", 6)
    + dense("scores", "features")
    + softmax_loss(rest=WEIGHTED)
    + layer(
        "CenterLoss",
        "centre",
        "features label",
        rest=f"loss_weight: 0.1 center_loss_param {{ num_output: 5 center_filler {RANDOM} }}",
    )
    + dense("guess", "features", 1)
    + layer("SmoothL1Loss", "miss", "guess label label", rest="smooth_l1_loss_param { sigma: 0.7 }")
)


def test_a_port_trains_as_we_do(project, data_folder, run_training):
    case = Case(TRAINING, "iter_size: 2")
    case.write(project.folder, data_folder)
    caffelike.load_net("net.prototxt", "TRAIN", seed=3).save_weights("start.weights")
    log = succeed(project, *case.arguments, "-weights", "start.weights").log
    ours = Outcome.collect(project.folder, log)
    succeed(project, *PORT, "--weights", "start.weights")
    assert log_error(comparable_lines(run_training()), ours.log) <= 1e-4
    assert weight_error(project, ours) <= 1e-4
    assert_tidy("port")


def test_the_forks_losses_leave_a_deploy_net(project):
    project.write(TRAINING)
    succeed(
        project, "export", "--model", "net.prototxt", "--shape", "3,8,8", "-o", "deploy.prototxt"
    )
    assert "Loss" not in Path("deploy.prototxt").read_text()
    assert caffelike.load_net("deploy.prototxt").output_names == ["guess", "prob"]


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize(
    "name", ["mobilenet-ssd", "vgg-ssd", "se-resnet", "xception", "faster-rcnn"]
)
def test_the_corpus_with_seeded_weights(project, record_property, name):
    net, tensors = seeded(name)
    tensors["data"] *= {"mobilenet-ssd": 50, "vgg-ssd": 50, "faster-rcnn": 0.02}.get(name, 1)
    if "im_info" in tensors:
        tensors["im_info"] = tensors["data"].new_tensor([[*tensors["data"].shape[2:], 1]])
    net.save_weights("net.caffemodel")
    model = ("--model", NETS[name], "--weights", "net.caffemodel")
    is_classifier = name in ("se-resnet", "xception")
    # Their probabilities are nearly all 0, and would hide an error.
    outputs = ["classifier"] if is_classifier else net.output_names
    model += ("--outputs", ",".join(outputs))
    succeed(project, "export", *model, "-o", "net.onnx")
    succeed(project, "port", *model, "-o", "port")
    inputs, blobs = [arrays(tensors)], arrays(net.inspect(tensors, outputs))
    expected = [[blobs[output] for output in outputs]]
    record_property("onnx", assert_close(run_onnx(inputs), expected))
    record_property("port", assert_close(run_port(inputs), expected))
    assert ("NonMaxSuppression" in operators()) != is_classifier
    assert expected[0][0].size > 70
    for large in ("net.caffemodel", "net.onnx", "port/weights.pt"):
        Path(large).unlink()
    assert_tidy("port")
