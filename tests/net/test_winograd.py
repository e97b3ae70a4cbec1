"""Winograd's backward pass gives the gradients of the direct one."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import caffelike
from caffelike.net import winograd
from caffelike.net.fusions import find_fusions
from tests.nets import conv, dummy, layer
from tests.parity.cases import CASES
from tests.parity.outcome import Outcome, assert_same, run_ours

SQUARES = layer(
    "Reduction", "loss", "wide", rest="loss_weight: 1 reduction_param { operation: SUMSQ }"
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kernel=st.sampled_from([3, 5]),
    sizes=st.tuples(st.integers(1, 5), st.just(6), st.integers(5, 14), st.integers(5, 14)),
    pads=st.tuples(st.integers(0, 5), st.integers(0, 5)),
    groups=st.integers(1, 3),
    has_bias=st.booleans(),
    is_frozen=st.booleans(),
    is_first=st.booleans(),
)
def test_any_geometry(
    project, monkeypatch, kernel, sizes, pads, groups, has_bias, is_frozen, is_first
):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS", {(3, 3): 1, (5, 5): 1})
    monkeypatch.setattr(winograd, "_FEWEST_TILES", 1)
    monkeypatch.setattr(winograd, "_MOST_PADDING", 16)
    monkeypatch.setattr(winograd, "_VALUES_IN_CACHE", 10_000)
    options = f"kernel_size: {kernel} pad_h: {pads[0]} pad_w: {pads[1]} group: {groups}"
    frozen = "param { lr_mult: 0 }" if is_frozen and not is_first else ""
    project.write(
        dummy("drawn", sizes)
        + layer("AbsVal" if is_first else "Scale", "x", "drawn")
        + conv("wide", "x", 4 * groups, f"{options} bias_term: {has_bias}", frozen)
        + SQUARES
    )
    direct, fast = (caffelike.load_net("net.prototxt", "TRAIN", seed=1) for _ in range(2))
    fast.fusions = find_fusions(fast.graph, with_winograd=True)
    assert [step.name for step in fast.fusions] == ["wide"]
    assert fast.learn({}).loss == direct.learn({}).loss
    for found, expected in zip(fast.parameters(), direct.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None)
        if found.grad is not None:
            assert torch.dist(found.grad, expected.grad) <= 2e-5 * expected.grad.norm()


@pytest.mark.parametrize(("cpu", "expected"), [("AVX2", {"three", "five"}), ("AVX512", set())])
def test_either_way_gives_caffes_numbers(project, data_folder, monkeypatch, cpu, expected):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: cpu)
    name, taken, convolve = "model-wide-convolutions", set(), winograd.convolve

    def noted(layer, bottoms):
        taken.add(layer.spec.name)
        return convolve(layer, bottoms)

    monkeypatch.setattr(winograd, "convolve", noted)
    ours = run_ours(project, CASES[name], data_folder, "--device cpu")
    assert taken == expected
    assert_same(ours.sketched(), Outcome.load(name, CASES[name].fingerprint))
