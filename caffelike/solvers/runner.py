"""How an iteration's passes and update are carried out: eagerly, or captured."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from caffelike import glog
from caffelike.devices import profile
from caffelike.errors import error_context, require, require_choice, require_none
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph
from caffelike.layers.sources import Source
from caffelike.net.capture.backend import Backend, Function, preserved
from caffelike.net.capture.carried import recurrent_modules
from caffelike.net.capture.check import (
    BFLOAT16_TOLERANCE,
    PASS_TOLERANCE,
    UPDATE_TOLERANCE,
    checked,
)
from caffelike.net.capture.compiler import compiled
from caffelike.net.capture.cuda_graph import graphed
from caffelike.net.capture.passes import CapturedPass, why_not_whole
from caffelike.net.capture.runs import BYTES_PER_GRAPHED_VALUE
from caffelike.net.capture.tape import taped
from caffelike.net.fusions import find_fusions
from caffelike.net.interpreter import Outputs
from caffelike.net.module import Net, has_hooks
from caffelike.randomness.generators import Randomness
from caffelike.runtime import cudnn_benchmark, float32_as, is_deterministic
from caffelike.solvers.memory import memory_of
from caffelike.solvers.options import PRECISIONS, ExecutionOptions
from caffelike.solvers.policies import policy_of
from caffelike.solvers.update import Updater

# A short run would not earn back the capture.
_PASSES_BEFORE_TAPING = 60
# A tape frees nothing, so a larger net would lose the cache, and it has little overhead to save.
_MOST_TAPED_VALUES = 1 << 22
# With less to do in a pass, moving the weights between cores costs more than a second core saves.
_MOST_FLOPS_ON_ONE_THREAD = 10_000_000
# Compiling takes up to two minutes, and saves a fifth of the time or more.
_SECONDS_TO_REPAY_COMPILING = 600
_TIMED_ITERATIONS = 20
# A compiled update makes fewer passes over memory than torch's, but has a kernel for each blob.
_LEAST_VALUES_FOR_OWN_KERNEL = 400_000
_UNCHANGED = nullcontext()


class StepRunner:
    """The first of `nets` is the train net."""

    def __init__(
        self, nets: list[Net], updater: Updater, randomness: Randomness, options: ExecutionOptions
    ) -> None:
        if options.precision is not None:
            require_choice("precision", options.precision, PRECISIONS)
        self._nets, self._net, self._updater = nets, nets[0], updater
        self._randomness, self._is_alone = randomness, randomness.ranks == 1
        self._options, self._owns_nets = options, options.owns_process
        self._resumed_precision = ""
        self._plan()

    @property
    def precision(self) -> str:
        """It is not settled once, since a script may set its seed or its device late."""
        if asked := self._options.precision:
            return asked
        # A run without a seed has no digits to match.
        wanted = self._resumed_precision or ("" if self._randomness.is_seeded else "tf32-train")
        if wanted == "bf16" or (wanted and _has_tf32(self._net.placement.device)):
            return wanted
        return "float32"

    def resume(self, precision: str) -> None:
        """Snapshots from before the precision was stored name none."""
        before, self._resumed_precision = self.precision, precision or "float32"
        if self.precision != before:
            self._plan()

    def arithmetic(self, *, tests: bool = False) -> AbstractContextManager[None]:
        in_tf32 = self.precision in (("tf32",) if tests else ("tf32", "tf32-train"))
        return float32_as("tf32" if in_tf32 else "ieee")

    def tuning(self, net: Net) -> AbstractContextManager[None]:
        """Surrounds a pass. cuDNN times only the first, so shapes that come later cost nothing."""
        if net not in self._untuned:
            return _UNCHANGED
        self._untuned.remove(net)
        return _UNCHANGED if is_deterministic() else cudnn_benchmark()

    def _plan(self) -> None:
        nets, options, device = self._nets, self._options, self._net.placement.device
        self._bfloat16, is_on_gpu = self.precision == "bf16", profile(device).streams
        self._tolerance = BFLOAT16_TOLERANCE if self._bfloat16 else PASS_TOLERANCE
        require("tf32" not in self.precision or is_on_gpu, "tf32 needs a GPU")
        require(not options.cuda_graph or is_on_gpu, "--cuda-graph needs a GPU")
        require(
            not (self._bfloat16 and any(net.graph.overwrites for net in nets)),
            "bf16 is not supported in a net whose in-place layers change other layers' results",
        )
        self._net.fusions = find_fusions(self._net.graph, with_winograd=not self._bfloat16)
        self._accumulates = self._updater.solver.iter_size > 1
        self._untuned = {
            net for net in nets if all(s.layer.varying_axis is None for s in net.graph.steps)
        }
        # By net, and by whether the pass goes backward too.
        self._captured: dict[tuple[Net, bool], CapturedPass] = {}
        self._passes_to_go: dict[tuple[Net, bool], int] = {}
        # If there is one, it takes the place of the train net's pass and of the update.
        self.whole_step: CapturedStep | None = None

        may_graph = options.cuda_graph
        if may_graph is None:
            may_graph = is_on_gpu and self._is_alone
        self._graph_memory = memory_of(device) if may_graph else 0
        # A test net keeps no blob for a backward pass, and has no gradients.
        values = _values(self._net.graph) + sum(_values(net.graph) for net in nets[1:]) / 4
        graphs_whole = options.cuda_graph or values * BYTES_PER_GRAPHED_VALUE < self._graph_memory
        self._graphs_whole = bool(may_graph and graphs_whole)
        may_compile = options.compile is None and is_on_gpu and self._is_alone
        may_compile &= not (self._randomness.is_seeded or is_deterministic())
        # The time that compiling takes grows with the number of timesteps.
        may_compile &= not recurrent_modules(self._net.graph.steps)
        self._may_compile = may_compile and not any(why_not_whole(self._net))
        self._start_times: list[float] = []
        self._compiler_works = True
        if options.compile:
            with error_context("--compile cannot be used"):
                require_none(why_not_whole(self._net))
            glog.note("With --compile, the first iteration takes longer")
            self._capture(self._net, _compiled_and_graphed if graphs_whole else compiled)
        for net in (nets if self._owns_nets else nets[:1]) if may_graph else ():
            if options.compile and net is self._net:
                continue
            if not graphs_whole or any(why_not_whole(net)):
                self._capture(net, None)
            elif options.cuda_graph and net is self._net:
                self._capture(net, graphed)
            else:
                backend = checked(graphed, self._tolerance)
                self._capture(net, backend, for_update=checked(graphed, UPDATE_TOLERANCE))
        if self._owns_nets and not is_on_gpu:
            small = [net for net in nets if _values(net.graph) <= _MOST_TAPED_VALUES]
            kinds = {(net, net is self._net) for net in small} - set(self._captured)
            self._passes_to_go = dict.fromkeys(kinds, _PASSES_BEFORE_TAPING)
            most = max(_flops(net.graph) * (3 if net is self._net else 1) for net in nets)
            if most <= _MOST_FLOPS_ON_ONE_THREAD:
                torch.set_num_threads(1)

    def repays_compiling(self, iterations_left: int) -> bool:
        """Ask before each iteration. It says yes once at most."""
        if not self._may_compile:
            return False
        if len(times := self._start_times) <= _TIMED_ITERATIONS:
            torch.cuda.synchronize(self._net.placement.device)
            times.append(time.perf_counter())
            if len(times) <= _TIMED_ITERATIONS:
                return False
            # The median leaves out the first capture, tests and snapshots.
            self._pace = statistics.median(later - start for start, later in pairwise(times))
        is_long = self._pace * iterations_left > _SECONDS_TO_REPAY_COMPILING
        if not is_long or self._randomness.is_seeded:  # A script may set its seed late.
            return False
        glog.note("The run is long, so its step is being compiled; --nocompile turns that off")
        self._may_compile = False
        return True

    def compile(self) -> None:
        for_update: Backend = partial(self._compile, UPDATE_TOLERANCE)
        size = statistics.fmean([weight.numel() for weight in self._updater.weights] or [0])
        if self._graphs_whole and size < _LEAST_VALUES_FOR_OWN_KERNEL:
            for_update = checked(graphed, UPDATE_TOLERANCE)
        self._capture(self._net, partial(self._compile, self._tolerance), for_update=for_update)

    def _compile(
        self,
        tolerance: float,
        function: Function,
        arguments: Sequence[Tensor],
        state: Sequence[Tensor],
    ) -> Function:
        """If the compiler fails, it is not tried again, and the function still gets its graph."""
        if self._compiler_works:
            result = checked(compiled, tolerance, compiles=True)(function, arguments, state)
            self._compiler_works, function = result is not function, result
        if self._graphs_whole:
            return checked(graphed, tolerance)(function, arguments, state)
        return function

    def _capture(
        self, net: Net, backend: Backend | None, *, for_update: Backend | None = None
    ) -> None:
        learns, bfloat16, memory = net is self._net, self._bfloat16, self._graph_memory
        if backend and learns and self._is_alone and CapturedStep.suits(self._updater.solver):
            self.whole_step = CapturedStep(
                net, backend, self._updater, for_update, bfloat16=bfloat16, memory=memory
            )
        else:
            self._captured[net, learns] = CapturedPass(
                net, backend, learns=learns, bfloat16=bfloat16, memory=memory
            )

    def may_replay(self, captured: CapturedPass) -> bool:
        return self._owns_nets or captured.is_valid

    def run(self, net: Net, inputs: Mapping[str, Tensor], *, backward: bool) -> Outputs:
        kind = net, backward
        if self._passes_to_go.get(kind) == 0:
            del self._passes_to_go[kind]
            if not any(why_not_whole(net)):
                self._capture(net, checked(taped, self._tolerance), for_update=_eagerly)
        captured = self._captured.get(kind)
        if captured and not inputs and self.may_replay(captured):
            return captured.run(accumulates=self._accumulates)
        if kind in self._passes_to_go:
            self._passes_to_go[kind] -= 1
        if has_hooks(net):  # Those on the net itself fire only in an ordinary call.
            require(not self._bfloat16, "with precision bf16, hooks must be on single layers")
            outputs: Outputs = net(**inputs)
            if backward and outputs.loss.requires_grad:
                outputs.loss.backward()
            return outputs
        return (net.learn if backward else net.run)(inputs, bfloat16=self._bfloat16)


class CapturedStep(CapturedPass):
    """Forward, backward and the update, with the learning rate as a tensor.

    They are captured as one, unless the update has a back end of its own. That lets it be checked
    from equal gradients, where the rounding of the pass can neither hide a fault nor feign one.
    """

    def __init__(
        self,
        net: Net,
        backend: Backend,
        updater: Updater,
        for_update: Backend | None,
        *,
        bfloat16: bool,
        memory: float,
    ) -> None:
        super().__init__(net, backend, learns=True, bfloat16=bfloat16, memory=memory)
        self._updater, self._for_update = updater, for_update
        self._update: Function | None = None
        places: dict[Tensor, int] = {weight: at for at, weight in enumerate(self._weights)}
        self._places = list(map(places.get, updater.weights))
        self._rate, self._rate_value = net.placement.new_zeros(()), 0.0

    @staticmethod
    def suits(solver: SolverParameter) -> bool:
        is_fixed = solver.momentum_policy == "fixed" and not policy_of(solver).watcher
        return solver.iter_size == 1 and is_fixed and not solver.snapshot_diff

    def __call__(self, rate: float, number: int) -> tuple[Outputs, Tensor | None]:
        """The outputs, and what `Updater.update` returns."""
        value, is_eager = self._updater.corrected(rate, number), self._for_update is _eagerly
        if value != self._rate_value and not is_eager:
            self._rate.fill_(value)
            self._rate_value = value
        outputs, results = self._run()
        if results is None:
            return outputs, self._updater.update(rate, number)
        if is_eager:
            results = self._apply(value, *results)
        elif self._for_update:
            self._update = self._update or self._capture_update(self._for_update, results)
            results = list(self._update(self._rate, *results))
        return outputs, results[0] if results else None

    def _capture_update(self, backend: Backend, gradients: list[Tensor]) -> Function:
        state = [*self._updater.weights, *self._updater.history]
        with preserved([self._rate]):
            self._rate.fill_(0.3)  # At a rate near zero, as in a warm-up, any update would pass.
            return backend(self._apply, [self._rate, *gradients], state)

    def _finish(self, gradients: list[Tensor]) -> list[Tensor]:
        return gradients if self._for_update else self._apply(self._rate, *gradients)

    def _apply(self, rate: float | Tensor, *gradients: Tensor) -> list[Tensor]:
        every = [None if place is None else gradients[place] for place in self._places]
        norm = self._updater.apply(every, rate, 0)
        return [] if norm is None else [norm]

    def _state(self) -> list[Tensor]:
        of_update = [] if self._for_update else [*self._updater.history, self._rate]
        return [*super()._state(), *of_update]


def _eagerly(function: Function, *_: Sequence[Tensor]) -> Function:
    """On the CPU, the update is quickest with the rate as a number."""
    return function


def _has_tf32(device: torch.device) -> bool:
    return profile(device).streams and torch.cuda.get_device_capability(device) >= (8, 0)


def _compiled_and_graphed(
    function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> Function:
    return graphed(compiled(function, arguments, state), arguments, state)


def _values(graph: Graph) -> int:
    shapes = [top.shape for step in graph.steps for top in step.tops]
    shapes += [parameter.uses[0].blob.shape for parameter in graph.parameters]
    return sum(map(math.prod, shapes))


def _flops(graph: Graph) -> float:
    """Of a forward pass. There is no telling with the user's code, or with shapes that vary."""
    steps = [step for step in graph.steps if not isinstance(step.layer, Source)]
    if any(s.layer.is_own_module or s.layer.varying_axis is not None for s in steps):
        return math.inf
    return sum(
        step.layer.flops([b.shape for b in step.bottoms], [t.shape for t in step.tops])
        for step in steps
    )
