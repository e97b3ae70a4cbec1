"""Two logs of `caffe test` or `caffe time`, compared by their means."""

import math
import re
from collections.abc import Iterator

import numpy as np

from caffelike.logs import lockstep
from caffelike.logs.band import POINTS_FOR_NOISE
from caffelike.logs.curves import Curves
from caffelike.logs.findings import Finding
from caffelike.logs.tolerances import Tolerances

# Rounding turns a few close predictions round, and JPEG decoders a few more.
_USUAL_GAP = 1e-3
_DRAWS = re.compile(r'(shuffle|mirror): true|rand_skip|type: "Python"|data_filler \{\s*type')


def means(curves: Curves) -> dict[str, tuple[float, float]]:
    """Each output's mean and its standard error. A log that is cut has only its batches."""
    found = {}
    for curve in curves.train_outputs:
        error = curve.value.std(ddof=1) / math.sqrt(len(curve)) if len(curve) > 1 else 0
        found[curve.name] = float(curve.value.mean()), float(error)
    for curve in curves.tests:
        found[curve.name] = float(curve.value[-1]), found.get(curve.name, (0, 0))[1]
    return found


def why_inconclusive(a: Curves, b: Curves, tolerance: float) -> str | None:
    """None if the scores are equal, or if there are enough batches to show their noise."""
    ours, theirs = means(a), means(b)
    shared = [(ours[name][0], theirs[name][0]) for name in ours if name in theirs]
    finite = [pair for pair in shared if all(map(math.isfinite, pair))]
    if not finite:
        return "no output has a finite mean in both logs"
    batches = {curve.name: curve for curve in b.train_outputs}
    pairs = [(curve, batches[curve.name]) for curve in a.train_outputs if curve.name in batches]
    count = min((len(curve) for pair in pairs for curve in pair), default=POINTS_FOR_NOISE)
    is_equal = all(math.isclose(x, y, rel_tol=_USUAL_GAP) for x, y in finite)
    is_in_lockstep = any(lockstep.is_evidence(x, y, tolerance) for x, y in pairs)
    if count >= POINTS_FOR_NOISE or is_equal or is_in_lockstep:
        return None
    return f"one log has {count} of the {POINTS_FOR_NOISE} batches that it takes to measure noise"


def differing(a: Curves, b: Curves, has_one_batch: bool, limits: Tolerances) -> Iterator[Finding]:
    """The same batches must give the same means; others may differ by their standard errors."""
    nets = [curves.log.runs[-1].train_net for curves in (a, b)]
    counts = {max(map(len, curves.train_outputs), default=0) for curves in (a, b)}
    draws = any(net and _DRAWS.search(net.text) for net in nets)
    sigmas = 0 if has_one_batch and len(counts) == 1 and not draws else limits.sigmas
    theirs = means(b)
    for name, (x, error) in means(a).items():
        y, other_error = theirs.get(name, (x, 0))
        noise = np.nan_to_num(sigmas * math.hypot(error, other_error))
        if not np.isclose(x, y, max(_USUAL_GAP, limits.lockstep), noise + 1e-6, equal_nan=True):
            text = f"the mean of {name} is {x:g} in A, {y:g} in B"
            yield Finding(name, 0, text, f"other weights or other data: {text}")
