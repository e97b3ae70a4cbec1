"""What a run on a GPU does with no flag: TF32, cuDNN's timing, compiling, and falling back."""

import itertools
import re
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
import torch

import caffelike
from caffelike import devices
from caffelike import pycaffe as caffe
from caffelike.formats import binary
from caffelike.formats.schema import StoredState
from caffelike.net.capture import runs
from caffelike.pycaffe import process
from caffelike.solvers import runner
from tests.nets import classify, conv, data, in_place, layer, pool
from tests.runs import RESIDUAL, needs_compiler, results_from, weights_in

pytestmark = pytest.mark.cuda
aten = torch.ops.aten
GPU, UNSEEDED = "--device=cuda", {"random_seed": -1}
TESTED = {"test_iter": 2, "test_interval": 2}


def settings():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision, cudnn.benchmark


@pytest.fixture
def seen(project):
    """torch's settings in each pass of the train net and of the test net."""
    found, before = {True: [], False: []}, settings()

    class Probe(torch.nn.Module):
        def forward(self, x):
            found[self.training].append(settings())
            return x * 1

    caffelike.register_layer("Probe")(Probe)
    project.write(data() + conv("a", "data") + layer("Probe", "b", "a") + classify("b"))
    yield found
    assert settings() == before


def precisions(seen):
    """Of the last pass of each net."""
    assert all(convolutions == products for convolutions, products, _ in seen[True][-2:])
    return seen[True][-1][0], seen[False][-1][0]


@pytest.mark.parametrize(
    ("seed", "flags", "named", "expected"),
    [
        (-1, [], "tf32-train", ("tf32", "ieee")),
        (1, [], None, ("ieee", "ieee")),
        (-1, ["--precision=float32"], None, ("ieee", "ieee")),
        (1, ["--precision=tf32"], "tf32", ("tf32", "tf32")),
    ],
)
def test_the_seed_and_the_flag_decide_the_precision(project, seen, seed, flags, named, expected):
    log = project.train(GPU, *flags, random_seed=seed, **TESTED)
    assert precisions(seen) == expected
    assert re.findall(r"Computing in ([\w-]+)", log) == ([named] if named else [])


def test_a_sweep_trains_seeded_and_unseeded_cells_alike(project, seen):
    project.write(
        project.bytes_of("net.prototxt").decode(), project.SOLVER + " test_iter: 1 test_interval: 4"
    )
    line = "sweep --solver solver.prototxt --vary random_seed=-1,1 -o out"
    assert project.command(*line.split(), GPU).code == 0
    assert {convolutions for convolutions, _, _ in seen[True]} == {"ieee"}


def test_an_older_card_stays_in_float32(project, seen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "Computing in" not in project.train(GPU, **UNSEEDED, **TESTED)
    assert precisions(seen) == ("ieee", "ieee")


def test_the_hint_repeats_the_precision_of_both_nets(project, seen):
    hint = re.search("; (.*) repeats this run", project.train(GPU, **UNSEEDED, **TESTED))[1]
    project.train(GPU, *hint.split(), **TESTED)
    assert precisions(seen) == ("tf32", "ieee")


def test_the_library_trains_in_tf32_and_infers_in_float32(seen):
    solver = caffelike.load_solver("solver.prototxt", UNSEEDED | TESTED, device="cuda")
    solver.step()
    assert precisions(seen) == ("tf32", "ieee")
    solver.net()
    assert precisions(seen) == ("ieee", "ieee")


@pytest.fixture
def script_solver(project, seen):
    process.state.forced_device = devices.demand_device("cuda")
    text = project.SOLVER.replace("random_seed: 5", "test_iter: 1 test_interval: 9")
    (project.folder / "solver.prototxt").write_text(text)
    return lambda: caffe.get_solver("solver.prototxt")


def test_a_script_trains_in_tf32_until_it_sets_a_seed(script_solver, seen):
    (solver := script_solver()).step(1)
    assert precisions(seen) == ("tf32", "ieee")
    solver.net.forward()
    assert precisions(seen) == ("ieee", "ieee")
    caffe.set_random_seed(1)
    solver.step(1)
    assert precisions(seen) == ("ieee", "ieee")


def test_a_script_can_be_held_to_float32(project, script_solver, seen):
    (project.folder / "s.py").write_text("import caffe\ncaffe.SGDSolver('solver.prototxt').step(1)")
    for flags, expected in ([], "tf32"), (["--precision=float32"], "ieee"):
        assert project.command("run", GPU, *flags, "s.py").code == 0
        assert precisions(seen) == (expected, "ieee")


def test_a_scripts_own_pass_replays_no_graph_of_its_solver(script_solver, graph_replays):
    solver = script_solver()
    for _ in range(3):
        solver.net.forward()
        solver.net.backward()
    solver.step(6)
    in_tf32 = set(graph_replays[-4:])
    graph_replays.clear()
    solver.net.forward()
    assert in_tf32
    assert not in_tf32 & set(graph_replays)


@pytest.mark.parametrize("first", ["float32", "tf32-train", "tf32", "bf16"])
def test_a_resumed_run_keeps_its_precision(project, first):
    project.write(RESIDUAL)
    flags, fields = (GPU, "--deterministic"), UNSEEDED | {"snapshot": 2}
    unbroken = project.train(*flags, f"--precision={first}", **fields)
    resumed = project.train(*flags, "-snapshot=run_iter_2.solverstate", **fields)
    assert binary.read_run_state("run_iter_4.solverstate").precision == first
    assert (f"Computing in {first};" in resumed) == (first != "float32")
    assert results_from(resumed, 2) == results_from(unbroken, 2)


def test_a_snapshot_that_names_no_precision_resumes_in_float32(project):
    project.train(GPU, **UNSEEDED, snapshot=2)
    state = StoredState.FromString(project.bytes_of("run_iter_2.solverstate"))
    state.run.ClearField("precision")
    (project.folder / "run_iter_2.solverstate").write_bytes(state.SerializeToString())
    resume = GPU, "-snapshot=run_iter_2.solverstate"
    assert "Computing in" not in project.train(*resume, **UNSEEDED)
    assert "Computing in tf32" in project.train(*resume, "--precision=tf32", **UNSEEDED)


def timed(passes):
    return [benchmark for *_, benchmark in passes]


def test_cudnn_times_only_the_first_pass_of_each_net(project, seen):
    project.train(GPU, **TESTED)
    for passes in seen.values():
        assert timed(passes).count(True) == 1
        assert timed(passes)[-3:] == [False] * 3


def test_cudnn_does_not_time_the_shapes_that_a_script_gives_later(script_solver, seen):
    (solver := script_solver()).step(1)
    assert timed(seen[True])[-1]
    solver.step(1)
    assert not timed(seen[True])[-1]


def test_cudnn_times_nothing_in_a_deterministic_run(project, seen):
    project.train(GPU, "--deterministic", **TESTED)
    assert not any(timed(seen[True] + seen[False]))


def test_cudnn_times_nothing_where_values_decide_shapes(project, seen):
    kept = layer("Filter", "kept", "b label") + layer("Silence", "", "kept")
    project.write((project.folder / "net.prototxt").read_text() + kept)
    project.train(GPU)
    assert not any(timed(seen[True]))


NET = (
    data(transform="scale: 0.01 mean_value: 120")
    + conv("a", "data")  # Before BatchNorm, the gradient of its bias is nothing but rounding.
    + in_place("BatchNorm", "a")
    + pool("pooled", "a", "pool: AVE kernel_size: 3 stride: 2")
    + classify("pooled")
)
LONG = UNSEEDED | {"max_iter": 7, "momentum": 0.9, "weight_decay": 0.0005}


@pytest.fixture
def long_run(project, monkeypatch):
    monkeypatch.setattr(runner, "_TIMED_ITERATIONS", 2)
    monkeypatch.setattr(runner, "_SECONDS_TO_REPAY_COMPILING", 0)
    monkeypatch.setattr(runner, "_LEAST_VALUES_FOR_OWN_KERNEL", 0)
    # A seed would keep it from compiling, and in TF32 other kernels give other losses.
    monkeypatch.setattr(runner, "_has_tf32", lambda device: False)
    project.write(NET)


@pytest.fixture
def compiler(long_run, monkeypatch):
    """In Inductor's place, the traced operations run as they are, or as `spoil` changes them."""

    class Compiler(torch.fx.Interpreter):
        @staticmethod
        def spoil(operation, args, kwargs):
            return operation(*args, **kwargs)

        def call_function(self, operation, args, kwargs):
            return self.spoil(operation, args, kwargs)

    Compiler.graphs = []

    def compile(graph, *_, **options):
        Compiler.graphs.append(graph)
        return Compiler(graph).run

    monkeypatch.setattr("torch._inductor.standalone_compile", compile)
    return Compiler


def assert_trains_as_eagerly(project, log, **fields):
    hint = re.search("; (.*) repeats this run", log)[1]
    fields = {name: value for name, value in (LONG | fields).items() if name != "random_seed"}
    eager = project.train(GPU, "--nocuda-graph", *hint.split(), **fields)
    found, expected = (re.findall(r", loss = (\S+)", text) for text in (log, eager))
    assert list(map(float, found)) == pytest.approx(list(map(float, expected)), rel=2e-4)


@pytest.mark.parametrize("flags", [[], ["--nocuda-graph"]])
@pytest.mark.parametrize(("iter_size", "parts"), [(1, 2), (2, 1)])
def test_a_long_run_compiles(project, compiler, flags, iter_size, parts):
    log = project.train(GPU, *flags, **LONG, iter_size=iter_size)
    assert "is being compiled" in log
    assert "cannot be captured" not in log
    assert len(compiler.graphs) == parts
    assert_trains_as_eagerly(project, log, iter_size=iter_size)


SCRIPT = """import caffe, torch
solver = caffe.get_solver("solver.prototxt")
for _ in range({calls}):
    solver.step({size})
    print(solver.net.blobs["loss"].data, abs(solver.net.params["a"][0].diff).sum())
print(solver.net.blobs["pooled"].data.std(), solver.net.blobs["pooled"].diff.std())
"""


@pytest.mark.parametrize(
    ("size", "seconds", "flags", "compiles"),
    [(8, 60, [], True), (1, 60, [], False), (1, 0, [], True), (8, 0, ["--nocompile"], False)],
)
def test_a_script_compiles_once_its_run_proves_long(
    project, compiler, monkeypatch, size, seconds, flags, compiles
):
    monkeypatch.setattr(runner, "_TIMED_ITERATIONS", 4)
    monkeypatch.setattr(runner, "_SECONDS_TO_REPAY_COMPILING", 2)
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr("caffelike.pycaffe.solver._SECONDS_TO_TRUST_MAX_ITER", seconds)
    monkeypatch.setattr("secrets.randbits", lambda bits: 5)
    project.write(NET, project.SOLVER.replace("random_seed: 5", "").replace("r: 4", "r: 1000"))
    (project.folder / "script.py").write_text(SCRIPT.format(calls=8 // size, size=size))
    printed = []
    for more in flags, ["--nocompile"]:
        monkeypatch.setattr(process, "state", process.State())
        result = project.command("run", GPU, *more, "script.py")
        assert result.code == 0
        assert "cannot be captured" not in result.log
        printed.append(list(map(float, result.printed.split())))
    assert len(compiler.graphs) == compiles
    assert printed[0] == pytest.approx(printed[1], rel=2e-4)


def test_what_keeps_a_run_from_compiling(project, compiler, monkeypatch):
    project.train(GPU, **LONG | {"random_seed": 1})
    project.train(GPU, "--nocompile", **LONG)
    project.train(GPU, "--deterministic", **LONG)
    monkeypatch.setattr(runner, "_SECONDS_TO_REPAY_COMPILING", 600)
    project.train(GPU, **LONG)
    assert not compiler.graphs


def test_without_a_compiler_the_run_keeps_its_graphs(project, long_run, monkeypatch, graph_replays):
    monkeypatch.setattr("torch._inductor.standalone_compile", None)
    log = project.train(GPU, **LONG)
    assert log.count("so it runs uncompiled") == 1
    assert len(graph_replays) >= 2 * LONG["max_iter"]
    assert_trains_as_eagerly(project, log)


def decay_as(alpha):
    def spoil(operation, args, kwargs):
        is_decay = kwargs.get("alpha") == pytest.approx(LONG["weight_decay"])
        return operation(*args, **kwargs | ({"alpha": alpha} if is_decay else {}))

    return spoil


def stale_statistics(operation, args, kwargs):
    """As when the parts of a fused list race: a running sum is read before it has been scaled."""
    is_running_sum = operation.overloadpacket is aten.mul_ and args[0].ndim == 1
    return args[0] if is_running_sum else operation(*args, **kwargs)


def wrong_edge(operation, args, kwargs):
    """As when the gradient of an overhanging window takes another divisor."""
    result = operation(*args, **kwargs)
    if operation is aten.avg_pool2d_backward.default:
        result[..., -2:] *= 2 / 3
    return result


@pytest.mark.parametrize(
    "fault",
    [decay_as(1), decay_as(0), stale_statistics, wrong_edge],
    ids=["decay's factor", "no decay", "statistics", "pooling"],
)
def test_wrong_kernels_are_dropped(project, compiler, fault):
    def spoil(operation, args, kwargs):
        is_aten = hasattr(operation, "overloadpacket")
        return fault(operation, args, kwargs) if is_aten else operation(*args, **kwargs)

    compiler.spoil = staticmethod(spoil)
    log = project.train(GPU, **LONG)
    assert log.count("differs from the eager one") == 1
    assert_trains_as_eagerly(project, log)


def test_adam_with_a_gradient_of_pure_rounding_stays_compiled(project, compiler):
    def other_order(operation, args, kwargs):
        result = operation(*args, **kwargs)
        if operation is aten.convolution_backward.default:
            reordered.append(args[0].flip(0, 3).sum((2, 3)).sum(0))
            return *result[:2], reordered[-1]
        return result

    compiler.spoil, reordered = staticmethod(other_order), []
    log = project.train(GPU, **LONG | {"type": "Adam", "weight_decay": 0, "base_lr": 0.001})
    assert 0 < reordered[0].abs().max() < 1e-5
    assert len(compiler.graphs) == 2
    assert "cannot be captured" not in log


@pytest.mark.slow
@needs_compiler
def test_inductor_passes_the_check_from_its_cache(project, long_run):
    from torch._dynamo.utils import counters

    project.train(GPU, "--nocuda-graph", **LONG)
    counters.clear()
    log = project.train(GPU, "--nocuda-graph", **LONG)
    assert "is being compiled" in log
    assert "cannot be captured" not in log
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    assert_trains_as_eagerly(project, log)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces the streams of CUDA")
def test_a_rejected_capture_leaves_the_main_stream_current(project, monkeypatch):
    current, ended, capturing = ContextVar("stream", default=None), [], torch.cuda.graph

    @contextmanager
    def switching(stream):
        before = current.set(stream)
        try:
            yield
        finally:
            current.reset(before)

    @contextmanager
    def rejected(graph, stream, **options):
        """As in torch, the error comes before the switch back."""
        current.set(stream)
        with capturing(graph, stream=stream, **options):
            yield
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda, "stream", switching)
    monkeypatch.setattr(torch.cuda, "graph", rejected)
    monkeypatch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda *pool: ended.append(pool), raising=False
    )
    log = project.train(GPU, "--deterministic", snapshot_prefix="failed")
    assert log.count("so it runs eagerly") == len(ended) == 2
    assert current.get() is None
    project.train(GPU, "--deterministic", "--nocuda-graph")
    assert weights_in("failed_iter_4.caffemodel") == weights_in("run_iter_4.caffemodel")


def test_a_run_of_layers_without_memory_for_its_capture_stays_eager(project, seen, monkeypatch):
    def no_room(like):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(runs, "counting", no_room)
    found, expected = (project.train(GPU, flag) for flag in ("--cuda-graph", "--nocuda-graph"))
    assert results_from(found, 0) == results_from(expected, 0)
