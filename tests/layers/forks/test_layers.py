"""The forks' layers, against OpenCV where it has them, and against their formulas."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import caffelike
from caffelike.formats import binary
from tests.layers.forks.cases import AFFINE, BY_FORMULA, FORK_CASES, PROPOSAL, RANDOM, REGIONS
from tests.layers.forks.opencv import assert_close, detections, run_opencv
from tests.nets import given, layer

# What OpenCV calls things otherwise.
OPENCV_SPELLINGS = {
    '"Python"': '"Proposal"',
    PROPOSAL % "'feat_stride': 16": "proposal_param { feat_stride: 16 pre_nms_topn: 6000 "
    "post_nms_topn: 300 nms_thresh: 0.7 ratio: [0.5, 1, 2] scale: [8, 16, 32] }",
    AFFINE: "",
    '"Upsample"': '"MaxUnpool"',
    "upsample_param { scale: 2 }": "unpool_param { pool_k_h: 2 pool_k_w: 2 pool_stride_h: 2 "
    "pool_stride_w: 2 pool_pad_h: 0 pool_pad_w: 0 }",
    "reorg_param { stride": "reorg_param { reorg_stride",
    '"DepthwiseConvolution"': '"ConvolutionDepthwise"',
}


def build(project, text, phase="TEST"):
    project.write(text)
    return caffelike.load_net("net.prototxt", phase, seed=0)


def run(project, name):
    case = FORK_CASES[name]
    net, inputs = build(project, case.net), case.inputs()
    return net, inputs, net(**inputs)["y"].detach()


@pytest.mark.opencv
@pytest.mark.parametrize("name", [name for name in FORK_CASES if name not in BY_FORMULA])
def test_against_opencv(project, name):
    net, inputs, found = run(project, name)
    text = FORK_CASES[name].net
    for ours, theirs in OPENCV_SPELLINGS.items():
        text = text.replace(ours, theirs)
    expected = run_opencv(text, net, inputs, "y")
    if name.startswith("detection"):
        found = found.numpy()
        assert np.array_equal(found[0, 0], detections(found))
        found, expected = found[0, 0], detections(expected)
    if name == "proposal":
        expected = expected[expected.any(1)]
    assert_close(np.asarray(found), expected)


@pytest.mark.parametrize(
    "name", [name for name in FORK_CASES if not name.startswith(("prior", "detect", "proposal"))]
)
def test_gradients_are_true(project, name):
    case = FORK_CASES[name]
    net = build(project, case.net, "TEST" if name == "dropout" else "TRAIN").double()
    inputs = {name: tensor.double() for name, tensor in case.inputs().items()}
    free = [tensor.requires_grad_() for blob, tensor in inputs.items() if blob != "rois"]
    free += [weight for weight in net.parameters() if weight.requires_grad]
    assert torch.autograd.gradcheck(lambda *_: net(**inputs)["y"], free, fast_mode=True)


def test_roi_pooling_by_its_loops(project):
    _, inputs, found = run(project, "roi-pooling")
    for region, (image, *corners) in enumerate(REGIONS):
        left, top, right, bottom = (int(math.copysign(abs(c) / 2 + 0.5, c)) for c in corners)
        for row, column in np.ndindex(2, 3):
            height, width = (bottom - top + 1) / 2, (right - left + 1) / 3
            rows = slice(
                max(0, top + math.floor(row * height)), max(0, top + math.ceil((row + 1) * height))
            )
            across = slice(
                max(0, left + math.floor(column * width)),
                max(0, left + math.ceil((column + 1) * width)),
            )
            part = inputs["x"][image, :, rows, across].flatten(1)
            expected = part.amax(1) if part.numel() else torch.zeros(8)
            assert torch.equal(found[region, :, row, column], expected)


def test_upsample_undoes_pooling_at_an_odd_size(project):
    _, inputs, found = run(project, "upsample-odd")
    pooled = F.max_pool2d(inputs["x"], 2, ceil_mode=True, return_indices=True)
    assert torch.equal(found, F.max_unpool2d(*pooled, 2, output_size=(5, 7)))


@pytest.mark.parametrize(
    ("name", "normalised"),
    [
        ("bn-segnet", lambda x: x),
        ("bn-segnet-learning", lambda x: F.batch_norm(x, None, None, training=True, eps=1e-9)),
        ("bn-pspnet", lambda x: x / math.sqrt(1 + 0.5)),
    ],
)
def test_bn(project, name, normalised):
    net, inputs, found = run(project, name)
    torch.testing.assert_close(
        found, normalised(inputs["x"]) * net.layers.y.weight + net.layers.y.bias
    )


@pytest.mark.parametrize(
    ("kind", "settings", "mean", "variance"),
    [
        # The batches are (0, 2) and (4, 10): means 1 and 7, unbiased variances 2 and 18.
        (
            "BatchNorm",
            "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 }",
            2.5,
            6,
        ),
        ("BN", f"bn_param {{ momentum: 0.5 slope_filler {RANDOM} }}", 3.75, 4.75),
    ],
)
def test_running_statistics(project, kind, settings, mean, variance):
    net = build(project, given(x=(2, 1, 1, 1)) + layer(kind, "y", "x", rest=settings), "TRAIN")
    for batch in ([0.0, 2], [4.0, 10]):
        net(torch.tensor(batch).view(2, 1, 1, 1))
    assert (net.layers.y.mean.item(), net.layers.y.variance.item()) == (mean, variance)


@pytest.mark.parametrize("first", ["y", "x"])
def test_segnets_bn_gives_the_batchs_statistics(project, first):
    block = "bn_param { scale_filler { value: 1 } }"
    text = given(x=(2, 1, 1, 2)) + layer("BN", "bn", "x", f"{first} mean variance", rest=block)
    found = build(project, text, "TEST")(torch.tensor([0.0, 2, 4, 10]).view(2, 1, 1, 2))
    assert (found["mean"].tolist(), found["variance"].item()) == ([[[[4]]]], pytest.approx(14))
    assert found[first].flatten()[0].item() == pytest.approx(-4 / 14**0.5)


def test_intels_batch_norm_goes_by_groups(project):
    text = "bn_stats_batch_size: 2 " + given(x=(4, 1)) + layer("BatchNorm", "y", "x")
    found = build(project, text, "TRAIN")(torch.tensor([[0.0], [2], [14], [4]]))["y"]
    assert found.flatten().tolist() == pytest.approx([-1, 1, 1, -1], abs=1e-4)


def test_a_model_from_digits_has_its_blobs_in_another_order(project):
    net, _, _ = run(project, "batch-norm")
    blobs = [np.full((1, size, 1, 1), value, "f4") for value, size in enumerate([8, 8, 8, 8, 1])]
    chunks = binary.model_chunks("", [(net.graph.steps[-1].spec, [(blob, None) for blob in blobs])])
    (project.folder / "old").write_bytes(b"".join(chunks))
    net.load_weights("old")
    layer = net.layers.y
    assert [blob[0] for blob in (layer.weight, layer.bias, layer.mean, layer.variance)] == [
        0,
        1,
        2,
        3,
    ]


def test_interp_shrinks_a_cropped_plane_to_its_own_pixels(project):
    _, inputs, found = run(project, "interp-shrink")
    torch.testing.assert_close(found, inputs["x"][:, :, 1:4:2, 1:8:2])


def test_leaky_relu6(project):
    _, inputs, found = run(project, "relu6-leaky")
    torch.testing.assert_close(found, F.leaky_relu(inputs["x"], 0.1).clamp(max=6))


def test_leaky_relu6_has_its_slope_at_zero(project):
    leaky = layer("ReLU6", "y", "x", rest="relu6_param { negative_slope: 0.25 }")
    x = torch.tensor([-1.0, 0, 3, 7], requires_grad=True)
    build(project, given(x=(4,)) + leaky)(x)["y"].sum().backward()
    assert x.grad.tolist() == [0.25, 0.25, 1, 0]


def test_reversed_reorg_spreads_channels_over_space(project):
    _, inputs, found = run(project, "reorg-reverse")
    for channel in range(8):
        offset, target = divmod(channel, 2)
        assert torch.equal(
            found[:, target, offset // 2 :: 2, offset % 2 :: 2], inputs["x"][:, channel]
        )


def test_dropout_that_scales_in_test_only(project):
    net = build(project, FORK_CASES["dropout"].net, "TRAIN")
    assert net(torch.ones(99))["y"].unique().tolist() == pytest.approx([0, 1])


def test_smooth_l1_loss(project):
    loss = layer(
        "SmoothL1Loss", "y", "a b inside outside", rest="smooth_l1_loss_param { sigma: 2 }"
    )
    net = build(project, given(a=(2, 2), b=(2, 2), inside=(2, 2), outside=(2, 2)) + loss)
    a = torch.tensor([[0.1, 3], [-1, 5]], requires_grad=True)
    found = net(
        a, torch.zeros(2, 2), torch.tensor([[2.0, 1], [1, 0]]), torch.tensor([[1.0, 1], [3, 1]])
    )
    found.loss.backward()
    assert found.loss.item() == pytest.approx(
        (0.5 * 0.2**2 * 4 + (3 - 1 / 8) + 3 * (1 - 1 / 8)) / 2
    )
    torch.testing.assert_close(a.grad, torch.tensor([[4 * 0.2 * 2, 1], [-3, 0]]) / 2)


def test_center_loss(project):
    block = "loss_weight: 0.1 center_loss_param { num_output: 3 center_filler { value: 1 } }"
    net = build(
        project, given(x=(3, 1), label=(3,)) + layer("CenterLoss", "y", "x label", rest=block)
    )
    x = torch.tensor([[2.0], [4], [0]], requires_grad=True)
    found = net(x, torch.tensor([0.0, 0, 2]))
    found.loss.backward()
    assert found["y"].item() == pytest.approx((1 + 9 + 1) / 6)
    assert x.grad.flatten().tolist() == pytest.approx([0.1 / 3, 0.3 / 3, -0.1 / 3])
    assert net.layers.y.centres.grad.flatten().tolist() == pytest.approx([-4 / 3, 0, 1 / 2])


def test_class_weights_leave_the_divisor_alone(project):
    block = "loss_param { weight_by_label_freqs: true class_weighting: [2, 5] }"
    net = build(
        project, given(x=(2, 2), label=(2,)) + layer("SoftmaxWithLoss", "y", "x label", rest=block)
    )
    loss = net(torch.zeros(2, 2), torch.tensor([0.0, 1])).loss
    assert loss.item() == pytest.approx(3.5 * math.log(2))


def test_permute_keeps_the_other_axes_in_order(project):
    _, inputs, found = run(project, "permute-partial")
    assert torch.equal(found, inputs["x"].permute(0, 3, 1, 2))


def test_variances_in_the_target_count_as_ones(project):
    case = FORK_CASES["detection"]
    ones = build(project, case.net.replace("[0.1, 0.1, 0.2, 0.2]", "1"))(**case.inputs())["y"]
    assert torch.equal(run(project, "detection-encoded")[2], ones)


def test_corner_size_moves_each_corner_in_units_of_the_prior(project):
    net, inputs, found = run(project, "detection-sized")
    priors, variances = net.inspect(inputs, ["boxes"])["boxes"].reshape(2, -1, 4)
    best = inputs["scores"][0, 1::3].argmax()
    sizes = (priors[best, 2:] - priors[best, :2]).repeat(2)
    expected = priors[best] + inputs["offsets"][0].view(-1, 4)[best] * variances[best] * sizes
    assert found.shape == (1, 1, 2 * 2 * 48, 7)
    torch.testing.assert_close(found[0, 0, 0, 3:], expected)


def test_a_proposal_that_is_too_small_is_dropped(project):
    case = FORK_CASES["proposal"]
    inputs = case.inputs()
    inputs["info"][0, 2] = 5
    regions = build(project, case.net)(**inputs)["y"]
    assert (regions[:, 3:] - regions[:, 1:3] + 1).min() >= 16 * 5


def test_no_detection_gives_a_row_for_each_image(project):
    case = FORK_CASES["detection"]
    inputs = case.inputs()
    inputs["scores"].zero_()
    assert build(project, case.net)(**inputs)["y"][0, 0].tolist() == [
        [0] + [-1] * 6,
        [1] + [-1] * 6,
    ]


def test_the_stand_in_gives_way_to_the_real_module(project, monkeypatch):
    project.write(FORK_CASES["proposal"].net)
    assert (
        "a built-in stands in"
        in project.command("time", "-model=net.prototxt", "-iterations=1").log
    )
    (project.folder / "rpn").mkdir()
    (project.folder / "rpn/__init__.py").write_text("raise SystemExit('check imported it')")
    (project.folder / "rpn/proposal_layer.py").touch()
    monkeypatch.syspath_prepend(project.folder)
    assert '"y": null' in project.command("check", "net.prototxt", "--json").printed
