"""What `run --record` kept of a script's passes. caffelike_startup/recorder.py writes it.

The folder has recording.json, which gives its format, and NumPy archives without pickles. Each
image-*.npz has the `pixels` of an image, in BGR or grey, as the script's library decoded them.
Each pass-*.npz has the net's `files`, the `declared` shape of its first input, the names of its
`inputs` and `outputs` with their values as input0, output0 and so on, the `images` that were
opened before it, and its `time`.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from caffelike import glog
from caffelike.errors import InputError, error_context, require
from caffelike.files import write_whole
from caffelike.formats.blobs import Array, Shape

if TYPE_CHECKING:
    from caffelike.data.explaining import Explanation

FORMAT = 1
_INDEX, _VARIABLE = "recording.json", "CAFFELIKE_RECORDING"
_EMPTY = "Nothing is recorded, since the script ran no forward pass of a net with inputs"


@dataclass(frozen=True)
class Pass:
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    images: list[Path]

    @property
    def batch(self) -> Array:
        return next(iter(self.inputs.values()))


@dataclass(frozen=True)
class Recording:
    """The passes of one net. Its `files` are its prototxt, and then the models that it loaded."""

    files: Sequence[str]
    declared: Shape
    passes: list[Pass]

    def __str__(self) -> str:
        warnings = "".join(f" {text}." for text in self.explanation.preprocessing.warnings())
        return f"Recorded {os.path.basename(self.files[-1])}. {self.explanation.text}{warnings}"

    @property
    def shapes(self) -> dict[str, Shape]:
        """As --shape gives them. A lone input keeps the prototxt's batch size."""
        first = self.passes[0]
        if len(first.inputs) == 1:
            return {"": self.declared[:1] + first.batch.shape[1:]}
        return {name: values.shape for name, values in first.inputs.items()}

    @cached_property
    def explanation(self) -> "Explanation":
        from caffelike.data.explaining import Case, explain  # OpenCV takes a while to import.

        pixels = {path: _pixels(path) for each in self.passes for path in each.images}
        cases = [
            Case(item, [pixels[path] for path in each.images])
            for each in self.passes
            if each.images and each.batch.ndim == 4
            for item in each.batch[:2]
        ]
        return explain(cases, self.declared[2:])


@contextmanager
def recording_into(folder: str, say: Callable[[str], object]) -> Iterator[None]:
    """Scripts that start in here are recorded. At the end, `say` what each net got."""
    with error_context(folder):
        os.makedirs(folder, exist_ok=True)
        require(not os.listdir(folder), "it is not empty; choose another folder")
    write_whole({os.path.join(folder, _INDEX): [json.dumps({"format": FORMAT}).encode()]})
    path = os.environ[_VARIABLE] = os.path.abspath(folder)  # A script may change its folder.
    owner = os.getpid()
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        if os.getpid() == owner:  # A fork of the script may end here too.
            for line in list(map(str, read_recordings(path))) or [_EMPTY]:
                say(glog.one_line(line))


def read_recordings(folder: str) -> list[Recording]:
    """One for each net, in the order of their first passes."""
    index = Path(folder, _INDEX)
    require(index.is_file(), f"{folder} is not a recording; `caffelike run --record` makes one")
    with _reading(index):
        found = json.loads(index.read_bytes())["format"]
        require(found == FORMAT, f"its format is {found}, which needs a later caffelike")
    timed = [_read_pass(path) for path in Path(folder).glob("pass-*.npz")]
    nets: dict[Sequence[str], Recording] = {}
    for _, new in sorted(timed, key=lambda pair: pair[0]):
        nets.setdefault(new.files, Recording(new.files, new.declared, [])).passes.extend(new.passes)
    for net in nets.values():  # The other passes are warm-ups.
        net.passes[:] = [each for each in net.passes if each.images] or net.passes
    return list(nets.values())


def read_recording(folder: str, files: Sequence[str]) -> Recording:
    """That of the net whose paths end most like `files`, since the project may have moved."""

    def likeness(net: Recording) -> int:
        pairs = product(*([Path(x).resolve().parts for x in each] for each in (files, net.files)))
        return sum(a[at:] == b[at:] for a, b in pairs for at in range(-len(a), 0))

    nets = read_recordings(folder)
    require(nets, f"{folder}: {_EMPTY}")
    most = max(map(likeness, nets))
    best = [net for net in nets if likeness(net) == most]
    names = ", ".join(net.files[-1] for net in best)
    require(len(best) == 1, f"{folder} has several nets; give one of these as --weights: {names}")
    return best[0]


def _read_pass(path: Path) -> tuple[float, Recording]:
    with _reading(path), np.load(path) as stored:

        def texts(key: str) -> list[str]:
            return list(map(os.fsdecode, stored[key].tolist()))  # Python 2 stores bytes.

        def blobs(role: str) -> dict[str, Any]:
            return {name: stored[f"{role}{at}"] for at, name in enumerate(texts(f"{role}s"))}

        found = Pass(blobs("input"), blobs("output"), list(map(path.with_name, texts("images"))))
        shape = tuple(stored["declared"].tolist())
        return float(stored["time"]), Recording(tuple(texts("files")), shape, [found])


def _pixels(path: Path) -> Any:
    with _reading(path), np.load(path) as stored:
        return stored["pixels"]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with error_context(str(path)):
        try:
            yield
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
            raise InputError("it is damaged; record the script again") from None
