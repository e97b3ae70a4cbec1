"""The port's loss against Caffe's, on the same scores and labels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from caffelike.compare.alignment import Alignment
from caffelike.compare.report import Difference
from caffelike.distances import value_error
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value

_SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda scores: scores.softmax(1),
    "sigmoid": torch.sigmoid,
}


class _Mistake(NamedTuple):
    step: Step
    cause: str
    explanation: str
    remedy: str
    # What the port multiplies some of Caffe's losses by, and does to the scores of `step`.
    factors: Mapping[Step, float] = {}
    squash: Callable[[Tensor], Tensor] = torch.clone
    # Whether it is multiplied by the batch size too.
    sums: bool = False


def loss_steps(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if any(top.loss_weight for top in step.tops)]


def predictions(steps: Sequence[Step]) -> list[Value]:
    """The blobs that weights lead to, and that the losses read."""
    learned: set[Value] = set()
    for step in steps:
        if step.layer.declared or learned.intersection(step.bottoms):
            learned.update(step.tops)
    return [value for step in loss_steps(steps) for value in step.bottoms if value in learned]


def caffes_loss(alignment: Alignment) -> Tensor:
    """Caffe's loss layers on the port's own scores, in the place of the port's loss."""
    return _total(alignment, _Mistake(alignment.steps[0], "", "", ""))


@torch.no_grad()
def compare_losses(passes: Sequence[Alignment]) -> Difference | None:
    """A mistake must explain the port's loss in all passes."""

    def explains(mistake: _Mistake) -> bool:
        pairs = ((x.trace.result.cpu(), _total(x, mistake)) for x in passes)
        return all(found.isfinite() and value_error(found, ours) <= 1e-4 for found, ours in pairs)

    alignment = passes[0]
    steps = loss_steps(alignment.steps)
    none = _Mistake(steps[-1], "", "", "Compute it as Caffe's layer does.")
    # A port may divide by the prototxt's batch size, which ours is not.
    share = 1 / math.prod(steps[-1].bottoms[0].shape[:1])
    if explains(none) or explains(none._replace(factors=dict.fromkeys(steps, share), sums=True)):
        return None
    ours, theirs = float(_total(alignment, none)), alignment.trace.result.item()
    mistake = next(filter(explains, _mistakes(alignment, theirs / ours if ours else 0)), none)
    text = f"The port's loss is {theirs:.6g}, and Caffe's {ours:.6g}. {mistake.explanation}"
    return Difference.at(mistake.step, mistake.cause or None, text.strip(), mistake.remedy)


def _batch_size(alignment: Alignment) -> int:
    return math.prod(alignment.tensors[loss_steps(alignment.steps)[-1].bottoms[0]].shape[:1])


def _total(alignment: Alignment, mistake: _Mistake) -> Tensor:
    total = torch.zeros(())
    for step in loss_steps(alignment.steps):
        bottoms = [alignment.tensors[value] for value in step.bottoms]
        if mistake.step is step:
            bottoms[0] = mistake.squash(bottoms[0])
        for value, top in zip(step.tops, step.run(bottoms), strict=True):
            total += top.sum() * value.loss_weight * mistake.factors.get(step, 1)
    return total * _batch_size(alignment) if mistake.sums else total


def _mistakes(alignment: Alignment, ratio: float) -> Iterator[_Mistake]:
    steps = loss_steps(alignment.steps)
    weights = {step: max((top.loss_weight for top in step.tops), key=abs) for step in steps}
    main = max(reversed(steps), key=lambda step: abs(weights[step]))
    others = [step for step in steps if step is not main]
    for group in [*([step] for step in steps), others] if others else []:
        names, remedy = " and ".join(step.name for step in group), "Add it times its loss_weight."
        text = f"The port leaves out {names}."
        yield _Mistake(group[0], "loss weight", text, remedy, dict.fromkeys(group, 0))
        text = f"The port gives {names} a weight of 1, and Caffe {weights[group[0]]:g}."
        yield _Mistake(group[0], "loss weight", text, remedy, {x: 1 / weights[x] for x in group})
    for step in steps:
        if name := kind_of(step.spec).squash:
            text = f"The port applies {name} to the scores, and its loss does so again."
            remedy = "Give the loss the scores."
            yield _Mistake(step, f"second {name}", text, remedy, squash=_SQUASHES[name])
    cause, remedy = "loss normalization", "Divide as Caffe's layer does."
    if main.spec.type == "EuclideanLoss":
        remedy = "Take half the sum of squares, over the batch size."
    yield _Mistake(main, cause, "The port sums over the batch.", remedy, sums=True)
    text = f"It is {ratio:.6g} times Caffe's on both batches."
    yield _Mistake(main, cause, text, remedy, dict.fromkeys(steps, ratio))
    each = ratio / _batch_size(alignment)
    text = f"It is Caffe's times the batch size, times {each:.6g}."
    yield _Mistake(main, cause, text, remedy, dict.fromkeys(steps, each), sums=True)
