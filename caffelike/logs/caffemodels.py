"""Two models' weights, compared layer by layer."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from caffelike.distances import finite_parts
from caffelike.errors import error_context, require
from caffelike.formats import binary, blobs
from caffelike.logs.tolerances import Tolerances, require_verdict
from caffelike.tables import aligned, brief, json_verdict, printable_lines

_VALUES_AT_ONCE = 1 << 20
# Below this root mean square, a blob holds only rounding: a bias ahead of BatchNorm, for one.
_NOISE = 1e-7
# HDF5 files leave out a blob that belongs to another layer.
_SHARED = object()
_ONLY_WEIGHTS = (
    "Only the weights are compared, not the settings or gradients that a model may hold."
)


@dataclass(frozen=True)
class BlobGap:
    layer: str
    index: int
    shape: str
    same: bool
    # Why some or all of the values cannot be compared.
    note: str = ""
    # The length of the difference over that of the longer blob: 0 if equal, 1.4 if unrelated.
    distance: float | None = None
    largest_gap: float | None = None


@dataclass(frozen=True)
class WeightComparison:
    a: str
    b: str
    blobs: list[BlobGap]
    notes: list[str]

    @property
    def consistent(self) -> bool:
        return all(blob.same for blob in self.blobs)

    def as_json(self) -> dict[str, Any]:
        return json_verdict(self.consistent) | asdict(self)

    def as_text(self) -> str:
        return printable_lines(self._lines())

    def _lines(self) -> Iterator[str]:
        apart = [blob for blob in self.blobs if not blob.same]
        if apart:
            yield f"DIFFERENT: {len(apart)} of {len(self.blobs)} blobs differ."
            yield f'First difference: layer "{apart[0].layer}", blob {apart[0].index}'
        else:
            equal = not any(blob.distance for blob in self.blobs)
            yield f"CONSISTENT: all {len(self.blobs)} blobs are {'equal' if equal else 'close'}."
        yield from ("", f"A: {self.a}", f"B: {self.b}", "")
        rows: list[tuple[str, ...]] = [("layer", "blob", "shape", "distance", "largest gap", "")]
        for blob in self.blobs:
            figures = ("" if x is None else f"{x:.3g}" for x in (blob.distance, blob.largest_gap))
            remark = blob.note or ("" if blob.same else "differs")
            rows.append((brief(blob.layer, 60), str(blob.index), blob.shape, *figures, remark))
        yield from aligned(rows, "<" * len(rows[0]))
        if any(blob.distance for blob in apart):
            yield ""
            yield "Unrelated weights are about 1.4 apart. Training makes rounding alone grow too."
        yield from ("", *self.notes)


def compare_weights(
    a: str | os.PathLike[str], b: str | os.PathLike[str], tolerance: float = Tolerances.weights
) -> WeightComparison:
    """Layers are matched by name, as Caffe matches them when it loads a model.

    Any two diverged runs are nan alike, so if nothing else differs, that is an InputError.
    """
    paths = os.fspath(a), os.fspath(b)
    layers_a, layers_b = map(_read, paths)
    gaps, notes = [], [_ONLY_WEIGHTS]
    for name in layers_a | layers_b:
        for index, (x, y) in enumerate(zip_longest(layers_a.get(name, []), layers_b.get(name, []))):
            if x is _SHARED or y is _SHARED:
                notes.append(f'Blob {index} of "{name}" is shared, and compared in its owner only.')
            else:
                gaps.append(_gap(name, index, x, y, tolerance))
    result = WeightComparison(*paths, gaps, notes)
    unknown = [f'layer "{x.layer}", blob {x.index}: {x.note}' for x in gaps if x.note]
    require_verdict(result.consistent, unknown[:1])
    return result


def _read(path: str) -> dict[str, list[Any]]:
    layers: dict[str, list[Any]] = {}
    for layer in binary.read_model(path):
        with error_context(f"{path}: layer {layer.name!r}"):
            arrays = [_SHARED if blob is None else blobs.to_array(blob) for blob in layer.blobs]
        layers.setdefault(str(layer.name), []).extend(arrays)
    require(any(layers.values()), f"{path}: it holds no weights")
    return layers


def _gap(name: str, index: int, a: Any, b: Any, tolerance: float) -> BlobGap:
    shape = blobs.describe((b if a is None else a).shape)
    if a is None or b is None:
        return BlobGap(name, index, shape, False, f"only in {'B' if a is None else 'A'}")
    # Old files pad every shape to four axes with leading ones.
    if (1,) * (4 - a.ndim) + a.shape != (1,) * (4 - b.ndim) + b.shape:
        return BlobGap(name, index, shape, False, f"is {blobs.describe(b.shape)} in B")
    squares, largest, note = np.zeros(3), 0.0, ""
    for start in range(0, a.size, _VALUES_AT_ONCE):
        x, y = (side.reshape(-1)[start : start + _VALUES_AT_ONCE].astype(float) for side in (a, b))
        if not (parts := finite_parts(x, y)):
            whose = " and ".join(n for n, v in (("A", x), ("B", y)) if not np.isfinite(v).all())
            return BlobGap(name, index, shape, False, f"nan or inf in {whose}")
        if np.isnan(x).any():
            note = "nan in A and B"
        x, y = parts
        squares += [(x - y) @ (x - y), x @ x, y @ y]
        largest = max(largest, float(np.abs(x - y).max(initial=0)))
    size = max(squares[1:])
    distance = math.sqrt(squares[0] / size) if size else 0.0
    same = distance <= tolerance or (tolerance > 0 and size < _NOISE**2 * a.size)
    return BlobGap(name, index, shape, bool(same), note, distance, largest)
