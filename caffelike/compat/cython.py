"""Stand-ins for the Cython modules of Fast R-CNN and its descendants, where they are not built."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import InputError

Boxes = NDArray[Any]

_LAST_PIXEL = np.array([0, 0, 1, 1], np.float32)  # These boxes include it.


def gpu_nms(dets: Boxes, thresh: float, device_id: int = 0) -> list[int]:
    """Of rows of (box, score), the best that overlap no better one by more than `thresh`."""
    import torch

    from caffelike.nn.detection import suppress

    order = dets[:, 4].argsort()[::-1]
    covered = torch.from_numpy(dets[order, :4].astype(np.float32) + _LAST_PIXEL)
    return list(order[suppress(covered, thresh) or slice(1)].tolist())


def cpu_nms(dets: Boxes, thresh: float) -> list[int]:
    """Unlike the GPU's, it also drops a box whose overlap equals `thresh`."""
    single = np.float32(thresh)
    return gpu_nms(dets, float(single if float(single) < thresh else np.nextafter(single, -np.inf)))


def bbox_overlaps(boxes: Boxes, query_boxes: Boxes) -> Boxes:
    """Intersection over union, with a row for each box and a column for each query."""
    first = np.asarray(boxes, float)[:, :4].T[:, :, None]
    second = np.asarray(query_boxes, float)[:, :4].T[:, None]
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]) + 1
    common = sides.clip(min=0).prod(0)
    union = sum((each[2:] - each[:2] + 1).prod(0) for each in (first, second)) - common
    return np.asarray(np.divide(common, union, out=np.zeros_like(common), where=common > 0))


# Each module's source file, and its function.
MODULES = {
    "cpu_nms": ("cpu_nms.pyx", "cpu_nms"),
    "gpu_nms": ("gpu_nms.pyx", "gpu_nms"),
    "cython_nms": ("nms.pyx", "nms"),
    "cython_bbox": ("bbox.pyx", "bbox_overlaps"),
    "_mask": ("_mask.pyx", ""),  # COCO's, which the scripts import for any data set.
}
# Projects edit these functions. Ours stands in while the source, without spaces, holds the pattern.
_NMS = r"xx2-xx1\+1\).*ovr=inter/\(iarea\+areas\[j\]-inter\)ifovr>=thresh:"
_FUNCTIONS: dict[str, tuple[Callable[..., object], str]] = {
    "cpu_nms": (cpu_nms, _NMS),
    "nms": (cpu_nms, _NMS),
    "gpu_nms": (gpu_nms, r"scores=dets\[:,4\]"),
    "bbox_overlaps": (bbox_overlaps, r"\[k,0\]\+1\).*=iw\*ih/ua"),
}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def functions_of(source: Path) -> dict[str, Callable[..., object] | None]:
    """Each function of a .pyx file, and ours that does the same."""
    text = re.sub("#.*", "", source.read_text(errors="replace"))
    parts = re.split(r"(?m)^c?p?def +(\w+) *\(", text)
    found = {}
    for name, body in zip(parts[1::2], parts[2::2], strict=True):
        ours, pattern = _FUNCTIONS.get(name, (None, ""))
        found[name] = ours if re.search(pattern, "".join(body.split())) else None
    return found


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if last not in MODULES:
            return None
        built = PathFinder.find_spec(name, path)
        # A file that Python 3 built has a version in its name.
        if built and os.path.basename(built.origin or "") != f"{last}.so":
            return None
        file, function = MODULES[last]
        if name == "pycocotools._mask":
            folders = [os.path.join(folder, package) for folder in sys.path]
            installed = PathFinder.find_spec(name, [at for at in folders if at not in (path or ())])
            if installed:
                return installed
        for source in (Path(folder, file) for folder in path or sys.path):
            if source.is_file():
                return ModuleSpec(name, _StandIn(functions_of(source)), origin=str(source))
        if function and (package or built):
            return ModuleSpec(name, _StandIn({function: _FUNCTIONS[function][0]}))
        return None


class _StandIn(Loader):
    def __init__(self, functions: dict[str, Callable[..., object] | None]) -> None:
        self.functions = functions

    def exec_module(self, module: ModuleType) -> None:
        for name, ours in self.functions.items():
            setattr(module, name, ours or _refusal(module.__name__, name))


def _refusal(module: str, function: str) -> Callable[..., object]:
    advice = "install pycocotools" if module.endswith("_mask") else "build it with Cython"

    def refuse(*arguments: object, **named: object) -> None:
        raise InputError(f"{module} is not built, and its {function} has no stand-in; {advice}")

    return refuse
