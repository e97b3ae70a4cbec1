"""A CUDA graph and the compiler give Caffe's numbers."""

import pytest

from tests.parity.cases import CASES, NAMES
from tests.parity.merged_cases import MERGED
from tests.parity.outcome import Outcome, assert_same, run_ours
from tests.runs import needs_compiler

ON_CUDA = "--device cuda"
# One case for each update rule, and each thing that changes what is compiled.
COMPILED = MERGED | {
    name: CASES[name]
    for name in [
        *(f"solver-{rule}" for rule in ("sgd", "nesterov", "adagrad", "rmsprop", "adadelta")),
        *("solver-adam", "field-iter-size", "field-l1", "long-clip-rare-display", "long-augmented"),
        *("model-alexnet", "net-shared", "layer-dense-axis"),
    ]
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_a_cuda_graph(project, data_folder, graph_replays, name):
    case, flags = CASES[name], f"{ON_CUDA} --cuda-graph"
    ours = run_ours(project, case, data_folder, flags)
    assert_same(ours.sketched(), Outcome.load(name, case.fingerprint))
    # The fillers' cases take no step, and debug_info looks into every pass.
    if 'type: "Filter"' not in case.net:  # Such a run may end before a graph is made.
        assert bool(graph_replays) != (name.startswith("filler-") or name == "format-debug-info")


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--device cpu", id="cpu"),
        pytest.param(f"{ON_CUDA} --cuda-graph", marks=pytest.mark.cuda, id="cuda"),
    ],
)
@pytest.mark.parametrize("name", COMPILED)
def test_the_compiler(project, data_folder, name, flags):
    ours = run_ours(project, COMPILED[name], data_folder, f"{flags} --compile")
    caffes = Outcome.load(name, COMPILED[name].fingerprint)
    for log in ours.log, caffes.log:  # glog cuts the echo of so long a net short.
        del log[: log.index("caffe.cpp:248] Starting Optimization")]
    assert_same(ours.sketched(), caffes)
