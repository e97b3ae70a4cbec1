"""DeepLab's MatWrite, which hands scores to its MATLAB scripts and its CRF."""

import struct

import torch
from torch import Tensor

from caffelike.data import lists
from caffelike.errors import error_context, require
from caffelike.files import expand_home, write_whole
from caffelike.formats.blobs import Array, Shape
from caffelike.layers.base import MANY, Impure, four_axes
from caffelike.randomness.generators import Randomness

_HEADER = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
_INT8, _INT32, _UINT32, _SINGLE, _MATRIX = 1, 5, 6, 7, 14


class MatWrite(Impure):
    """Writes each bottom to PREFIX + NAME_blob_N.mat. `source` has a NAME for each pass."""

    bottom_count, top_count = (1, MANY), (0, 0)
    positive_fields = ("period",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for shape in bottoms:
            four_axes(shape)
        return []

    def start(self, randomness: Randomness, device: torch.device) -> None:
        require(
            randomness.ranks == 1 or not self.training, "MatWrite cannot train on several ranks"
        )
        self.passes, self.names = 0, list[str]()
        if self.param.HasField("source"):
            with error_context("mat_write_param.source"):
                lines = lists.numbered_lines(self.paths.find(self.param.source))
                self.names = [line.split()[0][: -self.param.strip or None] for _, line in lines]
            require(all(self.names), "mat_write_param.strip leaves nothing of a name")

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        number, self.passes = self.passes, self.passes + 1
        if number % self.param.period:
            return []
        require(
            number < len(self.names) or not self.names,
            f"mat_write_param.source has names for only {len(self.names)} passes",
        )
        stem = expand_home(self.param.prefix) + (
            self.names[number] if self.names else f"iter_{number}"
        )
        for index, bottom in enumerate(bottoms):
            values = bottom.detach().reshape(four_axes(tuple(bottom.shape))).float().cpu().numpy()
            write_whole({f"{stem}_blob_{index}.mat": _mat_file("data", values.T)})
        return []


def _mat_file(name: str, values: Array) -> list[bytes]:
    """A MAT file of level 5 with one variable, in single precision."""
    matrix = (
        _element(_UINT32, struct.pack("<II", _SINGLE, 0))
        + _element(_INT32, struct.pack(f"<{values.ndim}i", *values.shape))
        + _element(_INT8, name.encode())
        + _element(_SINGLE, values.astype("<f4", copy=False).tobytes("F"))
    )
    return [_HEADER, _element(_MATRIX, matrix)]


def _element(kind: int, content: bytes) -> bytes:
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)
