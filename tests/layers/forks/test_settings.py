"""The forks' fields in Caffe's own blocks: data, rates, and those that only tune."""

import re

import cv2
import numpy as np
import pytest
import torch

import caffelike
from tests.nets import PERCEPTRON, XAVIER, classify, conv, data, dummy, in_place, layer, pool
from tests.runs import assert_resumes_exactly
from tests.workspace import colour_images, run_caffe

STRETCHED = "crop_size: 8 mirror: true img_rand_resize_lower: 9 img_rand_resize_upper: 30 "
STRETCHED += "vertical_stretch_lower: 0.7 vertical_stretch_upper: 1.3 scale: 0.01"


def shuffled(net):
    return net.replace("backend", "shuffle: true backend")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("rampup_interval: 2 rampup_lr: 0.002", [0.002, 0.004, 0.01, 0.01]),
        ("warmup_iter: 2 warmup_start_lr: 0.002", [0.002, 0.006, 0.01, 0.01]),
        ('lr_policy: "poly" power: 1 min_lr: 0.002', [0.01, 0.008, 0.006, 0.004]),
        ('lr_policy: "exp" gamma: 0.5 min_lr: 0.003', [0.01, 0.005, 0.003, 0.003]),
        (
            'lr_policy: "multifixed" stagelr: [0.03, 0.02] stageiter: [1, 2]',
            [0.03, 0.03, 0.02, 0.02],
        ),
    ],
)
def test_rates(project, settings, expected):
    solver = (
        project.SOLVER.replace('lr_policy: "fixed"', "") if "policy" in settings else project.SOLVER
    )
    solver = solver.replace("base_lr: 0.01", "") if "multifixed" in settings else solver
    project.write(solver=f"{solver} {settings}")
    assert list(map(float, re.findall(r"lr = (\S+)", project.train()))) == pytest.approx(expected)


@pytest.mark.parametrize(("policy", "eta"), [("scale", 0.5), ("clip", 0.001), ("clip", 9)])
def test_larc_with_rising_momentum(project, policy, eta):
    blob = "blobs { shape { dim: 2 } data: [3, 4] } parameter_param { shape { dim: 2 } }"
    project.write(layer("Parameter", "w", rest=f"loss_weight: 2 param {{ lr_mult: 7 }} {blob}"))
    fields = {"larc": True, "larc_policy": policy, "larc_eta": eta, "weight_decay": 0.1}
    fields |= {"momentum": 0.5, "momentum_policy": "poly", "max_momentum": 0.9}
    solver = caffelike.load_solver("solver.prototxt", fields)
    solver.step(3)
    weights, gradient, velocity = np.array([3.0, 4]), np.array([2.0, 2]), 0
    for momentum in (0.5, 0.6, 0.7):
        local = (1 - momentum) * eta * np.linalg.norm(weights) / np.linalg.norm(gradient)
        rate = 0.01 * local if policy == "scale" else min(0.01, local)
        velocity = momentum * velocity + rate * (gradient + 0.1 * weights)
        weights = weights - velocity
    assert solver.net.layers.w.weight.tolist() == pytest.approx(weights)


def test_shuffling_gives_each_record_once_in_each_new_order(project):
    project.write(shuffled(data(batch=11, transform="")))
    net, expected = (
        caffelike.load_net("net.prototxt", seed=0),
        colour_images(11, 12, 10, seed=1).tolist(),
    )
    first, second = (net()["data"].tolist() for _ in range(2))
    assert expected != first != second
    assert sorted(first) == sorted(second) == sorted(expected)


@pytest.mark.parametrize(
    "transform",
    [STRETCHED, "crop_size: 6 scale: 0.01 random_aspect_ratio_param { aspect_ratio_change: 0.75 }"],
)
@pytest.mark.parametrize("source", ["large", "level_train"])
def test_shuffled_and_resized_data_resumes_exactly(project, source, transform):
    net = shuffled(data(source, transform=transform)) + classify("data")
    project.write(net.replace("LMDB", "LEVELDB") if "level" in source else net)
    assert_resumes_exactly(project)


@pytest.mark.parametrize(
    ("settings", "size", "method"),
    [
        ("img_rand_resize_lower: 20 img_rand_resize_upper: 20", (20, 22), cv2.INTER_NEAREST),
        ("horizontal_stretch_lower: 2 horizontal_stretch_upper: 2", (40, 44), cv2.INTER_NEAREST),
        (
            "horizontal_stretch_lower: 2 horizontal_stretch_upper: 2 allow_upscale: true",
            (80, 44),
            cv2.INTER_CUBIC,
        ),
        (
            "random_resize_param { min_size: 30 max_size: 30 resize_param { interp_mode: AREA } }",
            (30, 33),
            cv2.INTER_AREA,
        ),
        ("random_aspect_ratio_param { max_attempt: 0 }", (8, 8), cv2.INTER_LINEAR),
    ],
)
def test_resizing_then_the_centre_crop_then_the_mean(project, settings, size, method):
    project.write(data("large", 1, f'crop_size: 8 mean_file: "data/large.binaryproto" {settings}'))
    images = colour_images(19, 44, 40, seed=3)
    resized = cv2.resize(images[0].transpose(1, 2, 0), size, interpolation=method).transpose(
        2, 0, 1
    )
    left, top = ((length - 8) // 2 for length in size)
    expected = resized[:, top : top + 8, left : left + 8] - images.mean(0)[:, 18:26, 16:24]
    found = caffelike.load_net("net.prototxt")()["data"][0]
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float32))


def test_fields_that_only_tune_get_one_line_and_change_nothing(project):
    project.train(snapshot_prefix="plain")
    tuned = PERCEPTRON.replace("backend", "cache: true backend").replace(
        '"TanH"', '"TanH" forward_type: FLOAT16'
    )
    project.write("default_forward_type: FLOAT16 global_grad_scale: 1000" + "\n" + tuned)
    [line] = [line for line in project.train().splitlines() if "only tune" in line]
    assert line.endswith("cache, forward_type, default_forward_type, global_grad_scale")
    nets = (
        caffelike.load_net("net.prototxt", weights=f"{p}_iter_4.caffemodel")
        for p in ("plain", "run")
    )
    torch.testing.assert_close(*(net.state_dict() for net in nets), rtol=0, atol=0)


@pytest.mark.caffe
def test_caffe_loads_a_model_trained_with_a_forks_fields(project):
    project.write(shuffled(PERCEPTRON))
    project.train()
    project.write(PERCEPTRON)
    flags = ["test", "-model=net.prototxt", "-weights=run_iter_4.caffemodel", "-iterations=1"]
    losses = (
        re.search(r"Loss: (\S+)", log)[1]
        for log in (project.command(*flags).log, run_caffe(".", flags))
    )
    ours, caffes = map(float, losses)
    assert ours == pytest.approx(caffes, rel=2e-4)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (layer("BN", "x", "data"), "two forks have a BN layer"),
        (pool("x", "data", "kernel_size: 2 ceil_mode: true round_mode: FLOOR"), "disagree"),
        (
            layer(
                "InfogainLoss", "x", "data label", rest="loss_param { weight_by_label_freqs: true }"
            ),
            "InfogainLoss does not support weight_by_label_freqs",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(project, net, message):
    project.write(data() + net)
    assert message in project.refusal()


def test_a_small_segnet_learns(project):
    def stage(name, bottom):
        block = "bn_param { scale_filler { value: 1 } shift_filler { value: 0.001 } }"
        return (
            conv(name, bottom, 6, "kernel_size: 3 pad: 1", fillers=XAVIER)
            + in_place("BN", name, block)
            + in_place("ReLU", name)
        )

    net = dummy("data", (4, 1, 8, 8)) + layer("Threshold", "label", "data")
    net += stage("encoded", "data") + pool("p", "encoded", "kernel_size: 2 stride: 2", "p mask")
    net += layer("Upsample", "up", "p mask") + stage("decoded", "up")
    net += conv("scores", "decoded", 2, "kernel_size: 1")
    weighting = "loss_param { weight_by_label_freqs: true class_weighting: [1, 1.1] }"
    project.write(net + layer("SoftmaxWithLoss", "loss", "scores label", rest=weighting))
    solver = caffelike.load_solver(
        "solver.prototxt", {"base_lr": 0.1, "momentum": 0.9, "average_loss": 10}
    )
    assert solver.step(150) < 0.5 * np.log(2)  # Half of what guessing costs.
