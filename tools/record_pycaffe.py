"""Run the scripts of tests/pycaffe under real pycaffe, and store what they print as fixtures.

CAFFE_PREFIX=/path/to/caffe python -m tools.record_pycaffe [SCRIPT ...]
"""

import sys
import tempfile
from pathlib import Path

from tests.pycaffe import reference
from tests.workspace import CAFFE_PREFIX, make_data


def record(scratch: Path, names: list[str]) -> None:
    make_data(scratch / "data")
    for name in names:
        print(name, flush=True)
        reference.prepare(folder := scratch / name, scratch / "data")
        if name == reference.TRAINING:
            reference.save(name, reference.real_training(folder))
        else:
            reference.save(name, reference.real_output(folder, name))


if __name__ == "__main__":
    if not CAFFE_PREFIX:
        sys.exit("Set CAFFE_PREFIX to the folder that holds real Caffe's bin/python.")
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), sys.argv[1:] or [*reference.SCRIPTS, reference.TRAINING])
