"""How an iteration's passes and update are carried out: plainly, or as recordings."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from caffelike import glog
from caffelike.devices import profile
from caffelike.errors import blame, require, require_choice, require_none
from caffelike.graph.model import Graph
from caffelike.net.fusions import find_fusions
from caffelike.net.interpreter import Outputs
from caffelike.net.module import Net
from caffelike.solvers import replay
from caffelike.solvers.memory import memory_of
from caffelike.solvers.recorded import RecordedPass, RecordedStep, obstacles
from caffelike.solvers.tape import taped
from caffelike.solvers.tuning import PRECISIONS, Tuning
from caffelike.solvers.update import Updater

# A short run would not earn back the recording.
_PASSES_BEFORE_TAPING = 60
# A tape frees nothing, so a larger net would lose the cache, and it has little overhead to save.
_MOST_TAPED_VALUES = 1 << 22
# With less to do in a pass, moving the weights between cores costs more than a second core saves.
_MOST_FLOPS_ON_ONE_THREAD = 10_000_000
# A CUDA graph keeps its memory to itself, so by default it is for nets that leave much to spare.
_BYTES_PER_GRAPHED_VALUE = 32


class Learner:
    def __init__(self, nets: list[Net], updater: Updater, tuning: Tuning, ranks: int) -> None:
        require_choice("precision", tuning.precision, PRECISIONS)
        self._net, self._updater = nets[0], updater
        device, bfloat16 = self._net.placement.device, tuning.precision == "bf16"
        is_on_gpu = profile(device).streams
        require(tuning.precision != "tf32" or is_on_gpu, "tf32 needs a GPU")
        require(not tuning.cuda_graph or is_on_gpu, "--cuda-graph needs a GPU")
        require(
            not (bfloat16 and any(net.graph.overwrites for net in nets)),
            "bf16 is not supported in a net whose in-place layers change other layers' results",
        )
        self._bfloat16 = bfloat16
        self._net.fusions = find_fusions(self._net.graph, with_winograd=not bfloat16)
        self._accumulates = updater.solver.iter_size > 1
        # By net, and by whether the pass goes backward too.
        self._recorded: dict[tuple[Net, bool], RecordedPass] = {}
        self._passes_to_go: dict[tuple[Net, bool], int] = {}
        # If there is one, it takes the place of the train net's pass and of the update.
        self.whole_step: RecordedStep | None = None
        if tuning.compile or tuning.cuda_graph:
            with blame(f"{'--cuda-graph' if tuning.cuda_graph else '--compile'} cannot be used"):
                require_none(obstacles(self._net.graph))
        graphed = tuning.cuda_graph
        if graphed is None:
            values = sum(_values(net.graph) for net in nets)
            graphed = (
                is_on_gpu and ranks == 1 and values * _BYTES_PER_GRAPHED_VALUE < memory_of(device)
            )
        if tuning.compile:
            glog.note("With --compile, the first iteration takes longer")
            self._record(replay.compiled_cuda_graph if graphed else replay.compiled, ranks)
        elif graphed and not any(obstacles(self._net.graph)):
            self._record(replay.cuda_graph, ranks)
        for net in nets[1:] if graphed and tuning.owns_process else ():
            if not any(obstacles(net.graph)):
                self._recorded[net, False] = RecordedPass(
                    net, self._bfloat16, replay.cuda_graph, learns=False
                )
        if tuning.owns_process and not is_on_gpu:
            kinds = {(net, net is self._net) for net in nets if _suits_tape(net.graph)}
            self._passes_to_go = dict.fromkeys(kinds - set(self._recorded), _PASSES_BEFORE_TAPING)
            most = max(_flops(net.graph) * (3 if net is self._net else 1) for net in nets)
            if most <= _MOST_FLOPS_ON_ONE_THREAD:
                torch.set_num_threads(1)

    def _record(self, recorder: replay.Recorder, ranks: int) -> None:
        net = self._net
        if ranks == 1 and RecordedStep.suits(self._updater.solver):
            self.whole_step = RecordedStep(net, self._bfloat16, recorder, self._updater)
        else:
            self._recorded[net, True] = RecordedPass(net, self._bfloat16, recorder, learns=True)

    def run(self, net: Net, inputs: Mapping[str, Tensor], *, backward: bool) -> Outputs:
        kind = net, backward
        if self._passes_to_go.get(kind) == 0:
            del self._passes_to_go[kind]
            self._recorded[kind] = RecordedPass(net, self._bfloat16, taped, learns=backward)
        if kind in self._recorded and not inputs:
            return self._recorded[kind](accumulates=self._accumulates)
        if kind in self._passes_to_go:
            self._passes_to_go[kind] -= 1
        return (net.learn if backward else net.run)(inputs, bfloat16=self._bfloat16)


def _suits_tape(graph: Graph) -> bool:
    return _values(graph) <= _MOST_TAPED_VALUES and not any(obstacles(graph))


def _values(graph: Graph) -> int:
    shapes = [top.shape for step in graph.steps for top in step.tops]
    shapes += [parameter.uses[0].blob.shape for parameter in graph.parameters]
    return sum(map(math.prod, shapes))


def _flops(graph: Graph) -> float:
    """Of a forward pass. There is no telling what a layer that needs Python does."""
    return sum(
        step.layer.flops([b.shape for b in step.bottoms], [t.shape for t in step.tops])
        if step.layer.is_recordable
        else math.inf
        for step in graph.steps
    )
