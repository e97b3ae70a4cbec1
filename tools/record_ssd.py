"""Run the cases of tests/ssd in the forks, and store their results as the tests' fixtures.

python -m tools.record_ssd FOLDER [PATTERN ...]

FOLDER holds each fork's `caffe` program, under the names ssd, refinedet and textboxes. Their OpenCV
must use libjpeg-turbo, as ours does.
"""

import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from tests.ssd import outcome
from tests.ssd.cases import CASES
from tests.ssd.pictures import make_data


def record(programs: Path, scratch: Path, patterns: list[str]) -> None:
    make_data(scratch / "data")
    for name, case in CASES.items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            print(name, flush=True)
            case.write(folder := scratch / name, scratch / "data")
            program = programs / (name if name in ("refinedet", "textboxes") else "ssd")
            done = subprocess.run(
                [program, *case.arguments], cwd=folder, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr[-3000:])
            outcome.save(
                name, {**outcome.collect(folder, done.stderr), "fingerprint": case.fingerprint}
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]).resolve(), Path(temporary), sys.argv[2:] or ["*"])
