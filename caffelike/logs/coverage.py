"""What a comparison of two logs leaves out, and whether the rest is enough for a verdict."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from caffelike.logs import band, lockstep
from caffelike.logs.band import CurvePair
from caffelike.logs.curves import Curve, Curves
from caffelike.logs.parsed import Integers, blob_of

# A test is itself a mean of many batches, so fewer of them show the noise.
_TESTS_FOR_NOISE = 4
# More noise would hide twice the loss or error.
_MOST_NOISE = math.log(2)


def why_inconclusive(
    a: Curves, b: Curves, pairs: Sequence[CurvePair], tolerance: float
) -> str | None:
    """None if a difference could have shown. The first pair is the train loss."""
    if any(lockstep.is_evidence(pair.a, pair.b, tolerance) for pair in pairs):
        return None
    needed = {"train": band.POINTS_FOR_NOISE, "test": _TESTS_FOR_NOISE}
    measured = [pair for pair in pairs if len(pair.at) >= needed[pair.a.phase]]
    if not measured:
        return (
            f"the logs share {len(pairs[0].at)} of the {needed['train']} train losses that it "
            f"takes to tell a gap from noise, and fewer than {needed['test']} tests"
        )
    if pairs[0].stays_at_first_value() and not (a.run.finished and b.run.finished):
        return "neither run has left its first loss in the iterations that the logs share"
    if not any(map(_has_little_noise, measured)):
        return "the curves are so noisy that twice the loss would pass for another seed"
    return None


def _has_little_noise(pair: CurvePair) -> bool:
    """Only the later windows count, since most differences take time to show."""
    end = max(window.last for window in pair.windows)
    return any(w.noise < _MOST_NOISE for w in pair.windows if w.last > end / 2)


def left_out(a: Curves, b: Curves, pairs: Sequence[CurvePair]) -> Iterator[str]:
    """Notes on each curve, or part of one, that is not compared."""
    if extent(a) != extent(b):
        yield f"A has {extent(a)}, and B has {extent(b)}"
    titles = defaultdict(list)
    for pair in pairs:
        for title, reason in _left_out_of_pair(pair, a, b):
            titles[reason].append(title)
    paired = {id(curve) for pair in pairs for curve in (pair.a, pair.b)}
    for label, curves in ("A", a), ("B", b):
        # A table's columns are all its own, whereas Caffe repeats the loss among the outputs.
        outputs = curves.train_outputs if curves.log.columns else curves.other_train_outputs
        for curve in (*outputs, *curves.tests):
            if id(curve) not in paired and (curve.phase, curve.name) != ("train", "loss"):
                title = curve.title_for(blob_of(curve.name))
                titles[_why_unpaired(curve, curves, label)].append(title)
    for reason, listed in titles.items():
        yield f"not compared, since {reason}: {', '.join(dict.fromkeys(listed))}"


def _why_unpaired(curve: Curve, curves: Curves, label: str) -> str:
    if curve.kind == "other":
        return "only single losses and accuracies have a band"
    if curve.phase == "train" and curve.kind == "loss":
        return "a part of the train loss may differ widely between two seeds"
    if curve.phase == "train":
        reason = "the accuracy of a training batch is too coarse"
        if curves.log.columns and not any(test.kind == "accuracy" for test in curves.tests):
            reason += f" (if it is a test's, give --column val_acc={curve.name})"
        return reason
    return f"only {label} has it"


def _left_out_of_pair(pair: CurvePair, a: Curves, b: Curves) -> Iterator[tuple[str, str]]:
    """What is left out, and why."""
    title = pair.a.title
    for label, own, other, other_log in ("A", pair.a, pair.b, b), ("B", pair.b, pair.a, a):
        if len(own) and not len(other):
            yield title, f"only {label} has it"
            return
        if len(at := own.iteration[~np.isfinite(own.value)]):
            yield f"{title} at {iterations(at)}", f"{label} has nan or inf"
        alone = other_log.reaches(own.iteration) & ~band.covers(other, own.iteration)
        if pair.windows and alone.any():
            yield f"{title} at {iterations(own.iteration[alone])}", f"only {label} has values there"
    if len(pair.a) and not pair.windows:
        yield title, "A and B share no iteration with usable values"
    if pair.skips_first_test:
        yield "the test at iteration 0", "untrained BatchNorm statistics can give any result"


def iterations(at: Integers) -> str:
    return f"{len(at)} iterations from {at[0]} to {at[-1]}" if len(at) > 1 else f"iteration {at[0]}"


def extent(curves: Curves) -> str:
    span = curves.extent
    return f"iterations {span.start} to {span.stop - 1}" if curves.spans else "none"
