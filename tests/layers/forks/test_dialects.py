"""Types that a fork gives another meaning. The listed numbers are those of the forks' own C++."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from caffelike import glog
from caffelike.errors import InputError
from caffelike.formats import prototxt
from caffelike.formats.recognition import recognise
from caffelike.formats.schema import NetParameter
from tests.export.running import assert_close, run_onnx, run_port, succeed
from tests.layers.forks.poses import POSE_DATA, POSE_NET, POSES, write_poses
from tests.nets import XAVIER, conv, data, dense, dummy, given, layer, pool, softmax_loss
from tests.runs import results_from

EDGES = [1, 0, 0, 2, 0, 0.5, 0, 1, 1, 0, 0, 0]
ROWS = [0, 2, -1, -1, -1, -1, 1, -1, -1, 2, 2, 0]
SIGMOID = given(x=(2, 1, 2, 3), y=(2, 6)) + layer("SigmoidCrossEntropyLoss", "loss", "x y")
ROW_GRADIENT = np.array([.129146, 0, .0361861, 0, -.165332, 0,
                         .22422, .215581, -.225776, .0032834, .00155535, -.218865])  # fmt: skip


def rows(normalization):
    block = f"loss_param {{ ignore_label: -1 normalization: {normalization} }}"
    return given(x=(2, 3, 2), y=(4, 3)) + layer("SoftmaxWithLoss", "loss", "x y", rest=block)


@pytest.mark.parametrize(
    ("dialect", "text", "labels", "loss", "gradient"),
    [
        ("hed", SIGMOID, EDGES, 1.020706, [-.0278116, .117332, .0755359, -.953198, .00666422,
         -.0990479, .146286, -.0162964, -.0750237, .027258, .00790453, .0277713]),
        ("rcf", SIGMOID, EDGES, 1.109716, [-.0278116, .129065, .0830895, 0, .00733064, 0, .160914,
         -.0162964, -.0750237, .0299838, .00869499, .0305484]),
        ("rcf", SIGMOID, [2] * 12, 0, [0] * 12),  # The fork's loss is 0 / 0 here.
        ("bottom-up-attention", rows("VALID"), ROWS, 2.341038, ROW_GRADIENT),
        ("bottom-up-attention", rows("FULL"), ROWS, 1.755778, ROW_GRADIENT * 3 / 4),
    ],
    ids=["hed", "rcf", "rcf-all-ignored", "rows", "rows-full"],
)  # fmt: skip
def test_a_loss_is_the_forks(project, dialect, text, labels, loss, gradient):
    project.write(text)
    net = caffelike.load_net("net.prototxt", dialect=dialect)
    x, y = (value.shape for value in net.graph.inputs)
    scores = (3 * torch.arange(1.0, 13).sin()).reshape(x).requires_grad_()
    found = net(scores, torch.tensor(labels, dtype=torch.float32).reshape(y)).loss
    found.backward()
    assert found.item() == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(scores.grad.flatten(), gradient, rtol=1e-4, atol=1e-7)


def deconv(name, bottom, options):
    block = f"convolution_param {{ num_output: 1 {options} {XAVIER} }}"
    return layer("Deconvolution", name, bottom, rest=block)


def side_output(poolings):
    text = conv("p0", "x", 1, "kernel_size: 3 pad: 35")
    for at in range(poolings):
        text += pool(f"q{at}", f"p{at}", "kernel_size: 2 stride: 2")
        text += conv(f"p{at + 1}", f"q{at}", 1, "kernel_size: 3 pad: 1")
    sizes = (
        f"kernel_size: {2 << poolings} stride: {1 << poolings}" if poolings else "kernel_size: 1"
    )
    return text + deconv("up", f"p{poolings}", sizes)


UNEVEN = (
    conv("c", "x", 1, "kernel_h: 5 kernel_w: 3 pad_h: 6 pad_w: 2")
    + pool("p", "c", "kernel_h: 3 kernel_w: 2 stride: 2 pad_h: 1 pad_w: 0")
    + deconv("up", "p", "kernel_size: [5, 4] stride: 2 pad: [1, 0]")
)
CUT = layer("Crop", "cut", "up x")
IMAGE = given(x=(1, 1, 12, 10))


@pytest.mark.parametrize(
    ("body", "top", "left"),
    [*((side_output(n), at, at) for n, at in enumerate([34, 35, 36, 38, 42])), (UNEVEN, 5, 2)],
    ids=[*"12345", "uneven"],
)
def test_a_crop_is_aligned_as_in_hed(project, body, top, left):
    project.write(IMAGE + body + CUT)
    net = caffelike.load_net("net.prototxt", dialect="hed")
    blobs = net.inspect({"x": torch.randn(1, 1, 12, 10)}, ["up"])
    assert torch.equal(blobs["cut"], blobs["up"][..., top : top + 12, left : left + 10])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (conv("up", "x", 1, "kernel_size: 2 pad: 2"), "needs a crop at 1.5"),
        (deconv("up", "x", "kernel_size: 2 stride: 2"), "their scales differ by 2"),
        (dummy("up", (1, 1, 20, 20)), "do not stem from one blob"),
    ],
)
def test_a_crop_that_hed_cannot_align_is_refused_and_raises_no_doubt(project, body, message):
    project.write(IMAGE + body + CUT)
    with pytest.raises(InputError, match=f"layer 'cut': .*{message}"):
        caffelike.load_net("net.prototxt", dialect="hed")
    assert "Crop has no" not in succeed(project, "check", "net.prototxt").printed


def detector(width):
    boxes = "prior_box_param { min_size: 8 max_size: 9 aspect_ratio: [2, 3] flip: false }"
    text = conv("map", "x", width) + layer("Flatten", "offsets", "map")
    text += layer("PriorBox", "boxes", "x x", rest=boxes)
    return text + layer("DetectionOutput", "y", "offsets scores boxes")


LABEL_MAPS = layer("ImageLabelmapData", "data", "", "x y")
REGIONS = 'python_param { layer: "ProposalTargetLayer" }'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LABEL_MAPS + CUT, "hed"),
        (LABEL_MAPS + layer("AutoCrop", "cut", "up x"), "rcf"),
        (LABEL_MAPS + conv("c", "x", options="dilation: 2"), "rcf"),
        (layer("Upsample", "up", "x"), "darknet"),
        (layer("Upsample", "up", "x mask"), None),
        (detector(32), "textboxes"),
        (detector(16), None),
        (layer("DetectionOutput", "y", "a b c d e"), "refinedet"),
        (data() + layer("Slice", "s", "label", "a b"), "posenet"),
        (data() + layer("Slice", "s", "label", "a b", "slice_param { axis: 0 }"), None),
        (data() + dense("y", "data", 2) + layer("EuclideanLoss", "l", "y label"), "posenet"),
        (data() + dense("y", "data", 1) + layer("EuclideanLoss", "l", "y label"), None),
        (layer("Python", "p", "a", "rois attr_labels", REGIONS), "bottom-up-attention"),
        (layer("Python", "p", "a", "rois labels", REGIONS), None),
    ],
    ids=lambda value: "" if "layer" in str(value) else value,
)
def test_a_net_shows_its_fork(text, expected):
    assert next(iter(recognise(prototxt.parse(text, NetParameter, "").layer)), None) == expected


DEPLOY = IMAGE + UNEVEN + CUT
TRAINING = (
    dummy("x", (1, 1, 12, 10))
    + dummy("noise", (1, 1, 12, 10))
    + layer("Threshold", "y", "noise", rest="threshold_param { threshold: 1 }")
    + UNEVEN
    + CUT
    + layer("SigmoidCrossEntropyLoss", "loss", "cut y")
)


def test_a_net_that_could_be_either_is_named_with_the_flag(project, monkeypatch):
    project.write(TRAINING)
    doubt = r"layer 'cut': .*cut at \[5, 2\].*--dialect hed, which also balances the loss"
    assert re.search(f"(?s)Warnings:.*{doubt}", succeed(project, "check", "net.prototxt").printed)
    assert len(re.findall(f"(?m)^W.*{doubt}", plain := project.train())) == 1
    asked = project.train("--dialect=bvlc")
    assert "Crop has no" not in asked
    assert results_from(asked, 0) == results_from(plain, 0)
    assert len(re.findall("in the dialect hed", hed := project.train("--dialect=hed"))) == 1
    assert results_from(hed, 0) != results_from(plain, 0)
    monkeypatch.setenv("CAFFELIKE_DIALECT", "hed")  # As for the programs of `shim`.
    assert results_from(project.train(), 0) == results_from(hed, 0)
    monkeypatch.setenv("CAFFELIKE_DIALECT", "head")
    assert "did you mean 'hed'" in project.refusal()


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_a_resumed_run_keeps_its_dialect(project, suffix):
    project.write(TRAINING)
    fields = {"snapshot_format": "HDF5"} if suffix else {}
    unbroken = project.train("--dialect=hed", snapshot=2, **fields)
    state = f"--snapshot=run_iter_2.solverstate{suffix}"
    resumed = project.train(state, **fields)
    assert results_from(resumed, 2) == results_from(unbroken, 2)
    assert "Crop has no" not in resumed
    overruled = project.train(state, "--dialect=bvlc", **fields)
    assert results_from(overruled, 2) != results_from(unbroken, 2)


def test_a_deploy_net_takes_the_dialect_of_its_weights(project):
    project.write(TRAINING)
    project.train("--dialect=hed")
    Path("deploy.prototxt").write_text(DEPLOY)
    x, model = torch.randn(1, 1, 12, 10), "run_iter_4.caffemodel"

    def forward(net="deploy.prototxt", **options):
        return [[caffelike.load_net(net, weights=model, **options)(x)["cut"].detach().numpy()]]

    expected = forward(dialect="hed")
    assert not np.allclose(forward(dialect="bvlc"), expected)
    assert_close(forward(), expected)
    trained = ("--model", "deploy.prototxt", "--weights", model)
    logs = succeed(project, "export", *trained, "-o", "net.onnx").log
    logs += succeed(project, "port", *trained, "-o", "port").log
    assert "Crop has no" not in logs
    assert_close(run_onnx([{"x": x.numpy()}]), expected)
    assert_close(run_port([{"x": x.numpy()}]), expected)

    from caffelike import pycaffe

    with glog.collected_warnings() as warnings:
        pycaffe.Net("deploy.prototxt", model, pycaffe.TEST).forward()
        assert not warnings
        pycaffe.Net("deploy.prototxt", pycaffe.TEST).forward()
        assert len(warnings) == 1
    old = pycaffe.Net("deploy.prototxt", pycaffe.TEST)
    old.forward(x=x.numpy())
    old.copy_from(model)
    assert_close([[old.forward(x=x.numpy())["cut"]]], expected)

    # What we write needs neither the flag nor the weights to say so, and BVLC Caffe reads it.
    for source in (("--model=net.prototxt", "--dialect=hed"), trained):
        succeed(project, "export", *source, "-o", "ours.prototxt")
        assert "dialect:" not in Path("ours.prototxt").read_text()
        assert_close(forward("ours.prototxt", dialect="bvlc"), expected)


def test_a_test_net_has_the_dialect_of_its_solvers_train_net(project):
    project.write(TRAINING.replace('top: "loss"', 'top: "loss" dialect: "hed"'))
    Path("deploy.prototxt").write_text(DEPLOY)
    Path("solver.prototxt").write_text(
        project.SOLVER.replace("net:", 'test_net: "deploy.prototxt" test_iter: 1 train_net:')
        + " test_interval: 9"
    )
    solver = caffelike.load_solver("solver.prototxt")
    assert solver.test_nets[0].graph.steps[-1].spec.crop_param.offset == [5, 2]
    succeed(project, "export", "--solver=solver.prototxt", "-o", "ours.prototxt")
    assert re.findall(r"offset: (\d)", Path("ours.prototxt").read_text()) == ["5", "2"]


def test_a_saved_net_says_what_it_does_not_show(project):
    project.write(SIGMOID)
    caffelike.load_net("net.prototxt", dialect="rcf").save_prototxt("saved.prototxt")
    x, y = torch.randn(2, 1, 2, 3), torch.tensor(EDGES).reshape(2, 6)
    expected = caffelike.load_net("net.prototxt", dialect="rcf")(x, y).loss
    assert caffelike.load_net("saved.prototxt")(x, y).loss == expected


def test_posenet_takes_float_data_as_the_label(project):
    project.write(POSE_NET)
    assert project.command("check", "net.prototxt", "--shape=3,4,4").code == 0
    write_poses()
    net = caffelike.load_net("net.prototxt", "TRAIN", seed=1)
    labels = torch.cat([net.inspect({}, ["label"])["label"] for _ in range(3)])
    assert np.array_equal(labels, POSES[[0, 1, 2, 3, 4, 0], :, None, None])


def test_a_pose_of_another_length_is_named(project):
    project.write(POSE_NET)
    write_poses([[1, 2, 3], [1, 2]])
    assert "record '00000001': it has 2 values in float_data" in project.refusal()


def test_float_data_that_bvlc_would_ignore_gets_a_warning(project):
    project.write(POSE_DATA + dense("scores", "data") + softmax_loss())
    write_poses()
    assert "--dialect posenet" in project.train()
    assert "--dialect posenet" not in project.train("--dialect=bvlc")
