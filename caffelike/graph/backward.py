"""Where Caffe's backward pass goes.

Autograd finds the same gradients by itself. The marks serve the log, and the checks below.
"""

from collections.abc import Iterator

from caffelike.errors import require_none
from caffelike.graph.model import Graph, Step, Value


def mark_backward(graph: Graph) -> None:
    """Mark the steps as Caffe logs them, which is before force_backward has its say."""
    variable: set[Value] = set()
    for step in graph.steps:
        inherited = [bottom in variable for bottom in step.bottoms]
        stated = list(step.spec.propagate_down)  # `check` goes on past a wrong number of them.
        step.propagates = stated if len(stated) == len(inherited) else inherited
        step.runs_backward = any(inherited) or _counts_as_learning(step)
        if step.runs_backward:
            variable.update(step.tops)

    wanted: set[Value] = set()
    for step in reversed(graph.steps):
        step.runs_backward &= any(top.loss_weight or top in wanted for top in step.tops)
        step.propagates = [flag and step.runs_backward for flag in step.propagates]
        wanted.update(v for v, flag in zip(step.bottoms, step.propagates, strict=True) if flag)


def _counts_as_learning(step: Step) -> bool:
    """Caffe decides this before BatchNorm has added the `lr_mult: 0` that its net left out."""
    layer = step.layer
    return layer.stated_params < len(layer.declared) or any(p.lr_mult for p in step.spec.param)


def force_backward(graph: Graph) -> None:
    for step in graph.steps:
        step.runs_backward = True
        step.propagates = [step.layer.has_gradient(index) for index in range(len(step.bottoms))]


def require_trainable(graph: Graph) -> None:
    require_none(training_errors(graph))


def training_errors(graph: Graph) -> Iterator[str]:
    for step in graph.steps:
        for index, bottom in enumerate(step.bottoms):
            if step.propagates[index] and not step.layer.has_gradient(index):
                yield (
                    f"{step.place}: {step.spec.type} has no gradient for bottom {bottom.name!r}; "
                    "set propagate_down: false for it"
                )
        stale = graph.overwrites.gradients.get(step)
        if stale and step.runs_backward and not (step.layer.replayable or stale.lost):
            yield (
                f"{step.place}: layer {stale.writer.name!r} later writes over a bottom of this "
                f"{step.spec.type}; give its top {stale.writer.tops[0].name!r} a name of its own"
            )
