"""The port's loss against Caffe's, on the same scores and labels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from caffelike.compare.alignment import Alignment, gap
from caffelike.compare.report import Difference
from caffelike.graph.model import Step, Value
from caffelike.layers.user_code import UserCodeError, user_code

_SQUASHES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "SoftmaxWithLoss": ("softmax", lambda scores: scores.softmax(1)),
    "SigmoidCrossEntropyLoss": ("sigmoid", torch.sigmoid),
}


class _Slip(NamedTuple):
    step: Step
    cause: str
    explanation: str
    remedy: str
    # What the port multiplies some of Caffe's losses by, and does to the scores of `step`.
    factors: Mapping[Step, float] = {}
    squash: Callable[[Tensor], Tensor] = torch.clone


def loss_steps(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if any(top.loss_weight for top in step.tops)]


def predictions(steps: Sequence[Step]) -> list[Value]:
    """The blobs that weights lead to, and that the losses read."""
    learned: set[Value] = set()
    for step in steps:
        if step.layer.declared or learned.intersection(step.bottoms):
            learned.update(step.tops)
    return [value for step in loss_steps(steps) for value in step.bottoms if value in learned]


def loss_of(
    function: Callable[..., Any], result: Any, labels: Sequence[Sequence[Tensor]]
) -> Tensor:
    """`labels` are the forms in which the function may take them. The first that works counts."""
    errors = []
    for form in labels:
        try:
            with user_code("the loss"):
                loss = function(result, *form)
                if not isinstance(loss, Tensor) or loss.numel() != 1:
                    raise TypeError("it must return a tensor of one number")
                return loss.sum()
        except UserCodeError as error:
            errors.append(error)
    raise errors[0]


def compare_losses(passes: Sequence[tuple[Alignment, Tensor]], place: str) -> Difference | None:
    """Each pass comes with the port's loss. A slip must explain them all."""

    def explains(slip: _Slip | None) -> bool:
        return all(gap(loss.detach().cpu(), _total(each, slip)) <= 1e-4 for each, loss in passes)

    if explains(None):
        return None
    alignment, loss = passes[0]
    ours, theirs = float(_total(alignment, None)), loss.item()
    text = f"The port's loss is {theirs:.6g}, and Caffe's {ours:.6g}."
    for slip in filter(explains, _slips(alignment, theirs / ours if ours else 0)):
        text = f"{text} {slip.explanation}"
        return Difference.at(slip.step, slip.cause, text, slip.remedy, place, stage="loss")
    return Difference.at(loss_steps(alignment.steps)[-1], None, text, "", place, stage="loss")


@torch.no_grad()
def _total(alignment: Alignment, slip: _Slip | None) -> Tensor:
    total = torch.zeros(())
    for step in loss_steps(alignment.steps):
        bottoms = [alignment.tensors[value] for value in step.bottoms]
        if slip and slip.step is step:
            bottoms[0] = slip.squash(bottoms[0])
        for value, top in zip(step.tops, step.run(bottoms), strict=True):
            total += top.sum() * value.loss_weight * (slip.factors.get(step, 1) if slip else 1)
    return total


def _slips(alignment: Alignment, ratio: float) -> Iterator[_Slip]:
    steps = loss_steps(alignment.steps)
    weights = {step: max((top.loss_weight for top in step.tops), key=abs) for step in steps}
    main = max(reversed(steps), key=lambda step: abs(weights[step]))
    others = [step for step in steps if step is not main]
    for group in [*([step] for step in steps), others] if others else []:
        names, remedy = " and ".join(step.name for step in group), "Add it times its loss_weight."
        text = f"The port leaves out {names}."
        yield _Slip(group[0], "loss weight", text, remedy, dict.fromkeys(group, 0))
        text = f"The port gives {names} a weight of 1, and Caffe {weights[group[0]]:g}."
        yield _Slip(group[0], "loss weight", text, remedy, {x: 1 / weights[x] for x in group})
    for step in (step for step in steps if step.spec.type in _SQUASHES):
        name, squash = _SQUASHES[step.spec.type]
        text = f"The port applies {name} to the scores, and its loss does so again."
        yield _Slip(step, f"second {name}", text, "Give the loss the scores.", squash=squash)
    text, remedy = f"It is {ratio:.6g} times Caffe's on both batches.", "Divide it by that."
    if main.spec.type == "EuclideanLoss":
        remedy = "Take half the sum of squares, over the batch size."
    elif math.isclose(ratio, len(alignment.tensors[main.bottoms[0]]), rel_tol=1e-3):
        text, remedy = f"{text} That is their size.", "Take the mean over the batch."
    yield _Slip(main, "loss normalization", text, remedy, dict.fromkeys(steps, ratio))
