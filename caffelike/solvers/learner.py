"""How an iteration's passes and update are carried out: plainly, or as recordings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from caffelike import glog
from caffelike.errors import blame, require, require_choice, require_none
from caffelike.net.module import Net, Outputs
from caffelike.net.shortcuts import find_shortcuts
from caffelike.solvers import replay
from caffelike.solvers.recorded import RecordedPass, RecordedUpdate, obstacles
from caffelike.solvers.update import Updater

PRECISIONS = ("float32", "tf32", "bf16")


@dataclass(frozen=True)
class Tuning:
    precision: str = "float32"
    compile: bool = False
    cuda_graph: bool = False


class Learner:
    def __init__(self, nets: list[Net], updater: Updater, tuning: Tuning) -> None:
        require_choice("precision", tuning.precision, PRECISIONS)
        self._net, self._updater = nets[0], updater
        require(tuning.precision != "tf32" or not self._net.placement.is_cpu, "tf32 needs a GPU")
        bfloat16 = tuning.precision == "bf16"
        require(
            not (bfloat16 and any(net.graph.overwrites for net in nets)),
            "bf16 is not supported in a net whose in-place layers change other layers' results",
        )
        self._shortcuts = {net: find_shortcuts(net.graph, bfloat16=bfloat16) for net in nets}
        self._pass: RecordedPass | None = None
        self.update: Callable[[float, int], Tensor | None] = updater.update
        if tuning.compile or tuning.cuda_graph:
            self._record(tuning)

    def _record(self, tuning: Tuning) -> None:
        name = "--cuda-graph" if tuning.cuda_graph else "--compile"
        require(self._net.placement.is_cuda or not tuning.cuda_graph, f"{name} needs a GPU")
        with blame(f"{name} cannot be used"):
            require_none(obstacles(self._net.graph, self._updater.solver))
        recorder: replay.Recorder = replay.compiled if tuning.compile else replay.cuda_graph
        if tuning.compile and tuning.cuda_graph:
            recorder = replay.compiled_cuda_graph
        glog.note(f"With {name}, the first iteration takes longer")
        self._pass = RecordedPass(self._net, self._shortcuts[self._net], recorder)
        if self._updater.weights:
            self.update = RecordedUpdate(self._updater, recorder)

    def run(self, net: Net, inputs: Mapping[str, Tensor], *, backward: bool) -> Outputs:
        if not backward:
            return net.run(inputs, shortcuts=self._shortcuts[net])
        if self._pass is None or inputs:
            return net.learn(inputs, self._shortcuts[net])
        return self._pass(accumulates=self._updater.solver.iter_size > 1)
