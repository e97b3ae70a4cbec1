"""Holding a port's training against a reference."""

import re
from pathlib import Path

import numpy as np

from tests.export.running import succeed
from tests.parity.outcome import Outcome

TOLERANCE = 1e-3
PORT = ("port", "--solver", "solver.prototxt", "-o", "port")
_PROGRESS = re.compile(r".*(Iteration \d|net output|Test loss|clipping|Solving|Policy)")
_NUMBER = re.compile(r"(?<=[ (])(-?\d+\.?\d*(?:e[-+]\d+)?)(?=[ ,)]|$)")


def log_error(ours, caffes):
    """The lines must be the same but for their numbers. Return those numbers' largest error."""
    errors = []
    ours, caffes = ([line for line in log if _PROGRESS.match(line)] for log in (ours, caffes))
    for our_line, caffe_line in zip(ours, caffes, strict=True):
        found, expected = _NUMBER.split(our_line), _NUMBER.split(caffe_line)
        assert found[::2] == expected[::2]
        for a, b in zip(map(float, found[1::2]), map(float, expected[1::2]), strict=True):
            errors.append(abs(a - b) / max(abs(b), 1e-12))
            assert errors[-1] <= TOLERANCE, f"\n port: {our_line}\nCaffe: {caffe_line}"
    return max(errors, default=0)


def weight_error(project, caffes, reduce=np.asarray):
    """Of each blob of the last snapshot in the L2 norm, after its way back to a .caffemodel."""
    last = max(Path("port/snapshots").glob("*.pt"), key=lambda p: int(p.stem.split("_")[-1]))
    Path("back").mkdir()
    arguments = ("--solver", "solver.prototxt", "--weights", last)
    succeed(project, "export", *arguments, "-o", f"back/{last.stem}.caffemodel")
    errors = [
        np.linalg.norm(reduce(values) - caffes.values[name])
        / max(np.linalg.norm(caffes.values[name]), 1e-6)
        for name, values in Outcome.collect(Path("back"), "").values.items()
    ]
    assert max(errors) <= TOLERANCE
    return float(max(errors))
