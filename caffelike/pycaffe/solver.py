"""pycaffe's solvers: our own loop, with its passes taken over blobs that the script can see."""

import math
import time
from collections.abc import Callable, Mapping
from typing import ClassVar

from torch import Tensor

from caffelike import glog
from caffelike.devices import profile
from caffelike.errors import DivergenceError, error_context, require, require_choice
from caffelike.formats.schema import RunState, SolverParameter
from caffelike.formats.upgrade import upgrade_solver
from caffelike.graph.loader import NetDefinition
from caffelike.layers.exclusive import exclusive, has_signals
from caffelike.net import module
from caffelike.net.interpreter import Outputs
from caffelike.pycaffe import process
from caffelike.pycaffe.methods import SetOnce
from caffelike.pycaffe.nccl import NCCL
from caffelike.pycaffe.net import Net, users_own_errors
from caffelike.pycaffe.process import FileName
from caffelike.solvers import events, loop, policies
from caffelike.solvers.definition import SolverDefinition, read_solver
from caffelike.solvers.options import ExecutionOptions

# A script may stop long before max_iter, so that predicts a long run only after so many seconds.
_SECONDS_TO_TRUST_MAX_ITER = 60


class _Loop(loop.Solver):
    def __init__(self, definition: SolverDefinition) -> None:
        state, settings = process.state, definition.solver
        self.views: dict[module.Net, Net] = {}
        self._unseen_until, self._made = 0, time.monotonic()
        self.on_start: list[Callable[[], object]] = []
        self.on_gradients_ready: list[Callable[[], object]] = []
        if settings.random_seed >= 0:
            process.set_random_seed(settings.random_seed)
        super().__init__(
            definition,
            state.device,
            overwrite=state.overwrite,
            randomness=state.randomness,
            execution=ExecutionOptions(state.precision, state.compile),
        )
        self.weights = self.views[self.net].passes.weights
        # As in Caffe, a test net keeps its own first weights until its first test.
        for index, net in enumerate(self.test_nets):
            self.views[net].passes.weights.reclaim()
            if settings.weights:
                self._share(index)
        self.weights.pull()
        self.updater.on_update = self.weights.defer_diffs  # In Caffe it takes the gradient's place.
        self.listeners.append(self._hear)
        if settings.debug_info:
            glog.warn(f"{definition.source}: debug_info is not supported in a script")

    def _build(self, definition: NetDefinition) -> module.Net:
        self.randomness = process.state.randomness  # All of a script's nets draw from one stream.
        net = super()._build(definition)
        self.views[net] = Net.around(net)
        return net

    def _share(self, test_net: int) -> None:
        self.views[self.test_nets[test_net]].passes.weights.share_with(self.weights)

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.TestStarted):
            self._share(event.net)

    def prepare(self) -> None:
        """Take up what the script has done since the last call."""
        for view in self.views.values():
            view.follow_mode()
        if self.device != self.net.placement.device:
            self.device = self.net.placement.device
            for tensor in self.updater.history:
                tensor.data = tensor.data.to(self.device)
        self.weights.push()
        for name in self.weights.untrained_layers():
            process.state.warn_once(
                f"As in Caffe, the solver does not train a blob that was assigned to layer {name}; "
                "to copy values, write blob.data[...] = other.data"
            )

    def begin(self) -> None:
        self.prepare()
        self._monitor.recent_losses.clear()  # Caffe averages within one call.

    def _advance_to(self, end: int, inputs: Mapping[str, Tensor]) -> None:
        """The script sees only the blobs of the last iteration, so the others need keep none."""
        is_watched = self.on_start or self.settings.snapshot_diff or end - self.iteration < 2
        is_watched = is_watched or profile(self.device).streams  # Its segments are CUDA graphs.
        is_plain = not (is_watched or self.views[self.net].has_new_shapes())
        self._unseen_until = (
            end - 1 if is_plain and self.views[self.net].passes.is_as_defined() else 0
        )
        try:
            super()._advance_to(end, inputs)
        finally:
            self._unseen_until = 0

    def _compile_if_it_pays(self, end: int) -> None:
        if time.monotonic() - self._made > _SECONDS_TO_TRUST_MAX_ITER:
            end = max(end, self.settings.max_iter)
        if self._runner.repays_compiling(end - self.iteration):
            self.views[self.net].passes.compiles = True

    def iterate(self, inputs: Mapping[str, Tensor]) -> None:
        if is_signalled := has_signals():
            self._unseen_until = 0  # The handler may look at the blobs.
        if self.iteration < self._unseen_until:
            self.weights.touch()
            with self.weights.in_use():
                super().iterate(inputs)
            return
        self.weights.clear_diffs()
        self._call_back(self.on_start)
        self._passes_left = self.settings.iter_size
        super().iterate(inputs)
        self.weights.pull()
        if is_signalled:
            with self.weights.lent():
                pass  # Handlers run here, so that they need not wait for the end of `solve`.

    def _call_back(self, callbacks: list[Callable[[], object]]) -> None:
        for callback in callbacks:
            with self.weights.lent():
                callback()

    def run_pass(
        self, net: module.Net, inputs: Mapping[str, Tensor], *, backward: bool = False
    ) -> Outputs:
        if backward and self.iteration < self._unseen_until:
            return super().run_pass(net, inputs, backward=True)
        if not backward:
            has_signals()  # A script in another process is told of the log, and may send Ctrl-C.
        passes, last = self.views[net].passes, len(net.graph.steps) - 1
        loss = passes.learn() if backward else passes.forward(0, last)
        outputs = Outputs(
            (value.name, passes.blobs[value].read_data().clone()) for value in net.graph.outputs
        )
        outputs.loss = loss
        if backward:
            self._passes_left -= 1
            if not self._passes_left:
                self._call_back(self.on_gradients_ready)
                self._hand_over_diffs()
        return outputs

    def _hand_over_diffs(self) -> None:
        self.weights.touch()
        self.weights.hand_over_diffs(self.updater.weights)

    def _is_due(self, interval: int) -> bool:
        """Of several solvers, only the first displays, tests and writes snapshots."""
        return not self.randomness.rank and super()._is_due(interval)

    def snapshot(self) -> tuple[str, str]:
        if self.randomness.rank:
            return self._writer.names(self.iteration)
        require(
            not self.views[self.net].has_new_shapes(),
            "a snapshot cannot store params that were reshaped, added or removed; use net.save",
        )
        self.weights.push()
        if self.settings.snapshot_diff:
            self.updater.last_amounts = self.weights.diffs()
        return super().snapshot()

    @property
    def rate(self) -> float:
        current_step = policies.current_step_at(self.settings, self.iteration, self._current_step)
        return policies.rate_at(self.settings, self.iteration, current_step)

    def apply_update(self) -> None:
        self._hand_over_diffs()
        self.updater.update(self.rate, self.iteration + 1)
        self._current_step = policies.current_step_at(
            self.settings, self.iteration, self._current_step
        )
        self.iteration += 1
        self.weights.pull()

    def _synchronize(self) -> None:
        """A script sees the loss, and may be searching for a rate, so a divergence goes on."""
        try:
            super()._synchronize()
        except DivergenceError:
            process.state.warn_once("The loss is no longer finite")
            self._monitor.recent_losses.append(math.nan)
            super()._synchronize()

    def _require_unedited(self) -> None:
        """A script reaches the blobs, and not the modules."""

    def _restore_run(self, run: RunState) -> None:
        """As in Caffe, the data and the random stream stay where the script has brought them."""
        is_rounded = run.precision not in ("", "float32")  # A script has only one way to round.
        self._runner.resume("tf32-train" if is_rounded else "float32")


class Solver(SetOnce):
    _read_only = ("net", "test_nets", "param")
    # The class decides the rule, whatever the file says.
    _type: ClassVar[str]

    def __init__(self, filename: FileName) -> None:
        source, settings = _read(filename)
        settings.type = self._type
        with users_own_errors():
            self._loop = run = _Loop(SolverDefinition(settings, source, process.state.paths))
        self.param = settings
        self.net = run.views[run.net]
        self.test_nets = tuple(run.views[net] for net in run.test_nets)

    @property
    def iter(self) -> int:
        return self._loop.iteration

    @property
    def lr(self) -> float:
        return self._loop.rate

    @exclusive()
    def step(self, iters: int) -> None:
        self._loop.begin()
        self._loop.step(iters)

    @exclusive()
    def solve(self, resume_file: FileName | None = None) -> None:
        if resume_file is not None:
            self.restore(resume_file)
        self._loop.begin()
        self._loop.solve()

    @exclusive()
    def apply_update(self) -> None:
        """Finish an iteration with the diffs that the script's own passes have left."""
        self._loop.prepare()
        self._loop.apply_update()

    @exclusive()
    def snapshot(self) -> None:
        self._loop.prepare()
        self._loop.snapshot()

    @exclusive()
    def restore(self, filename: FileName) -> None:
        with self._loop.weights.in_use():
            self._loop.weights.touch()
            self._loop.weights.diffs()  # They may still have to be worked out from the history.
            self._loop.restore(process.state.find(filename))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def add_callback(
        self,
        on_start: Callable[[], object] | NCCL,
        on_gradients_ready: Callable[[], object] = lambda: None,
    ) -> None:
        if isinstance(on_start, NCCL):
            on_gradients_ready, on_start = on_start.average_diffs, lambda: None
        self._loop.on_start.append(on_start)
        self._loop.on_gradients_ready.append(on_gradients_ready)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(SGDSolver):
    _type = "Nesterov"


class AdaGradSolver(SGDSolver):
    _type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _type = "AdaDelta"


class AdamSolver(SGDSolver):
    _type = "Adam"


_CLASSES: dict[str, type[SGDSolver]] = {"SGD": SGDSolver}
_CLASSES |= {kind._type: kind for kind in SGDSolver.__subclasses__()}


def get_solver(filename: FileName) -> SGDSolver:
    """A solver of the type that the file names."""
    source, settings = _read(filename)
    with error_context(source):
        require_choice("type", settings.type, _CLASSES)
    return _CLASSES[settings.type](filename)


def _read(filename: FileName) -> tuple[str, SolverParameter]:
    source = process.state.find(filename)
    settings = read_solver(source)
    with error_context(source):
        upgrade_solver(settings)
    return source, settings
