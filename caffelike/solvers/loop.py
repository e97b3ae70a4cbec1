"""Caffe's training loop."""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from caffelike import glog, hooks
from caffelike.errors import InputError, error_context, require
from caffelike.formats import prototxt
from caffelike.formats.schema import RunState, StoredState
from caffelike.graph import dialects
from caffelike.graph.backward import require_trainable
from caffelike.graph.build import build_graph
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph
from caffelike.layers.readers import Prefetching, require_one_label_map
from caffelike.net import debug, weights
from caffelike.net.edits import require_unedited
from caffelike.net.interpreter import Outputs
from caffelike.net.module import Net
from caffelike.net.scoring import Tally
from caffelike.randomness.colour import read_axes
from caffelike.randomness.generators import Randomness
from caffelike.solvers import events, latest, memory, policies, resume, snapshots
from caffelike.solvers.definition import SolverDefinition, lacks_max_iter
from caffelike.solvers.distributed import ProcessGroup, Reducer
from caffelike.solvers.monitor import Monitor
from caffelike.solvers.options import ExecutionOptions
from caffelike.solvers.report import log_event
from caffelike.solvers.rules import RULES
from caffelike.solvers.runner import StepRunner
from caffelike.solvers.update import Updater


class Solver:
    """A training run: `net`, its `test_nets`, and the `iteration` that comes next."""

    def __init__(
        self,
        definition: SolverDefinition,
        device: torch.device,
        *,
        replay_dropout: bool | None = None,
        gpu_flag: bool = False,
        overwrite: bool = False,
        pca_noise: str | os.PathLike[str] | None = None,
        randomness: Randomness | None = None,
        execution: ExecutionOptions = ExecutionOptions(),  # noqa: B008
        group: ProcessGroup | None = None,
        net_type: type[Net] = Net,
    ) -> None:
        """Without a random_seed, the run goes on drawing from `randomness`, if that is given."""
        definition.check()
        self.definition, self.device, self._net_type = definition, device, net_type
        self.settings = settings = definition.solver
        self.group = group = group or ProcessGroup()
        glog.say(
            "solver.cpp:44", "Initializing solver from parameters: ", prototxt.render(settings)
        )
        # Logged when training begins, since a snapshot may yet replace all that it decides.
        self._logs_seed = randomness is None and settings.random_seed < 0
        if randomness is None or settings.random_seed >= 0:
            seed = secrets.randbits(31) if self._logs_seed else settings.random_seed
            randomness = Randomness(group.gather(seed)[0], replay_dropout, group.rank, group.size)
            randomness.is_seeded = not self._logs_seed
            # Although GPU is the field's default, `caffe train` takes the CPU unless it is written.
            asks = settings.HasField("solver_mode") and settings.solver_mode == settings.GPU
            randomness.gpu_mode = gpu_flag or asks
        self.randomness, self.seed = randomness, randomness.seed
        weight_files = definition.weight_files()

        self.net = self._build(definition.train_net())
        require_trainable(self.net.graph)
        if pca_noise is not None:
            _add_colour_noise(self.net.graph, os.fspath(pca_noise))
        self.test_nets: list[Net] = []
        self._train_only_layers: list[list[str]] = []
        with self._rank_0_only():
            for index in range(0 if group.rank else len(settings.test_iter)):
                self.test_nets.append(net := self._build(definition.test_net(index)))
                for check in hooks.TEST_NET_CHECKS:
                    check(net.graph, settings)
                self._train_only_layers.append(weights.share(self.net.graph, net.graph))
        self.randomness.part_from_other_ranks()
        self._graphs = [net.graph for net in (self.net, *self.test_nets)]
        require_one_label_map(step.layer for graph in self._graphs for step in graph.steps)
        glog.say("solver.cpp:56", "Solver scaffolding done.")
        self._run = latest.Run(definition.snapshot_prefix, settings, self.net.graph)
        self.load_weights(weight_files)

        self.iteration = 0
        self.listeners: list[Callable[[events.Event], None]] = [partial(log_event, settings)]
        watcher = policies.policy_of(settings).watcher
        self._current_step, self._watcher = 0, watcher() if watcher else None
        self.updater = Updater(settings, self.net.graph)
        self._runner = StepRunner([self.net, *self.test_nets], self.updater, randomness, execution)
        self._reducer = Reducer(self.updater.weights, group) if group.size > 1 else None
        self._monitor = Monitor(settings, device)
        as_hdf5 = settings.snapshot_format == settings.HDF5
        self._writer = snapshots.SnapshotWriter(
            definition.snapshot_prefix, overwrite, as_hdf5, self._graphs
        )
        self._restored: tuple[str, str] | None = None
        self._debugging, self._logs_masks = False, True
        self._logged_precision = ""
        # Asked for at any moment and on any rank; and agreed on by all, between iterations.
        self._stop_requested = self._snapshot_requested = self._stopping = False
        self._last_display = (self.iteration, time.perf_counter())

    def _build(self, definition: NetDefinition) -> Net:
        graph = build_graph(definition)
        if graph.debug_info and not self.settings.debug_info:
            glog.warn(f"{graph.source}: as in Caffe, only the solver's debug_info acts in training")
        copies = 2 + RULES[self.settings.type].histories if graph.is_train else 1
        memory.require_room(graph, copies, self.device)
        return self._net_type(graph, self.randomness, self.device)

    def load_weights(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Copy models into the train and test nets by layer name, later files over earlier."""
        files = [os.fspath(path) for path in paths]
        for file in files:
            glog.say("caffe.cpp:155", f"Finetuning from {file}")
        if files:
            weights.load(self._graphs, files)
            self._run.begin_with(files)

    def request_stop(self) -> None:
        """End `solve` or `step` after this iteration. Safe in a signal handler or a listener."""
        self._stop_requested = True

    def request_snapshot(self) -> None:
        self._snapshot_requested = True

    def solve(self) -> None:
        """Train up to max_iter, and finish as `caffe train` does."""
        settings = self.settings
        require(not lacks_max_iter(settings), f"{self.definition.source}: max_iter is missing")
        saves = settings.snapshot or settings.snapshot_after_train
        is_finished = self.iteration >= settings.max_iter and self._is_saved()
        if saves and not is_finished and not self.group.rank:
            self._writer.prepare(self.net.graph)
        self._require_one_start()
        glog.say("solver.cpp:272", f"Solving {self.net.graph.name}")
        glog.say("solver.cpp:273", f"Learning Rate Policy: {settings.lr_policy}")
        self._last_display = (self.iteration, time.perf_counter())
        self._advance_to(settings.max_iter, {})
        self._handle_requests(
            snapshot=settings.snapshot_after_train and not self._is_due(settings.snapshot)
        )
        if not self._stopping and self._is_due(settings.display):
            with torch.no_grad(), self._runner.arithmetic():
                loss = self.run_pass(self.net, {}).loss
            self._monitor.losses.add(self.iteration, self.group.mean(loss))
            self._synchronize()
            self._emit(events.FinalLoss(self.iteration, self._monitor.smoothed_loss))
        if not self._stopping and self._is_due(settings.test_interval):
            self.test()
            self._handle_requests()
        self._emit(events.Finished(self.iteration, early=self._stopping))
        self._stop_requested = self._stopping = False

    def step(self, iterations: int = 1, inputs: Mapping[str, Tensor] | None = None) -> float:
        """Run iterations, with the tests and snapshots that fall due. Return the smoothed loss."""
        self._advance_to(self.iteration + iterations, inputs or {})
        self._stop_requested = self._stopping = False
        return self._monitor.smoothed_loss

    def _advance_to(self, end: int, inputs: Mapping[str, Tensor]) -> None:
        settings = self.settings
        self._require_unedited()
        self._log_randomness()
        self._handle_requests()
        with self._runner.arithmetic(), torch.enable_grad():
            while self.iteration < end and not self._stopping:
                wanted = self.iteration > 0 or settings.test_initialization
                if wanted and self._is_due(settings.test_interval):
                    before = self._run_state()
                    self.test()
                    [self._stopping] = self.group.any(self._stop_requested)
                    if self._stopping:
                        self._restore_run(before)  # A resumed run takes this test again.
                        break
                self._compile_if_it_pays(end)
                with self._runner.tuning(self.net):
                    self.iterate(inputs)
                self._handle_requests(snapshot=self._is_due(settings.snapshot))
        self._synchronize()

    def _compile_if_it_pays(self, end: int) -> None:
        if self._runner.repays_compiling(end - self.iteration):
            self._runner.compile()

    def _require_unedited(self) -> None:
        for graph in self._graphs:
            require_unedited(graph)

    def _handle_requests(self, *, snapshot: bool = False) -> None:
        """Take up what was requested, on this rank or another."""
        self._stopping, snapshot = self.group.any(
            self._stop_requested, (snapshot or self._snapshot_requested) and not self._is_saved()
        )
        if snapshot:
            self._snapshot_requested = False
            self.snapshot()

    def iterate(self, inputs: Mapping[str, Tensor]) -> None:
        """The passes and update of one iteration. Only a display reads back from the device."""
        settings, iteration = self.settings, self.iteration
        displays = self._is_due(settings.display)
        self._debugging = displays and settings.debug_info
        current_step = policies.current_step_at(settings, iteration, self._current_step)
        rate = policies.rate_at(settings, iteration, current_step)
        whole_step = None if inputs or self._debugging else self._runner.whole_step
        if whole_step and not self._runner.may_replay(whole_step):
            whole_step = None
        if whole_step:
            outputs, norm = whole_step(rate, iteration + 1)
            loss = outputs.loss.detach()
        else:
            outputs, loss = self._gather_gradients(inputs)
        self._monitor.losses.add(iteration, loss)
        if displays:
            self._display(outputs)
        del outputs

        if self._watcher:
            self._synchronize()
            smoothed = self._monitor.smoothed_loss
            current_step = self._watcher.current_step(settings, iteration, current_step, smoothed)
            rate = policies.rate_at(settings, iteration, current_step)
        step_before, self._current_step = self._current_step, current_step
        if current_step != step_before and policies.policy_of(settings).title:
            self._synchronize()
            self._emit(events.RateCut(iteration, current_step))
        if displays:
            self._emit(events.RateDisplayed(iteration, rate))
        if not whole_step:
            norm = self.updater.update(rate, iteration + 1)
        if norm is not None:
            self._monitor.norms.add(iteration, norm)
        self.iteration += 1
        if self._monitor.is_due or settings.debug_info:
            self._synchronize()
        self._emit(events.Stepped(self.iteration))

    def _gather_gradients(self, inputs: Mapping[str, Tensor]) -> tuple[Outputs, Tensor]:
        """The last pass's outputs, and the mean loss of all passes and ranks."""
        self.updater.clear_gradients()
        losses = []
        for remaining in reversed(range(self.settings.iter_size)):
            if self._reducer and not remaining:
                self._reducer.expect()
            outputs = self.run_pass(self.net, inputs, backward=True)
            losses.append(outputs.loss.detach())
        if self._reducer:
            self._reducer.finish()
        return outputs, self.group.mean(torch.stack(losses).mean() if losses[1:] else losses[0])

    def run_pass(
        self, net: Net, inputs: Mapping[str, Tensor], *, backward: bool = False
    ) -> Outputs:
        """Every pass of the run, of the train net or a test net. A subclass may look inside."""
        if self._debugging if net is self.net else self.settings.debug_info:
            return debug.run(net, inputs, backward=backward)
        return self._runner.run(net, inputs, backward=backward)

    def _display(self, outputs: Outputs) -> None:
        self._synchronize()
        (last, then), now = self._last_display, time.perf_counter()
        self._last_display = (self.iteration, now)
        pace = (self.iteration - last) / (now - then)
        means = {name: t if t.ndim else self.group.mean(t) for name, t in outputs.items()}
        loss, listed = self._monitor.smoothed_loss, _listed(self.net, means)
        self._emit(events.Displayed(self.iteration, loss, listed, now - then, pace))

    def test(self) -> list[dict[str, Tensor]]:
        """Run every test net for its test_iter batches, and return each one's mean outputs."""
        self._require_unedited()
        self._synchronize()
        results = []
        for index in range(len(self.test_nets)):
            self._emit(events.TestStarted(self.iteration, index))
            for name in self._train_only_layers[index]:
                glog.say("net.cpp:676", f"Ignoring source layer {name}")
            with torch.no_grad(), self._runner.arithmetic(tests=True), self._rank_0_only():
                means = self._test_one(index)
            if means is None:
                self._emit(events.TestInterrupted(self.iteration))
                break
            results.append(means)
        return results

    def _test_one(self, index: int) -> dict[str, Tensor] | None:
        net, settings = self.test_nets[index], self.settings
        tally = Tally(net, settings)
        for _ in range(settings.test_iter[index]):
            if self._stop_requested:
                return None
            with self._runner.tuning(net):
                tally.add(self.run_pass(net, {}))
        means = tally.means()
        self._emit(events.Tested(self.iteration, index, means.loss.item(), _listed(net, means)))
        return means

    def snapshot(self) -> tuple[str, str]:
        """Write the .caffemodel and .solverstate of this iteration, and return their paths."""
        self._require_unedited()
        self._synchronize()
        model, state = self._writer.names(self.iteration)
        self._emit(events.Snapshotting(self.iteration, model, state))
        first, *others = self.group.gather(self._run_state().SerializeToString())
        if not self.group.rank:
            head = StoredState(iter=self.iteration, current_step=self._current_step)
            if self._watcher:
                self._watcher.store(head)
            head.run.MergeFromString(first)
            head.run.identity.CopyFrom(self._run.identity())
            head.run.other_ranks.extend(map(RunState.FromString, others))
            self._writer.write(head, self.net.graph, self.updater)
        return model, state

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go on from a .solverstate, ours or Caffe's."""
        self._restore(self._read_snapshot(os.fspath(path)), is_latest=False)

    def _read_snapshot(self, path: str) -> resume.Snapshot:
        self._require_unedited()
        return resume.Snapshot(path, self.net.graph, self.updater, self.definition.paths)

    def _restore(self, snapshot: resume.Snapshot, *, is_latest: bool) -> None:
        self._writer.resume(snapshot.model_path)
        snapshot.restore_tensors()
        self._run.resume(snapshot, is_latest=is_latest)
        path, state = snapshot.path, snapshot.state
        self.iteration, self._current_step = state.iter, max(0, state.current_step)
        if self._watcher:
            self._watcher.restore(state)
        self._restored = (os.path.realpath(path), self._progress())
        self._last_display = (self.iteration, time.perf_counter())
        self._monitor = Monitor(self.settings, self.device)
        if state.HasField("run"):
            self._logs_seed = False
            with error_context(path):
                runs = [state.run, *state.run.other_ranks]
                self._restore_run(
                    runs[self.group.rank] if len(runs) == self.group.size else runs[0]
                )
            if len(runs) != self.group.size:
                glog.warn(f"The snapshot is of {len(runs)} ranks, so the batch size changes")
                self.randomness.part_from_other_ranks()
        else:
            glog.warn("Caffe's snapshots hold no data position, so the data starts again")

    def restore_latest(self) -> str | None:
        """Go on from this run's last whole snapshot, if there are any. Return its path."""
        snapshot = self._run.latest(self._read_snapshot)
        if snapshot is None:
            prefix = self.definition.snapshot_prefix
            glog.note(f"There is no snapshot {prefix}_iter_*; starting afresh")
            return None
        glog.say("caffe.cpp:242", f"Resuming from {snapshot.path}")
        self._restore(snapshot, is_latest=True)
        return snapshot.path

    def _is_saved(self) -> bool:
        """Whether a snapshot would only replace the one that was restored."""
        state = os.path.realpath(self._writer.names(self.iteration)[1])
        path, progress = self._restored or ("", "")
        return state == path and self._progress() == progress

    def _progress(self) -> str:
        sums = [weight.detach().cpu().numpy().sum(dtype=float) for weight in self.updater.weights]
        return repr((self.iteration, sums))

    def _run_state(self) -> RunState:
        self._synchronize()
        return RunState(
            random=self.randomness.state(),
            recent_losses=self._monitor.recent_losses,
            layers=resume.layer_states(self._graphs),
            dialects=dialects.marks_of(self.net.graph),
            precision=self._runner.precision,
        )

    def _restore_run(self, run: RunState) -> None:
        dialects.follow_snapshot(self._graphs, run)
        self.randomness.restore(run.random, self.device)
        self._monitor.recent_losses.clear()
        self._monitor.recent_losses.extend(run.recent_losses)
        resume.restore_layers(self._graphs, run.layers)
        self._runner.resume(run.precision)

    def _log_randomness(self) -> None:
        draws = any(step.layer.draws for step in self.net.graph.steps)
        masks = self.randomness.mask_generator(self.device) if draws else None
        if (precision := self._runner.precision) not in ("float32", self._logged_precision):
            glog.note(f"Computing in {precision}; --precision float32 keeps every digit")
            self._logged_precision = precision
        if self._logs_seed:
            flag = " --noreplay-dropout" if masks == "torch" else ""
            flag += f" --precision {precision}" if precision != "float32" else ""
            hint = f"--set random_seed={self.seed}{flag}"
            glog.note(f"No random_seed is set; {hint} repeats this run")
        if self._logs_masks and masks:
            glog.note(f"Masks come from the {masks} generator")
        self._logs_seed = self._logs_masks = False

    def _require_one_start(self) -> None:
        """On several machines, the ranks may have found different files."""
        if self.group.size > 1:
            starts = self.group.gather(self._progress())
            require(
                len(set(starts)) == 1,
                "the ranks do not all start from the same snapshot or weights",
            )

    @contextmanager
    def _rank_0_only(self) -> Iterator[None]:
        """What only rank 0 does must not put its HDF5 shuffles out of step with the others'."""
        words = self.randomness.libc.state()
        yield
        if self.group.size > 1:
            self.randomness.libc.restore(words)

    def _is_due(self, interval: int) -> bool:
        return interval != 0 and self.iteration % interval == 0

    def _synchronize(self) -> None:
        """Catch up with the device: raise for its errors, and report what it clipped."""
        self.net.verify()
        for clipped in self._monitor.read_back():
            self._emit(clipped)

    def _emit(self, event: events.Event) -> None:
        for listener in self.listeners:
            listener(event)


def _add_colour_noise(graph: Graph, path: str) -> None:
    """To the first layer that reads images with as many channels: others may hold targets."""
    axes = read_axes(path)
    for step in graph.steps:
        if isinstance(step.layer, Prefetching) and step.tops[0].shape[1] == len(axes):
            step.layer.shift_colours(axes)
            return
    raise InputError(f"{path}: no layer of {graph.source} reads images of {len(axes)} channels")


def _listed(net: Net, tensors: Mapping[str, Tensor]) -> list[events.Output]:
    return [
        events.Output(value.name, tensors[value.name].flatten().tolist(), value.loss_weight)
        for value in net.graph.outputs
        if value.name in tensors
    ]
