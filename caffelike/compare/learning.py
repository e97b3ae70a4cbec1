"""A port in training: its first weights, Dropout, running means, gradients and updates."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffelike.compare.alignment import Alignment
from caffelike.compare.matching import Matching
from caffelike.compare.report import Difference, Mend
from caffelike.compare.trace import Call, Trace, skipped
from caffelike.errors import InputError
from caffelike.export.agreement import TOLERANCE
from caffelike.export.plan import leading_to
from caffelike.export.port.loaders import filler_call
from caffelike.export.port.templates import utils
from caffelike.export.updates import GRADIENT_LEEWAY, UpdateMistake, Updates, gradient_errors
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step
from caffelike.randomness import fillers
from caffelike.randomness.stream import RandomStream

_DRAWS = 20_000
# In standard errors. A right port passes some thousand such tests in all but one of 10,000 runs.
_SIGMAS = 5.5


def first_weights(matching: Matching, loaded: set[Step]) -> Difference | None:
    """The port must still hold the weights that it was made with."""
    stream, wrong, is_mended = RandomStream(0), [], True
    # Of the layers that share a blob, the first fills it.
    owners = {caffe.stored: (caffe, port) for caffe, port in reversed(list(matching.slots()))}
    for caffe, port in reversed(owners.values()):
        filler, shape = caffe.blob.filler, caffe.blob.shape
        if caffe.step in loaded or caffe.step.spec.blobs or port.tensor.numel() != math.prod(shape):
            continue
        if filler.type in ("gaussian", "uniform") and filler.sparse < 0:
            shape = (_DRAWS,)  # They do not depend on it.
        is_fixed = filler.type in ("constant", "bilinear")
        count = 1 if is_fixed else min(10, -(-_DRAWS // math.prod(shape)))
        draws = [fillers.fill(filler, shape, stream).ravel() for _ in range(count)]
        ours = torch.from_numpy(np.concatenate(draws))
        theirs = port.tensor.to("cpu", torch.float32, copy=True)
        is_alike = partial(torch.allclose, atol=1e-6) if is_fixed else _drawn_alike
        if not is_alike(theirs.flatten(), ours):
            text = f"{port.name} starts {_spread(theirs)}, and Caffe's {filler.type} filler"
            wrong.append((caffe.step, f"{text} {_spread(ours)}.", port.place))
            with suppress(InputError):  # A port has no code for some fillers.
                exec(filler_call(filler, "weight"), vars(utils) | {"weight": theirs})
            is_mended &= is_alike(theirs.flatten(), ours)
    if not wrong:
        return None
    step, text, place = wrong[0]
    text += f" {len(wrong) - 1} more arrays differ." if len(wrong) > 1 else ""
    remedy = "Fill it as the layer's filler does; `caffelike port` writes such code."
    return Difference.at(step, "first weights", text, remedy, place, checked=is_mended)


def _drawn_alike(found: Tensor, reference: Tensor) -> bool:
    """By the variance and by Kolmogorov and Smirnov's test."""
    found, reference = (x[:: max(1, len(x) // _DRAWS)].double() for x in (found, reference))
    noise = math.sqrt(1 / len(found) + 1 / len(reference))
    both = torch.cat([found, reference])
    shares = [
        torch.searchsorted(x.sort()[0], both, right=True) / len(x) for x in (found, reference)
    ]
    squares = [(x - reference.mean()).square() for x in (found, reference)]
    # The cube root of a mean of squares is close to normal, even for a few values.
    ratio = float(squares[0].mean() / squares[1].mean()) ** (1 / 3)
    spread = float(squares[1].std() / squares[1].mean()) / 3
    distance = float((shares[0] - shares[1]).abs().max())
    return distance <= (_SIGMAS / 2 + 0.2) * noise and (
        len(found) < 8 or abs(ratio - 1) <= _SIGMAS * max(spread, 0.35) * noise
    )


def _spread(values: Tensor) -> str:
    least, most = map(float, values.aminmax())
    if least == most:
        return f"at {least:g}"
    return f"between {least:.3g} and {most:.3g} with a deviation of {float(values.std()):.3g}"


def dropout(alignment: Alignment, matching: Matching) -> Iterator[Difference]:
    """Dropouts pair off by the weights that they follow, as a ReLU may be on either side."""
    calls = [call for call in alignment.trace.calls if call.drops and call.settings.get("p", 0.5)]
    for step in alignment.steps:
        if not kind_of(step.spec).drops or not step.layer.draws or not step.layer.in_train_phase:
            continue
        ratio = step.layer.param.dropout_ratio
        parents = matching.partners_of(matching.caffe.parents[step.tops[0]])
        here = [x for x in alignment.trace.calls if set(matching.port.parents[x]) == parents]
        at_step = partial(Difference.at, step, remedy=f"Use nn.Dropout({ratio:g}).")
        if not (call := next((x for x in calls if x in here), None)):
            mend = Mend(afterwards=dict.fromkeys(here[:1], partial(_add_dropout, ratio)))
            yield at_step("missing Dropout", "The port has no Dropout here.", mend=mend)
            continue
        calls.remove(call)
        mend = Mend(afterwards={call: partial(_change, "dropout", {"p": ratio})})
        drops_planes = call.name != "dropout" and math.prod(call.output.shape[2:]) > 1
        if not math.isclose(p := call.settings.get("p", 0.5), ratio, rel_tol=1e-5):
            text = f"The port drops {p:g} of the values, and Caffe {ratio:g}."
            yield at_step("Dropout ratio", text, port=call.place, mend=mend)
        elif drops_planes or "alpha" in call.name:
            text = f"The port calls {call.name}, and Caffe drops single values."
            yield at_step("Dropout kind", text, port=call.place, mend=mend)
    for call in calls:
        before = (
            x for x in reversed(alignment.steps) for v in x.tops if call in alignment.found[v]
        )
        text = "The port has a Dropout after it, and Caffe has none."
        step = next((x for x in before if not kind_of(x.spec).is_split), alignment.steps[-1])
        mend = Mend(edits={call: skipped})
        yield Difference.at(step, "extra Dropout", text, "Remove it.", call.place, mend=mend)


def _add_dropout(ratio: float, trace: Trace, call: Call) -> None:
    trace.calls.append(Call("dropout", [call], call.output, settings={"p": ratio}))


def _change(name: str, settings: dict[str, Any], trace: Trace, call: Call) -> None:
    call.name, call.settings = name, call.settings | settings


def running_means(matching: Matching) -> Iterator[Difference]:
    """torch's usual momentum only follows the data more closely, so that counts as no mistake."""
    wrong = {
        pair: ours
        for pair in matching.pairs
        if pair.caffe.by_batch and (ours := pair.caffe.momentum) and ours < 0.5
        if math.isclose(pair.port.momentum or 0, 1 - ours, rel_tol=1e-5)
    }
    changes = {
        call: partial(_change, call.name, {"momentum": ours})
        for pair, ours in wrong.items()
        for call in pair.port.calls
    }
    for pair, ours in wrong.items():
        text = f"The port's momentum is {1 - ours:g}, but torch counts it the other way round."
        step, place = pair.caffe.slots["mean"].step, list(pair.port.slots.values())[-1].place
        remedy, mend = f"Make it {ours:.3g}.", Mend(afterwards=changes)
        yield Difference.at(step, "BatchNorm momentum", text, remedy, place, mend=mend)


def gradients(alignment: Alignment, matching: Matching, factor: float) -> Difference | None:
    """Both backward passes are done. They meet the last layer first.

    The port's loss is `factor` times Caffe's.
    """
    pairs, entries = [], []
    for caffe, port in matching.slots():
        if (ours := caffe.gradient()) is not None and port.stored is not None:
            theirs = port.gradient()
            found = torch.zeros_like(ours) if theirs is None else theirs.reshape(ours.shape)
            pairs.append((caffe, port, port.stored))
            entries.append((matching.block_of(caffe.step), ours, found / factor))
    rows = zip(pairs, entries, gradient_errors(entries), strict=True)
    for (caffe, port, stored), (_, ours, found), error in reversed(list(rows)):
        if error <= TOLERANCE * GRADIENT_LEEWAY:
            continue
        at_step = partial(Difference.at, caffe.step, port=port.place, error=error)
        if not stored.requires_grad:
            mend = Mend(action=lambda: [weight.requires_grad_() for *_, weight in pairs])
            text = f"{port.name} is frozen, and Caffe trains it."
            return at_step("gradient", text, "Set requires_grad for all that it trains.", mend=mend)
        norms = f"{float(found.norm()):.4g}, and Caffe's {float(ours.norm()):.4g}"
        text = f"The gradient of {port.name} has a norm of {norms}."
        if cut := _last_detach(alignment.trace):
            mend = Mend(edits={cut: skipped})
            return at_step("gradient", text, f"Remove the {cut.place}.", mend=mend)
        return at_step(None if found.any() else "gradient", text)
    return None


def _last_detach(trace: Trace) -> Call | None:
    """Of the calls that pass a tensor on to the loss, but let no gradient back."""
    calls = leading_to(trace.calls, trace.returned, lambda x: x.inputs, lambda x: [x])
    for call in reversed(calls):
        given = [x.output for x in call.inputs[:1] if x.output.requires_grad]
        if given and not call.output.requires_grad and torch.equal(given[0], call.output):
            return call
    return None


def extra_parameters(updates: Updates, matching: Matching) -> Iterator[UpdateMistake]:
    for pair in matching.pairs:
        # A bias before a BatchNorm learns nothing.
        roles = {"scale", "shift"} | (set() if pair.port.by_batch else {"bias"})
        extra = roles - pair.caffe.slots.keys()
        for role, slot in pair.port.slots.items():
            learns = slot.stored is not None and slot.stored.requires_grad
            if learns and slot.stored in updates.group_of and role in extra:
                text = f"The port learns {slot.name}, which Caffe's net does not have."
                step = pair.caffe.first.step
                yield UpdateMistake(step, "extra parameter", text, "Remove it.", slot.place)
