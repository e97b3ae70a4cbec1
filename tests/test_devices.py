import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import caffelike
from caffelike import devices
from caffelike.formats.schema import SolverParameter
from tests.nets import dummy, layer
from tests.parity.cases import CASES
from tests.test_snapshots import LONG_RUN, RANDOM_NET, results_from

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
# Parity cases that add nothing here, and those that need values by their nature.
ALIKE = ("filler", "policy", "model-wrn-a")
READING_BACK = ("shape-filter", "format-debug")


class OneDevicePerOperation(TorchDispatchMode):
    """Stricter than the meta kernels, many of which take tensors from anywhere."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        # CUDA, too, accepts a CPU scalar as an operand.
        devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        assert len(devices) <= 1, f"{operation} mixes {devices}"
        return operation(*args, **kwargs or {})


def test_the_dispatch_mode_catches_a_tensor_left_behind():
    with OneDevicePerOperation(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


@pytest.mark.parametrize(
    "name", [name for name in CASES if not name.startswith(ALIKE + READING_BACK)]
)
def test_a_step_keeps_to_its_device_and_reads_nothing_back(project, data_folder, name):
    """A meta tensor has no values, so a read-back would raise."""
    CASES[name].write(project.folder, data_folder)
    overrides = {"display": 0, "stepvalue": None}
    solver = caffelike.load_solver(
        "solver.prototxt", overrides, device="meta", replay_dropout=name.startswith("model")
    )
    with OneDevicePerOperation():
        solver.iterate({})
        outputs = [net.run({}) for net in (solver.net, *solver.test_nets)]
    assert solver.iteration == 1
    assert all(tensor.is_meta for named in outputs for tensor in (named.loss, *named.values()))


@without_gpu
@pytest.mark.parametrize("mode", ["GPU", ""])
def test_without_a_gpu_training_falls_back_and_says_so(project, mode):
    assert "no CUDA GPU here, so training runs on the CPU" in project.train(solver_mode=mode)
    assert "no CUDA GPU" not in project.train("--device", "cpu", solver_mode=mode)


@without_gpu
@pytest.mark.parametrize("flags", ["-gpu 0", "--gpu=all", "--device cuda"])
def test_a_gpu_that_is_demanded_must_be_there(project, flags):
    assert "GPU 0 was asked for, but CUDA finds none" in project.refusal(*flags.split())


def test_other_devices_are_refused_by_name(project):
    assert "--gpu first: give GPUs' numbers" in project.refusal("-gpu", "first")
    assert "'tpu' is not a device" in project.refusal("--device", "tpu")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "cuda:0"),
        ({"device_id": 1}, "cuda:1"),
        ({"device_id": 3}, "cuda:0"),
        ({"solver_mode": "CPU"}, "cpu"),
    ],
)
def test_the_choice_among_two_gpus(monkeypatch, fields, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "_trouble_with", lambda index: None)
    device, notice = devices.preferred_device(SolverParameter(**fields))
    assert str(device) == expected
    assert bool(notice) == (fields == {"device_id": 3})


def test_tf32_is_off_in_both_passes_and_restored_after(project):
    convolutions, seen = torch.backends.cudnn.conv, []
    solver = caffelike.load_solver("solver.prototxt")
    solver.net.layers.hidden.register_forward_hook(
        lambda *_: seen.append(convolutions.fp32_precision)
    )
    solver.net.layers.hidden.weight.register_hook(
        lambda _: seen.append(convolutions.fp32_precision)
    )
    solver.step()
    assert seen == ["ieee", "ieee"]
    assert convolutions.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32  # The older switch raises if the two are at odds.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_masks_drawn_on_the_device_are_seeded_and_resume(project, device):
    ratio = "dropout_param { dropout_ratio: 0.2 }"
    project.write(dummy("ones", (100, 100), "value: 1") + layer("Dropout", "y", "ones", rest=ratio))
    first, second, resumed = (
        caffelike.load_solver("solver.prototxt", device=device, replay_dropout=False)
        for _ in range(3)
    )
    mask = first.net()["y"]
    assert torch.equal(second.net()["y"], mask)
    assert mask.unique().tolist() == [0, 1.25]
    assert mask.mean().item() == pytest.approx(1, abs=0.02)  # Four standard deviations.
    resumed.restore(first.snapshot()[1])
    following = first.net()["y"]
    assert torch.equal(resumed.net()["y"], following)
    assert not torch.equal(following, mask)


@pytest.mark.cuda
def test_a_run_moves_between_gpu_and_cpu(project):
    project.write(RANDOM_NET)
    on_gpu = project.train("--replay-dropout", **LONG_RUN, solver_mode="GPU", snapshot=4)
    assert " on cuda:0 " in on_gpu.splitlines()[0]
    on_cpu = project.train("-snapshot", "run_iter_4.solverstate", **LONG_RUN)
    found, expected = (
        [float(r.split()[-1]) for r in results_from(log, 4)] for log in (on_cpu, on_gpu)
    )
    assert found == pytest.approx(expected, rel=2e-4)
