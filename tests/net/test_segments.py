"""Commands give the same numbers in onnxruntime, and open a session only where it pays."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from caffelike import load_net
from caffelike.export import session
from caffelike.export.to_onnx import runtime
from caffelike.net import segments
from caffelike.runtime import tuned_process
from tests.nets import classify, conv, data, dense, in_place

SCALE = 'scale_param { bias_term: true filler { type: "gaussian" } }'
START = data(transform="scale: 0.01") + conv("a", "data", options="kernel_size: 3")
END = in_place("Scale", "a", SCALE) + in_place("ReLU", "a") + dense("b", "a", 40) + classify("b")
NETS = {
    "labels pass through a Split": START + END,
    "a fused pair is half in the session": START
    + in_place("BatchNorm", "a", "batch_norm_param { use_global_stats: false }")
    + END,
}


@pytest.fixture
def answers(monkeypatch):
    """Those of all sessions. None is a refusal."""
    found, call = [], session.OnnxSession.__call__

    def recorded(*given):
        found.append(call(*given))
        return found[-1]

    monkeypatch.setattr(session.OnnxSession, "__call__", recorded)
    return found


@torch.no_grad()
@tuned_process()
def losses(passes=None):
    net = load_net("net.prototxt", seed=1)
    if passes:
        session.accelerate(net, passes)
    return [net.run({}).loss.item() for _ in range(3)]


@pytest.mark.parametrize("name", NETS)
def test_a_long_run_is_in_a_session_from_its_first_pass(project, answers, name):
    project.write(NETS[name])
    assert losses(10**6) == pytest.approx(losses(), rel=1e-5)
    assert len(answers) >= 3
    assert None not in answers


def test_torch_has_its_threads_whenever_it_makes_the_pass(project, monkeypatch):
    project.write(START + END)
    monkeypatch.setattr(session, "_MOST_OF_A_PASS", 0)
    net, threads = load_net("net.prototxt"), []
    broken = {"data": torch.full(net.graph.steps[0].tops[0].shape, torch.nan)}
    with torch.no_grad(), tuned_process():
        torch.set_num_threads(2)
        session.accelerate(net, 10**6)
        for inputs in {}, {}, broken, {}:
            net.run(inputs)
            threads.append(torch.get_num_threads())
    assert threads == [2, 1, 2, 1]


def test_a_short_run_opens_none(project, answers):
    project.write(START + END)
    assert losses(3) == losses()
    assert not answers


def test_a_session_that_disagrees_is_tried_once(project, answers, monkeypatch):
    project.write(START + END)
    monkeypatch.setattr(segments, "_TOLERANCE", -1)
    assert losses(10**6) == pytest.approx(losses(), rel=1e-5)
    assert len(answers) == 1


def test_a_session_needs_no_array_that_it_was_opened_with(project, answers, monkeypatch):
    project.write(START + END)
    open_session = runtime.open_session

    def spoiling(model, external, **options):
        copies = {name: array.copy() for name, array in external.items()}
        opened = open_session(model, copies, **options)
        assert copies
        for array in copies.values():
            array.fill(np.nan)
        return opened

    monkeypatch.setattr(runtime, "open_session", spoiling)
    assert losses(10**6) == pytest.approx(losses(), rel=1e-5)
    assert len(answers) == 3


def test_a_net_without_a_seed_fills_what_its_model_lacks(project):
    project.write(START)
    (first := load_net("net.prototxt")).save_weights("a.caffemodel")
    project.write(START + END)
    layers = load_net("net.prototxt", weights="a.caffemodel").layers
    assert torch.equal(layers["a"].weight, first.layers["a"].weight)
    assert layers["b"].weight.all()


def test_the_first_session_of_a_process_leaves_denormals_flushed(project):
    project.write(START)
    load_net("net.prototxt").export("net.onnx")
    code = """from caffelike import runtime
from caffelike.export.to_onnx.runtime import open_session
with runtime.flushing_denormals():
    before = runtime.flushes_denormals()
    open_session("net.onnx")
    assert runtime.flushes_denormals() == before"""
    subprocess.run([sys.executable, "-c", code], check=True)
