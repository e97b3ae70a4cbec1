"""The loop's events as Caffe's log lines."""

from caffelike.formats.schema import SolverParameter
from caffelike.glog import say
from caffelike.net.scoring import with_weight
from caffelike.solvers import events
from caffelike.solvers.policies import policy_of


def log_event(solver: SolverParameter, event: events.Event) -> None:
    if isinstance(event, events.Stepped):
        return
    at = f"Iteration {event.iteration}"
    match event:
        case events.TestStarted(net=net):
            say("solver.cpp:330", f"{at}, Testing net (#{net})")
        case events.Tested(loss=loss, outputs=outputs):
            if solver.test_compute_loss:
                say("solver.cpp:384", f"Test loss: {loss:g}")
            _log_outputs("solver.cpp:397", "Test", outputs)
        case events.TestInterrupted():
            say("solver.cpp:379", "Test interrupted.")
        case events.Displayed(loss=loss, outputs=outputs):
            pace = f"{event.iterations_per_second:g} iter/s, {round(event.seconds, 3):g}s"
            say("solver.cpp:218", f"{at} ({pace}/{solver.display} iters), loss = {loss:g}")
            _log_outputs("solver.cpp:237", "Train", outputs)
        case events.RateCut(cuts=cuts):
            say("sgd_solver.cpp:46", f"{policy_of(solver).title} Status: {at}, step = {cuts}")
        case events.RateDisplayed(rate=rate):
            say("sgd_solver.cpp:105", f"{at}, lr = {rate:g}")
        case events.Clipped(norm=norm):
            limit = solver.clip_gradients
            say(
                "sgd_solver.cpp:92",
                f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) "
                f"by scale factor {limit / norm:g}",
            )
        case events.Snapshotting(model=model, state=state) if solver.snapshot_format == solver.HDF5:
            say("solver.cpp:457", f"Snapshotting to HDF5 file {model}")
            say("sgd_solver.cpp:283", f"Snapshotting solver state to HDF5 file {state}")
        case events.Snapshotting(model=model, state=state):
            say("solver.cpp:447", f"Snapshotting to binary proto file {model}")
            say("sgd_solver.cpp:273", f"Snapshotting solver state to binary proto file {state}")
        case events.FinalLoss(loss=loss):
            say("solver.cpp:310", f"{at}, loss = {loss:g}")
        case events.Finished(early=True):
            say("solver.cpp:294", "Optimization stopped early.")
        case events.Finished():
            say("solver.cpp:315", "Optimization Done.")


def _log_outputs(origin: str, phase: str, outputs: list[events.Output]) -> None:
    elements = ((output, value) for output in outputs for value in output.values)
    for number, (output, value) in enumerate(elements):
        shown = with_weight(value, output.loss_weight)
        say(origin, f"    {phase} net output #{number}: {output.name} = {shown}")
