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
    layers = "".join(map(_renamed, names)).splitlines(keepends=True)
    # A captured pass draws Dropout's masks after all data.
    layers.sort(key=lambda layer: "DummyData" not in layer)
    # The history holds the gradients, however small the rate is.
    return Case("".join(layers), "base_lr: 1e-4 max_iter: 2", "test_iter test_interval")


MERGED = {f"merged-{number}": _merged(number) for number in range(_NETS)}
