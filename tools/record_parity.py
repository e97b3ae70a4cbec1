"""Run the parity table in real Caffe, and store its results as the tests' fixtures.

CAFFE_PREFIX=/path/to/caffe python -m tools.record_parity [PATTERN ...]
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from tests.parity.cases import CASES, ORIGINS
from tests.parity.merged_cases import MERGED
from tests.parity.outcome import RECORDED, Outcome
from tests.workspace import CAFFE_PREFIX, make_data, run_caffe


def record_snapshots(scratch: Path) -> None:
    """The files of Caffe's own that cases resume or fine-tune from."""
    (scratch / "data/by_caffe").mkdir()
    for name, case in ORIGINS.items():
        case = replace(case, solver=f'{case.solver} snapshot_prefix: "data/by_caffe/{name}"')
        case.write(scratch / name, scratch / "data")
        run_caffe(scratch / name, case.arguments)
    shutil.copytree(scratch / "data/by_caffe", RECORDED / "by_caffe", dirs_exist_ok=True)


def record(scratch: Path, patterns: list[str]) -> None:
    make_data(scratch / "data")
    if patterns == ["*"]:
        record_snapshots(scratch)
    shutil.copytree(RECORDED / "by_caffe", scratch / "data/by_caffe", dirs_exist_ok=True)
    for name, case in (CASES | MERGED).items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            print(name, flush=True)
            case.write(scratch / name, scratch / "data")
            log = run_caffe(scratch / name, case.arguments)
            Outcome.collect(scratch / name, log).save(name, case.fingerprint)
    for path in RECORDED.glob("*.json.gz"):
        if path.name.removesuffix(".json.gz") not in CASES | MERGED:
            path.unlink()


if __name__ == "__main__":
    if not CAFFE_PREFIX:
        sys.exit("Set CAFFE_PREFIX to the folder that holds real Caffe's bin/caffe.")
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), sys.argv[1:] or ["*"])
