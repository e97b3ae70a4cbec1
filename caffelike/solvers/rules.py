"""The solver types, and the settings that each of them accepts."""

from collections.abc import Iterator

from caffelike.errors import choice_errors
from caffelike.formats.schema import SolverParameter
from caffelike.nn import optim

RULES = {
    "SGD": optim.SGD,
    "Nesterov": optim.NESTEROV,
    "AdaGrad": optim.ADAGRAD,
    "RMSProp": optim.RMSPROP,
    "AdaDelta": optim.ADADELTA,
    "Adam": optim.ADAM,
}


def errors(solver: SolverParameter) -> Iterator[str]:
    yield from choice_errors("type", solver.type, RULES)
    if solver.weight_decay:
        yield from choice_errors("regularization_type", solver.regularization_type, ("L1", "L2"))
    if solver.iter_size <= 0:
        yield "iter_size must be positive"
    if solver.type in ("AdaGrad", "RMSProp") and solver.momentum:
        yield f"momentum cannot be used with {solver.type}"
    for decay in {"RMSProp": ["rms_decay"], "Adam": ["momentum", "momentum2"]}.get(solver.type, []):
        if not 0 <= getattr(solver, decay) < 1:
            yield f"{decay} must be at least 0 and below 1"
