"""torch's fused LSTM, with timesteps added for the resets, gives what the plain loop gives."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import caffelike
from tests import nets


@pytest.fixture
def fused_calls(monkeypatch):
    calls, lstm = [], torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda *a, **k: calls.append(1) or lstm(*a, **k))
    return calls


def two_nets(project, steps, streams, *, has_static=False, is_exposed=False, width=4):
    shapes = {"x": (steps, streams, 2, 3), "cont": (steps, streams)}
    shapes |= {"static": (streams, 5)} if has_static else {}
    shapes |= dict.fromkeys(("h0", "c0"), (1, streams, width)) if is_exposed else {}
    block = f"recurrent_param {{ num_output: {width} expose_hidden: {is_exposed} {nets.XAVIER} }}"
    tops = "y h c" if is_exposed else "y"
    project.write(nets.given(**shapes) + nets.layer("LSTM", "lstm", " ".join(shapes), tops, block))
    fused, plain = (caffelike.load_net("net.prototxt", "TRAIN", seed=1) for _ in range(2))
    plain.fusions = {}
    return fused, plain, shapes


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(
    steps=st.integers(1, 7),
    streams=st.integers(1, 4),
    resets=st.sampled_from([0, 0.3, 1]),
    has_static=st.booleans(),
    is_exposed=st.booleans(),
)
def test_resets_anywhere(project, fused_calls, steps, streams, resets, has_static, is_exposed):
    *both, shapes = two_nets(project, steps, streams, has_static=has_static, is_exposed=is_exposed)
    fused_calls.clear()
    random = torch.Generator().manual_seed(0)
    for _ in range(2):  # The second pass starts from the state that the first has left.
        inputs = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
        inputs["cont"] = (torch.rand(steps, streams, generator=random) >= resets).float()
        leaves = [inputs[name].requires_grad_() for name in ("x", "static") if name in inputs]
        pull, results = torch.randn(steps, streams, 4, generator=random), []
        for net in both:
            outputs = net(**inputs)
            gradients = torch.autograd.grad(outputs["y"], [*leaves, *net.parameters()], pull)
            results.append([*outputs.values(), *gradients])
        torch.testing.assert_close(*results, rtol=1e-5, atol=2e-6)
    assert len(fused_calls) == 2


@pytest.mark.parametrize(("cont", "width"), [(0.5, 4), (1, 256)], ids=["soft cont", "wide"])
def test_the_plain_loop_stays(project, fused_calls, cont, width):
    net, _, shapes = two_nets(project, 3, 2, width=width)
    net(torch.ones(shapes["x"]), torch.full(shapes["cont"], float(cont)))
    assert not fused_calls
