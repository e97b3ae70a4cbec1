"""Layers whose expected values are worked out by the formulas of their forks' sources."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffelike
from tests.nets import dense, given, layer, softmax_loss
from tests.runs import results_from
from tests.workspace import colour_images, png

FILLERS = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'


def load(project, text):
    project.write(text)
    return caffelike.load_net("net.prototxt", seed=0)


def test_each_squared_difference_has_its_weight(project):
    loss = layer("WeightedEuclideanLoss", "loss", "a b w")
    net = load(project, given(a=(2, 2), b=(2, 2), w=(2, 2)) + loss)
    a = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)
    found = net(a=a, b=torch.zeros(2, 2), w=torch.tensor([[2, 0], [0.5, 1]])).loss
    assert found.item() == (2 * 1 + 0.5 * 9 + 16) / 4
    assert torch.autograd.grad(found, a)[0].tolist() == [[1, 0], [0.75, 2]]
    with pytest.raises(caffelike.InputError, match="a weight for each value"):
        load(project, given(a=(2, 2), b=(2, 2), w=(2,)) + loss)


def test_segnets_accuracy_counts_the_void_label_as_wrong(project):
    accuracy = layer("Accuracy", "accuracy", "x label", "accuracy per_class_accuracy")
    net = load(project, given(x=(4, 2), label=(4,)) + accuracy)
    found = net(
        x=torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]]), label=torch.tensor([0, 1, 1, 2.0])
    )
    assert (found["accuracy"].item(), found["per_class_accuracy"].tolist()) == (0.5, [1, 0.5])


def listed(fields, transform=""):
    Path("a.png").write_bytes(png(colour_images(1, 8, 18, seed=0)[0]))
    Path("list.txt").write_text("a.png 0")
    block = f'image_data_param {{ source: "list.txt" batch_size: 1 {fields} }}'
    return layer("ImageData", "data", "", "data label", f"{block} transform_param {{{transform}}}")


@pytest.mark.parametrize("method", [cv2.INTER_LINEAR, cv2.INTER_CUBIC])
def test_new_dim_is_the_shorter_side_and_a_half_rounds_up(project, method):
    net = load(project, listed(f"new_dim: 2 bicubic: {method == cv2.INTER_CUBIC}"))
    expected = cv2.resize(cv2.imread("a.png"), (5, 2), interpolation=method)
    np.testing.assert_array_equal(net()["data"][0], expected.transpose(2, 0, 1))


def test_predict_follows_new_dim(project):
    net = listed("new_dim: 12", "crop_size: 10") + dense("scores", "data") + softmax_loss()
    load(project, net).save_weights("w.caffemodel")
    result = project.command("predict", "--weights=w.caffemodel", "a.png")
    assert "resized to a shorter side of 12, cropped to the central 10 x 10" in result.log
    with pytest.raises(caffelike.InputError, match="new_dim does not go with new_height"):
        load(project, listed("new_dim: 2 new_height: 3 new_width: 3"))


@pytest.mark.parametrize("streams", [1, 2])
def test_an_lstm_with_a_second_bottom_carries_its_state(project, streams):
    block = f"lstm_param {{ num_output: 3 batch_size: {streams} {FILLERS} }}"
    count = 4 * streams
    net = load(
        project, given(x=(count, 2), clip=(count,)) + layer("Lstm", "y", "x clip", rest=block)
    )
    weight, hidden_weight, bias = net.parameters()
    cell = hidden = torch.zeros(streams, 3)
    random, clip = torch.Generator().manual_seed(0), torch.tensor([1.0, 1, 0, 1] * streams)
    for _ in range(2):
        x, before, gates = torch.randn(count, 2, generator=random), [], []
        for step, row in enumerate(x.view(4, streams, 2)):
            kept = clip[step : step + streams, None]
            gates.append(row @ weight.T + bias + kept * hidden @ hidden_weight.T)
            before.append(hidden)
            i, f, o, g = gates[-1].chunk(4, 1)
            cell = kept * f.sigmoid() * cell + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * cell.tanh()
        expected, found = torch.cat([*before[1:], hidden]), net(x=x, clip=clip)["y"]
        torch.testing.assert_close(found, expected)
        of_weight, *of_gates = torch.autograd.grad(expected.sum(), [weight, *gates])
        of_hidden_weight = torch.cat(of_gates[1:]).T @ torch.cat(before[1:])
        of_hidden_weight += of_gates[0][:1].T @ before[0][:1]
        gradients = torch.autograd.grad(found.sum(), [weight, hidden_weight])
        torch.testing.assert_close(gradients, (of_weight, of_hidden_weight))
        cell, hidden = cell.detach(), hidden.detach()


def test_an_lstm_with_a_second_bottom_resumes_and_passes_gradcheck(project):
    fillers = 'data_filler { type: "gaussian" } data_filler { value: 1 }'
    block = f"dummy_data_param {{ shape {{ dim: [4, 2] }} shape {{ dim: 4 }} {fillers} }}"
    net = layer("DummyData", "data", "", "x clip", block)
    net += layer("Lstm", "y", "x clip", rest=f"lstm_param {{ num_output: 2 {FILLERS} }}")
    project.write(net + layer("EuclideanLoss", "loss", "y x"))
    unbroken = project.train(snapshot=2)
    resumed = project.train("-snapshot", "run_iter_2.solverstate")
    assert results_from(resumed, 2) == results_from(unbroken, 2)
    result = project.command("gradcheck", "--model=net.prototxt")
    assert result.code == 0, result.printed
