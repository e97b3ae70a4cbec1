"""The layer cases, many to a net, since the compiler takes seconds for each net."""

import re
import zlib

from tests.parity.case import Case
from tests.parity.cases import CASES, NEED_PYTHON

_GROUPS = ("layer", "activation", "shape", "spatial", "loss", "recurrent", "in-place")
_NETS = 12


def _renamed(name):
    return re.sub(r'\b(name|bottom|top): "', rf'\1: "{name}/', CASES[name].net)


def _merged(number):
    # By a hash, so that a new case changes only one recording.
    names = [
        name
        for name in CASES
        if name.startswith(_GROUPS)
        and name not in NEED_PYTHON
        and zlib.crc32(name.encode()) % _NETS == number
    ]
    # Dropout's masks are drawn after all data, so data that is drawn must come first.
    names.sort(key=lambda name: "Dropout" in CASES[name].net)
    # The history holds the gradients, however small the rate is.
    return Case(
        "".join(map(_renamed, names)), "base_lr: 1e-4 max_iter: 2", "test_iter test_interval"
    )


MERGED = {f"merged-{number}": _merged(number) for number in range(_NETS)}
