"""Training one cell from its own files."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from caffelike import __version__, devices, glog
from caffelike.errors import CaffelikeError, DivergenceError, error_context
from caffelike.experiments.sweep.cell import SOLVER_FILE, SWEEP_STEM
from caffelike.experiments.sweep.store import LOG_FILE, Outcome
from caffelike.files import LogFile
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import SolverParameter
from caffelike.paths import Paths
from caffelike.solvers import events
from caffelike.solvers.definition import SolverDefinition, read_solver
from caffelike.solvers.loop import Solver
from caffelike.solvers.options import ExecutionOptions
from caffelike.strings import for_message


@dataclass(frozen=True)
class Trainer:
    # Surrounds the work, and turns the machine's errors into our errors.
    computing: Callable[[], AbstractContextManager[None]]
    execution: ExecutionOptions
    # Asked at every event. To stop is to snapshot and leave the cell pending.
    should_stop: Callable[[], bool]
    # Without a device, the solver's choice holds. Then several `slot`s take turns at the GPUs.
    device: str | None = None
    slot: int | None = None

    def train(self, folder: str, moves: Mapping[str, str]) -> None:
        """Go on from the cell's last snapshot, and record how it ends."""
        with error_context(path := os.path.join(folder, LOG_FILE)):
            log = LogFile(path, append=True)
        with glog.logging_to(log):
            try:
                with self.computing():
                    outcome = self._solve(folder, Paths(moves))
            except CaffelikeError as error:
                glog.note(str(error), logging.CRITICAL)
                status = "diverged" if isinstance(error, DivergenceError) else "failed"
                outcome = Outcome(status, str(error))
        outcome.write(folder)

    def _solve(self, folder: str, paths: Paths) -> Outcome:
        source = os.path.abspath(os.path.join(folder, SOLVER_FILE))
        settings = read_solver(source)
        prefix = os.path.join(os.path.dirname(source), SWEEP_STEM)
        settings.snapshot_prefix = for_message(prefix)
        # As `caffe train` has them.
        settings.train_state.level = settings.train_state.level
        settings.train_state.stage.append("")
        definition = SolverDefinition(settings, source, paths)
        definition.snapshot_prefix = prefix  # Not subject to the moves.
        solver = Solver(definition, self._choose_device(settings), execution=self.execution)
        solver.restore_latest()
        settings.snapshot_after_train = True
        tests: dict[int, events.Tested] = {}
        stopped = False

        def listen(event: events.Event) -> None:
            nonlocal stopped
            if isinstance(event, events.Tested) and event.iteration >= settings.max_iter:
                tests[event.net] = event
            if not stopped and self.should_stop():
                stopped = True
                solver.request_stop()

        solver.listeners.append(listen)
        solver.solve()
        if not (stopped or tests):
            solver.test()  # Caffe has no last test unless test_interval divides max_iter.
        if solver.iteration < settings.max_iter or len(tests) < len(solver.test_nets):
            return Outcome()
        return _finished(solver, tests)

    def _choose_device(self, settings: SolverParameter) -> torch.device:
        device, notice = devices.preferred_device(settings)
        if self.device:
            device, notice = devices.demand_device(self.device), ""
        elif device.type == "cuda" and self.slot is not None:
            device = torch.device("cuda", (device.index + self.slot) % torch.cuda.device_count())
        if device.type == "cuda":
            torch.cuda.set_device(device)
        described = devices.describe_device(device)
        glog.note(f"caffelike {__version__} on {described}, torch {torch.__version__}")
        if notice:
            glog.warn(notice)
        return device


def _finished(solver: Solver, tests: Mapping[int, events.Tested]) -> Outcome:
    outcome = Outcome("finished")
    for index, test in tests.items():
        makers = {top.name: s for s in solver.test_nets[index].graph.steps for top in s.tops}
        for output in test.outputs:
            name, step = output.name + (f" #{index}" if index else ""), makers[output.name]
            values = [value if math.isfinite(value) else None for value in output.values]
            if len(values) != 1:
                outcome.outputs |= {f"{name}[{at}]": value for at, value in enumerate(values)}
                continue
            outcome.outputs[name] = values[0]
            if kind_of(step.spec).is_metric:
                outcome.signs[name] = 1
            elif output.loss_weight or kind_of(step.spec).is_loss:
                outcome.signs[name] = 1 if output.loss_weight < 0 else -1
    return outcome
