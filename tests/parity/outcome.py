"""What a run leaves behind, in a form that can be stored and compared."""

import base64
import gzip
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from caffelike.formats.schema import BlobProto, NetParameter, SolverState

LOG_TOLERANCE = 2e-4  # Relative, for each number.
BLOB_TOLERANCE = 2e-3  # Relative, in the L2 norm of each blob.
BLOB_FLOOR = 1e-9
SKETCH_SIZE = 64
RECORDED = Path(__file__).parent / "recorded"

_PREFIX = re.compile(r"[IWEF]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ (\S+:\d+\] .*)")
_NUMBER = re.compile(r"(?<=[ (])(-?\d+\.?\d*(?:e[-+]\d+)?)(?=[ ,)]|$)")
_PACE = re.compile(r"\(\S+ iter/s, \S+s/")
# Lines of our own; lines that depend on thread timing; Caffe's inner layers and upgrade notices.
_UNCOMPARED = re.compile(
    r"\w+\.py:|blocking_queue|data_layer.cpp:73|layer_factory|upgrade_proto"
    r"|.*Skipping parameter init|hdf5.cpp|image_data_layer.cpp:70"
    r"|window_data_layer.cpp:(148|196)"
)
# What Caffe logs of a recurrent layer's unrolled net, and WindowData's second echo of its settings.
_INNER = re.compile(
    r"(?<=independent streams.\n)(.*\n)+?(.*recurrent_layer.cpp:150.*\n)+"
    r"|^.*Window data layer:\n(  .*\n)+",
    re.MULTILINE,
)
_DEVICE_LINES = re.compile(r"caffe.cpp:2(11|18|23)\]|device_id: ")


@dataclass
class Outcome:
    log: list[str]
    # Each snapshot's layer list, or iteration counters.
    facts: dict[str, list]
    shapes: dict[str, list[int]]
    digests: dict[str, str]
    values: dict[str, np.ndarray]

    @classmethod
    def collect(cls, folder, log):
        facts, found = {}, {}
        for path in sorted(folder.glob("*.caffemodel")):
            model = NetParameter.FromString(path.read_bytes())
            facts[path.name] = [model.name] + [
                [layer.name, layer.type, layer.phase, list(layer.bottom), list(layer.top)]
                for layer in model.layer
            ]
            for layer in model.layer:
                found |= {f"{path.name} {layer.name} {i}": b for i, b in enumerate(layer.blobs)}
        for path in sorted(folder.glob("*.solverstate")):
            state = SolverState.FromString(path.read_bytes())
            facts[path.name] = [state.iter, state.current_step, state.learned_net]
            found |= {f"{path.name} history {i}": blob for i, blob in enumerate(state.history)}
        for path in sorted(folder.glob("*_iter_*.h5")):
            facts[path.name], arrays = read_hdf5(path)
            found |= {f"{path.name} {name}": blob for name, blob in arrays.items()}
        values = {name: np.array(blob.data, np.float32) for name, blob in found.items()}
        values |= {f"{n} diff": np.array(b.diff, np.float32) for n, b in found.items() if b.diff}
        return cls(
            log=comparable_lines(log),
            facts=facts,
            shapes={name: list(blob.shape.dim) for name, blob in found.items()},
            digests={n: hashlib.sha256(v.tobytes()).hexdigest()[:8] for n, v in values.items()},
            values=values,
        )

    def sketched(self):
        values = {name: sketch(array) for name, array in self.values.items()}
        return Outcome(self.log, self.facts, self.shapes, self.digests, values)

    def only(self, file):
        parts = (self.facts, self.shapes, self.digests, self.values)
        return Outcome([], *({k: v for k, v in p.items() if k.startswith(file)} for p in parts))

    def save(self, name, fingerprint):
        small = self.sketched()
        values = {
            key: base64.b64encode(v.astype("<f4")).decode() for key, v in small.values.items()
        }
        content = json.dumps({**vars(small), "values": values, "fingerprint": fingerprint})
        (RECORDED / f"{name}.json.gz").write_bytes(gzip.compress(content.encode(), mtime=0))

    @classmethod
    def load(cls, name, fingerprint):
        content = json.loads(gzip.decompress((RECORDED / f"{name}.json.gz").read_bytes()))
        assert content.pop("fingerprint") == fingerprint, "run tools/record_parity.py again"
        values = {
            k: np.frombuffer(base64.b64decode(v), "<f4") for k, v in content["values"].items()
        }
        return cls(**{**content, "values": values})


def read_hdf5(path):
    """Its groups and texts, and its arrays as blobs."""
    facts, arrays = [], {}

    def take(name, item):
        if isinstance(item, h5py.Group):
            facts.append(name)
        elif item.dtype.kind == "S":
            facts.append(item[()].decode())
        elif not name.startswith("caffelike_"):
            arrays[name] = BlobProto(shape={"dim": item.shape}, data=np.ravel(item).tolist())

    with h5py.File(path) as file:
        file.visititems(take)
    return facts, arrays


def sketch(values):
    """Sum a large blob into buckets with random signs, which keeps L2 distances to about 10%."""
    if values.size <= SKETCH_SIZE:
        return values
    random = np.random.RandomState(0)
    buckets = random.randint(SKETCH_SIZE, size=values.size)
    signs = random.randint(2, size=values.size) * 2.0 - 1
    return np.bincount(buckets, values * signs, SKETCH_SIZE)


def comparable_lines(log):
    """Lines without their time stamps. Those of an echo have none."""
    log = _INNER.sub("", log).replace("net.cpp:798]", "net.cpp:744]")
    lines = [match[1] if (match := _PREFIX.fullmatch(line)) else line for line in log.splitlines()]
    return [
        _PACE.sub("(", line)
        for line in lines
        if not (_UNCOMPARED.match(line) or _DEVICE_LINES.match(line))
    ]


def assert_same_log(ours, caffes):
    for our_line, caffe_line in zip(ours, caffes, strict=False):
        our_parts, caffe_parts = _NUMBER.split(our_line), _NUMBER.split(caffe_line)
        message = f"\n ours: {our_line}\nCaffe: {caffe_line}"
        assert our_parts[::2] == caffe_parts[::2], message
        for found, expected in zip(our_parts[1::2], caffe_parts[1::2], strict=True):
            error = abs(float(found) - float(expected))
            assert error <= LOG_TOLERANCE * abs(float(expected)), message
    assert len(ours) == len(caffes)


def assert_same(ours, caffes, *, bit_for_bit=False):
    assert_same_log(ours.log, caffes.log)
    assert ours.facts == caffes.facts
    assert ours.shapes == caffes.shapes
    assert ours.values.keys() == caffes.values.keys()
    for name, expected in caffes.values.items():
        error, size = np.linalg.norm(ours.values[name] - expected), np.linalg.norm(expected)
        assert error <= BLOB_TOLERANCE * size + BLOB_FLOOR, f"{name}: off by {error} of {size}"
    if bit_for_bit:
        assert ours.digests == caffes.digests
        assert ours.log == caffes.log


def run_ours(project, case, data_folder, flags):
    case.write(project.folder, data_folder)
    result = project.command(*case.arguments, *flags.split())
    assert result.code == 0, result.last_line
    return Outcome.collect(project.folder, result.log)
