"""What a run of a case leaves, as far as the forks and BVLC Caffe word it alike."""

import gzip
import json
import re
from pathlib import Path

from tests.parity.outcome import Outcome, sketch

RECORDED = Path(__file__).parent / "recorded"
_RESULT = re.compile(
    r"(Iteration \d+).*(, loss = \S+)|(T\w+ net output .*|class\d+: .*|Missing t.*)"
)


def collect(folder, log):
    blobs = Outcome.collect(folder, "").only("run_iter_6.caffemodel").values
    return {
        "log": ["".join(parts) for parts in _RESULT.findall(log)],
        "blobs": {name: [float(f"{v:.6g}") for v in sketch(blob)] for name, blob in blobs.items()},
        "files": {path.name: path.read_text() for path in sorted(folder.glob("results/*"))},
    }


def save(name, outcome):
    (RECORDED / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(outcome).encode(), mtime=0))


def load(name):
    return json.loads(gzip.decompress((RECORDED / f"{name}.json.gz").read_bytes()))
