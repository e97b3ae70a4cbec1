import subprocess
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import caffelike
from caffelike import devices
from caffelike.errors import MachineError
from caffelike.formats.schema import SolverParameter
from caffelike.net.capture.cuda_graph import graphed
from tests.nets import classify, conv, data, dummy, layer
from tests.parity.cases import CASES
from tests.runs import LONG_RUN, RANDOM_NET, RESIDUAL, assert_resumes_exactly, results_from

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
# Parity cases that add nothing here, and those that need values by their nature.
ALIKE = ("filler", "policy", "long", "model-wrn-a")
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


@pytest.mark.cuda
@pytest.mark.parametrize("flag", ["--nocuda-graph", "--cuda-graph"])
def test_a_deterministic_run_resumes_exactly_on_a_gpu(project, flag):
    project.write(RESIDUAL)
    assert_resumes_exactly(project, "--gpu=0", "--deterministic", flag)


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
    on_gpu = project.train("--gpu=0", "--replay-dropout", **LONG_RUN, snapshot=4)
    on_cpu = project.train("-snapshot=run_iter_4.solverstate", "--replay-dropout", **LONG_RUN)
    found, expected = (
        [float(r.split()[-1]) for r in results_from(log, 4)] for log in (on_cpu, on_gpu)
    )
    assert found == pytest.approx(expected, rel=2e-4)


@pytest.fixture
def card(monkeypatch):
    """One card that NVML counts. A test says what else torch finds."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Old Card")

    def fail_with(text, capability=(6, 1)):
        def fail(index):
            warnings.warn("torch's own long advice", stacklevel=1)
            raise torch.AcceleratorError(f"CUDA error: {text}\nand many more lines")

        monkeypatch.setattr(devices, "_run_a_kernel", fail)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)

    return fail_with


def assert_gives_way(project, *words):
    refusal, log = project.refusal("-gpu", "0"), project.train(solver_mode="GPU")
    [notice] = [line for line in log.splitlines() if "so training runs on the CPU" in line]
    assert all(word in refusal and word in notice for word in words)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("capability", "advice"),
    [((6, 1), "cu126"), ((3, 5), "no build of torch"), ((13, 0), "the newest CUDA build")],
)
def test_a_card_without_kernels_names_the_wheel(project, card, capability, advice):
    card("no kernel image is available for execution on the device", capability)
    assert_gives_way(project, "no kernels for a Old Card", advice)


@pytest.mark.filterwarnings("error")
def test_an_old_driver_is_named(project, card, monkeypatch):
    def is_available():
        warnings.warn("The NVIDIA driver is too old (found 11040). Please update", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert_gives_way(project, "too old (found 11040)", "update the NVIDIA driver", "cu126")


def test_a_wheel_without_cuda_is_named_beside_a_card(project, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    assert_gives_way(project, "built without CUDA")


def test_a_card_that_others_have_filled(project, card):
    card("out of memory")
    assert "other programs fill GPU 0" in project.refusal("-gpu", "0", code=MachineError.exit_code)


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_cudas_own_allocations_may_fail_too(project, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(torch.nn.functional, "linear", fail)
    assert "out of memory; a smaller" in project.refusal(code=MachineError.exit_code)


def test_an_old_script_runs_on_the_device_that_the_environment_names(project, monkeypatch):
    assert "Use CPU." in project.train("-gpu", "0", "--device", "cpu")
    monkeypatch.setenv("CAFFELIKE_DEVICE", "cpu")
    assert "Use CPU." in project.train("-gpu", "all", solver_mode="GPU")
    model = "-model=net.prototxt", "-weights=run_iter_4.caffemodel"
    assert project.command("test", *model, "-gpu", "3").code == 0
    features = "run_iter_4.caffemodel", "net.prototxt", "hidden", "out", "1", "lmdb", "GPU", "1"
    assert project.command("extract-features", *features).code == 0
    assert project.command("shim", "bin").code == 0
    launcher = ["bin/caffe", "train", "-solver=solver.prototxt", "-gpu=0,1"]
    done = subprocess.run(launcher, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Training on 2 ranks" in done.stderr  # Or the batch would be half the original's.
    assert "as many devices as --gpu 0,1" in project.refusal("-gpu=0,1", "--device=cuda:1")


def test_cudnns_flags_can_be_read_while_tf32_is_off():
    with caffelike.true_float32():
        assert torch.backends.cudnn.rnn.fp32_precision == "ieee"
        with torch.backends.cudnn.flags(enabled=True):
            pass


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_gpu_takes_channels_last_only_for_its_tensor_cores(project, precision):
    project.write(data() + conv("c", "data") + classify("c"))
    solver, tops = caffelike.load_solver("solver.prototxt", device="cuda", precision=precision), []
    solver.net.layers.c.register_forward_hook(lambda *call: tops.append(call[-1]))
    solver.step()
    assert tops[0].is_contiguous() == (precision == "float32")


@pytest.mark.cuda
def test_a_function_that_reads_back_is_left_out_of_a_graph():
    one = torch.ones(1, device=devices.demand_device("cuda"))
    function = graphed(lambda x: [x * 2 if x.sum() > 0 else x * 3], [one], [])
    assert [function(x)[0].item() for x in (one, -one)] == [2, -3]


@pytest.mark.cuda
def test_a_batch_of_another_shape_leaves_no_autograd_behind(project, data_folder):
    CASES["data-mixed-sizes-one-by-one"].write(project.folder, data_folder)
    solver = caffelike.load_solver("solver.prototxt", device="cuda", cuda_graph=True)
    solver.step(5)
    assert not solver._monitor.losses._values.requires_grad
