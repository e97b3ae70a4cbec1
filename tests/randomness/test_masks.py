"""cuRAND's stream, and which masks a run takes."""

import copy
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from caffelike import devices, pycaffe
from caffelike.pycaffe import process
from caffelike.randomness.curand import CurandStream
from caffelike.randomness.generators import Randomness
from caffelike.randomness.stream import RandomStream
from tests.nets import dummy, layer, pool
from tests.runs import RANDOM_NET, assert_resumes_exactly, results_from

CPU = devices.CPU
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# What libcurand gives for this seed.
SEED, FIRST_WORDS = 1701, [3733719883, 1086033670, 26874742, 3821442470]
MASK = dummy("ones", (64,), "value: 1") + layer("Dropout", "y", "ones")


def first_lane(count):
    """XORWOW as Marsaglia wrote it, with cuRAND's seeding."""
    low, high = 1099087573 * (SEED ^ 0xAAD26B49), 2591861531 * 0xF7DCEFDD
    v = [123456789 + low, 362436069 ^ low, 521288629 + high, 88675123 ^ high, 5783321 + low]
    v = [word % 2**32 for word in v]
    for step in range(1, count + 1):
        t = v[0] ^ v[0] >> 2
        v = [*v[1:], (v[4] ^ v[4] << 4 ^ t ^ t << 1) % 2**32]
        yield (v[4] + 6615241 + low + high + 362437 * step) % 2**32


def fractions(words):
    return (np.array(list(words)).astype(np.float32) * 2**-32 + np.float32(2**-33)).tolist()


def curand_mask(seed):
    return CurandStream(seed).keep_mask(64, 0.5, CPU).tolist()


def cpu_mask(seed):
    return RandomStream(seed).bernoulli(64, 0.5).tolist()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_calls_of_any_size_continue_one_stream(monkeypatch, kind):
    whole = CurandStream(SEED).uniform(4096 * 300, CPU)
    assert whole[:4].tolist() == fractions(FIRST_WORDS)
    assert whole[::4096].tolist() == fractions(first_lane(300))
    monkeypatch.setitem(devices.PROFILES, "cpu", devices.PROFILES[kind])
    stream, parts = CurandStream(SEED), []
    for size in (3, 0, 4093, 126976, 1, 500_000, 597_727):
        stream = copy.copy(stream) if size == 597_727 else stream  # A copy has only the offset.
        parts.append(stream.uniform(size, CPU))
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_stream_is_the_same_on_any_device(project, device):
    device = caffelike.load_solver("solver.prototxt", device=device).device
    words = list(first_lane(4200))  # More rows than a GPU makes at once.
    mask = CurandStream(SEED).keep_mask(4096 * len(words), 0.25, device)
    assert mask[::4096].tolist() == [word > 2**30 for word in words]
    end = CurandStream(SEED, len(mask) - 5000).keep_mask(5000, 0.25, CPU)
    assert torch.equal(mask[-5000:].cpu(), end)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("mode", "replay", "expected"),
    [
        ("GPU", None, curand_mask),
        ("CPU", None, cpu_mask),
        (None, None, cpu_mask),
        ("GPU", True, cpu_mask),
    ],
)
def test_the_solver_chooses_the_masks_and_the_device_does_not(
    project, device, mode, replay, expected
):
    project.write(MASK)
    solver = caffelike.load_solver(
        "solver.prototxt", {"solver_mode": mode}, device=device, replay_dropout=replay
    )
    assert solver.net()["y"].bool().tolist() == expected(5)


def test_a_script_chooses_the_masks_by_its_mode(project, monkeypatch):
    monkeypatch.setattr(process, "state", process.State())
    project.write(MASK)
    net = pycaffe.Net("net.prototxt", pycaffe.TRAIN)
    for set_mode, expected in (pycaffe.set_mode_gpu, curand_mask), (pycaffe.set_mode_cpu, cpu_mask):
        pycaffe.set_random_seed(9)
        set_mode()
        assert (net.forward()["y"] > 0).tolist() == expected(9)


def test_each_rank_adds_its_number_to_the_seed():
    randomness = Randomness(5, rank=2, ranks=3)
    randomness.gpu_mode = True
    randomness.part_from_other_ranks()
    assert randomness.keep_mask((64,), CPU, 0.5).tolist() == curand_mask(7)


@pytest.mark.parametrize("device", DEVICES)
def test_stochastic_pooling_takes_a_word_for_each_top_element(project, device):
    stochastic = pool("y", "x", "pool: STOCHASTIC kernel_size: 2 stride: 2")
    project.write('input: "x" input_dim: [1, 1, 2, 8]' + stochastic)
    net = caffelike.load_net("net.prototxt", "TRAIN", seed=SEED, device=device)
    x = torch.tensor([[1.0, 2] * 4, [3, 4] * 4]).view(1, 1, 2, 8).to(net.placement.device)
    # The fractions are 0.87, 0.25, 0.006 and 0.89, and the running sums 1, 3, 6 and 10.
    assert net(x)["y"].flatten().tolist() == [4, 2, 1, 4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["CPU", "GPU"])
def test_the_hint_repeats_an_unseeded_run(project, device, mode):
    project.write(RANDOM_NET)
    first = project.train("--device", device, solver_mode=mode, random_seed=-1)
    hint = re.search("; (.*) repeats this run", first)[1]
    assert ("--noreplay-dropout" in hint) == (device == "cuda")
    again = project.train("--device", device, *hint.split(), solver_mode=mode)
    assert results_from(again, 0) == results_from(first, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_in_gpu_mode_resumes_exactly(project, device):
    project.write(RANDOM_NET)
    assert_resumes_exactly(project, "--device", device, solver_mode="GPU")


def test_a_snapshot_without_curands_stream_keeps_the_masks_that_it_had(project):
    """losses.txt is of the unbroken run, on the CPU, of the release that wrote the snapshot."""
    shutil.copytree(Path(__file__).parents[1] / "stored/masks-v1", ".", dirs_exist_ok=True)
    expected = np.loadtxt("losses.txt")
    for start in (2, 4):  # The second snapshot is one that the resumed run writes.
        log = project.train("--device", "cpu", "-snapshot", f"run_iter_{start}.solverstate")
        losses = list(map(float, re.findall(r", loss = (\S+)", log)))
        assert losses == pytest.approx(expected[start:], rel=2e-4)
