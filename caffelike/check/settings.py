"""Settings that Caffe runs without complaint, but that seldom do what their author meant."""

from collections.abc import Iterator

from caffelike.check.findings import Finding
from caffelike.check.inspection import Inspection
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph, Step
from caffelike.solvers import policies
from caffelike.tables import first_few

_MOST_NAMES = 8
# The fields that each solver type reads.
RULE_FIELDS = {
    "SGD": ["momentum"],
    "Nesterov": ["momentum"],
    "AdaGrad": ["delta"],
    "RMSProp": ["rms_decay", "delta"],
    "AdaDelta": ["momentum", "delta"],
    "Adam": ["momentum", "momentum2", "delta"],
}


def zero_weights(graph: Graph) -> Iterator[str]:
    names = [repr(step.name) for step in graph.steps if _starts_at_zero(step)]
    if names:
        yield (
            f"unless a model is loaded, the weights of "
            f"{first_few(names, _MOST_NAMES)} start at zero, which is Caffe's default; "
            "give them a weight_filler"
        )


def _starts_at_zero(step: Step) -> bool:
    if step.spec.blobs or not step.layer.declared:
        return False
    filler = getattr(step.layer.param, "weight_filler", None)
    return filler is not None and (filler.type, filler.value) == ("constant", 0)


def in_place(graph: Graph) -> Iterator[Finding]:
    def warning(step: Step, effect: str) -> Finding:
        message = f"this {step.spec.type} runs in place{effect}"
        return Finding("warning", message, source=graph.source, layer=step.name)

    for value, writer in graph.overwrites.inputs.items():
        shared = f" on memory that {value.name!r} shares"
        yield warning(writer, f"{shared}, and so changes that blob too, as in Caffe")
    for step, stale in reversed(graph.overwrites.gradients.items()):
        if step.runs_backward and not stale.lost:  # A lost gradient has a warning of its own.
            other = f"layer {step.name!r} ({step.spec.type})'s"
            yield warning(
                stale.writer,
                f", so {'its own' if stale.writer is step else other} gradient is not the true "
                "one, as in Caffe; a top of another name mends that",
            )


def solver_settings(solver: SolverParameter) -> Iterator[str]:
    if solver.type in ("Adam", "AdaDelta") and solver.momentum == 0:
        usual = 0.9 if solver.type == "Adam" else 0.95
        yield f"{solver.type} runs with momentum 0, which is Caffe's default; {usual} is usual"
    if policies.base_rate(solver) == 0:
        yield "base_lr is 0, so nothing is learned"
    unread = {"momentum2", "rms_decay", "delta"}.difference(RULE_FIELDS.get(solver.type, ()))
    for name in (described.name for described, _ in solver.ListFields()):
        if name in unread:
            yield f"{name} has no effect under {solver.type}, as in Caffe"
        if name in policies.unread_fields(solver):
            yield f"{name} has no effect under lr_policy {solver.lr_policy!r}, as in Caffe"
    if solver.test_interval and not solver.test_iter:
        yield "test_interval has no effect without test_iter, as in Caffe"


def coverage(inspection: Inspection, test_iter: int) -> Iterator[str]:
    for layer in inspection.opened:
        count = layer.record_count()
        if count and (seen := test_iter * layer.param.batch_size) % count:
            effect = "does not cover" if seen < count else "counts some twice of"
            yield (
                f"layer {layer.spec.name!r}: test_iter {test_iter} x "
                f"batch_size {layer.param.batch_size} = {seen} {effect} the {count} test records, "
                "and each test goes on where the last one stopped"
            )
