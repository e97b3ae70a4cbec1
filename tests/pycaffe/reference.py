"""Running the scripts under real pycaffe, and comparing what they print."""

import gzip
import hashlib
import io
import json
import os
import re
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np

from tests.parity.outcome import LOG_TOLERANCE, Outcome
from tests.pycaffe.scripts.common import show
from tests.workspace import CAFFE_PREFIX

FOLDER = Path(__file__).parent / "scripts"
RECORDED = Path(__file__).parent / "recorded"
SCRIPTS = [
    "classify", "containers", "detect", "fuzz", "gradients", "images", "pyramid",
    "python_layers", "rewriting", "solve", "specify", "surgery",
]  # fmt: skip
# Stands for `caffe train` on the files that this script writes.
TRAINING = "python_net"

# Caffe 1.0's load_image passes a keyword that scikit-image has since respelled.
_LAUNCHER = """
import os, runpy, sys, skimage.io
imread = skimage.io.imread
skimage.io.imread = lambda name, as_grey: imread(name, as_gray=as_grey)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_NUMBER = re.compile(r" (-?\d\.\d{6}e[-+]\d+)")


def prepare(folder, data_folder):
    (folder / "pictures").mkdir(parents=True)
    if not (folder / "data").exists():
        (folder / "data").symlink_to(data_folder)
    coarse = np.random.RandomState(0).randint(256, size=(9, 11, 4)).astype(np.uint8)
    pixels = coarse.repeat(5, 0).repeat(4, 1)
    for name, channels in {"colour": slice(3), "grey": 0, "clear": slice(4)}.items():
        cv2.imwrite(str(folder / "pictures" / f"{name}.png"), pixels[..., channels])


def run_real(folder, program, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(FOLDER), "PYTHONHOME": CAFFE_PREFIX}
    environment["PATH"] = f"{CAFFE_PREFIX}/bin"  # Where the caffe program looks for its Python.
    environment |= {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["PYTHONUNBUFFERED"] = "1"  # The caffe program never flushes Python's output.
    command = [Path(CAFFE_PREFIX, "bin", program), *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def real_output(folder, name, *arguments):
    return run_real(folder, "python", "-c", _LAUNCHER, FOLDER / f"{name}.py", *arguments).stdout


def real_training(folder):
    real_output(folder, TRAINING)
    done = run_real(folder, "caffe", "train", "-solver", "solver.prototxt")
    return training_report(folder, done.stdout, done.stderr)


def training_report(folder, printed, log):
    """What the layers printed, the log's results, and the snapshots, in the scripts' format."""
    outcome = Outcome.collect(folder, log)
    results = re.findall(r"(Iteration \d+|net output #\d+).*? (\w+) = (\S+)", log)
    with redirect_stdout(io.StringIO()) as report:
        print(printed, *(line for line in outcome.log if "net.cpp" in line), sep="\n")
        for where, name, value in results:
            show(f"{where} {name}", float(value))
        for name, values in outcome.values.items():
            show(name, values.reshape(outcome.shapes[name]))
    return report.getvalue()


def fingerprint(name):
    """Of a script, and of those beside it that it imports."""
    parts = [name, "common", *(["python_net", "user_layers"] if "python" in name else [])]
    text = "".join((FOLDER / f"{part}.py").read_text() for part in parts)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def save(name, printed):
    content = json.dumps({"fingerprint": fingerprint(name), "printed": printed})
    (RECORDED / f"{name}.json.gz").write_bytes(gzip.compress(content.encode(), mtime=0))


def recorded(name):
    content = json.loads(gzip.decompress((RECORDED / f"{name}.json.gz").read_bytes()))
    assert content["fingerprint"] == fingerprint(name), "run tools/record_pycaffe.py again"
    return content["printed"]


def differences(ours, caffes):
    """Words must be equal, and the numbers of an array near, relative to its norm."""
    for our_line, caffe_line in zip(ours.splitlines(), caffes.splitlines(), strict=False):
        our_parts, caffe_parts = _NUMBER.split(our_line), _NUMBER.split(caffe_line)
        found, expected = (np.array(parts[1::2], float) for parts in (our_parts, caffe_parts))
        if our_parts[::2] != caffe_parts[::2] or not np.all(
            np.abs(found - expected) <= LOG_TOLERANCE * expected[:1]
        ):
            yield f" ours: {our_line}\nCaffe: {caffe_line}"


def assert_same_output(ours, caffes):
    different = list(differences(ours, caffes))
    assert not different, "\n".join(different[:10])
    assert len(ours.splitlines()) == len(caffes.splitlines()) > 0
