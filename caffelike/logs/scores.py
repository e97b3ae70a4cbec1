"""Two logs of `caffe test` or `caffe time`, compared by their means."""

import math
import re
from collections.abc import Iterator

import numpy as np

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
