"""Stand-ins for the Cython modules of Fast R-CNN and its descendants, where they are not built."""

import os
import re
import sys
from importlib import import_module
from types import ModuleType

from .patching import insert

MYPY = False
if MYPY:
    from collections.abc import Callable, Sequence
    from typing import Any


def _suppress(dets, drops):
    # type: (Any, Callable[[Any], Any]) -> list[int]
    """Of rows of (box, score), the best that overlap no better one too much."""
    import numpy as np

    order = dets[:, 4].argsort()[::-1]
    boxes, kept = dets[order, :4].astype(np.float32).T, []
    while order.size:
        kept.append(int(order[0]))
        stays = ~drops(_overlaps(boxes[:, :1], boxes[:, 1:]))
        order, boxes = order[1:][stays], boxes[:, 1:].compress(stays, axis=1)
    return kept


def gpu_nms(dets, thresh, device_id=0):
    # type: (Any, float, int) -> list[int]
    return _suppress(dets, lambda overlaps: overlaps > thresh)


def cpu_nms(dets, thresh):
    # type: (Any, float) -> list[int]
    """Unlike the GPU's, it compares as doubles, and drops a box whose overlap equals `thresh`."""
    return _suppress(dets, lambda overlaps: overlaps.astype(float) >= thresh)


def cpu_soft_nms(boxes, sigma=0.5, Nt=0.3, threshold=0.001, method=0):  # noqa: N803
    # type: (Any, float, float, float, int) -> list[int]
    """In place: the rows that stay come first, by their lowered scores. Return their numbers."""
    import numpy as np

    done, count = 0, len(boxes)
    while done < count:
        best = done + boxes[done:count, 4].argmax()
        boxes[[done, best], :5] = boxes[[best, done], :5]
        rest = boxes[done + 1 : count, :5]
        overlaps = _overlaps(boxes[done, :4, None], rest[:, :4].T)
        if method == 2:
            rest[:, 4] *= np.exp(-overlaps * overlaps / sigma)
        else:
            rest[:, 4] *= np.where(overlaps > np.float32(Nt), 1 - overlaps if method == 1 else 0, 1)
        # The last rows that stay fill the gaps. That order decides between equal scores.
        stays = (overlaps == 0) | (rest[:, 4] >= np.float32(threshold))
        gaps = np.flatnonzero(~stays[: stays.sum()])
        rest[gaps] = rest[np.flatnonzero(stays)[::-1][: len(gaps)]]
        done, count = done + 1, done + 1 + stays.sum()
    return list(range(count))


def bbox_overlaps(boxes, query_boxes):
    # type: (Any, Any) -> Any
    """With a row for each box and a column for each query."""
    first, second = (each[:, :4].astype(float).T for each in (boxes, query_boxes))
    return _overlaps(first[:, :, None], second[:, None])


def _overlaps(first, second):
    # type: (Any, Any) -> Any
    """Intersection over union. Corners are on the first axis. A box includes its last pixel."""
    import numpy as np

    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]) + 1
    common = sides.clip(min=0).prod(0)
    areas = [(each[2:] - each[:2] + 1).prod(0) for each in (first, second)]
    return common / np.where(common > 0, areas[0] + areas[1] - common, 1)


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
_SOFT_NMS = (
    r"^np.ndarray\[float,ndim=2\]boxes,floatsigma=0.5,floatNt=0.3,floatthreshold=0.001,\w+method=0"
    r".*,x1\)\+1\).*ov=iw\*ih/ua.*ifov>Nt:weight=1-ov.*\(ov\*ov\)/sigma.*range\(N\)\]returnkeep"
)
_FUNCTIONS = {
    "cpu_nms": (cpu_nms, _NMS),
    "nms": (cpu_nms, _NMS),
    "cpu_soft_nms": (cpu_soft_nms, _SOFT_NMS),
    "gpu_nms": (gpu_nms, r"scores=dets\[:,4\]"),
    "bbox_overlaps": (bbox_overlaps, r"\[k,0\]\+1\).*=iw\*ih/ua"),
}  # type: dict[str, tuple[Any, str]]


def install():
    # type: () -> None
    insert(sys.meta_path, _finder)


class _Finder(object):
    """Python 2 calls the first two methods, and Python 3 the other three."""

    def __init__(self):
        # type: () -> None
        self.found = {}  # type: dict[str, dict[str, Any]]

    def find_module(self, name, path=None):
        # type: (str, Sequence[str] | None) -> _Finder | None
        last = name.rpartition(".")[2]
        if last not in MODULES:
            return None
        file, function = MODULES[last]
        if name == "pycocotools._mask" and isinstance(path, list):  # An installed one has it.
            path += [os.path.join(folder, "pycocotools") for folder in sys.path]
        folders = [folder or os.curdir for folder in path or sys.path]
        # A plain .so is Python 2's. One that came with a project seldom loads, and does as ours.
        own = [last + ".py", "{}.cpython-{}{}".format(last, *sys.version_info)]
        sources = [os.path.join(folder, file) for folder in folders]
        names = [each for folder in filter(os.path.isdir, folders) for each in os.listdir(folder)]
        if any(each == own[0] or each.startswith(own[1]) for each in names):
            return None
        functions = next((_functions_of(each) for each in sources if os.path.isfile(each)), None)
        is_built = str is bytes and last + ".so" in names
        if functions is None and function and (path or last + ".so" in names):
            functions = {function: _FUNCTIONS[function][0]}
        if functions is None or (is_built and not all(functions.values())):
            return None
        self.found[name] = functions
        return self

    def load_module(self, name):
        # type: (str) -> ModuleType
        self.exec_module(sys.modules.setdefault(name, ModuleType(name)))
        return sys.modules[name]

    def find_spec(self, name, path, target=None):
        # type: (str, Sequence[str] | None, object) -> Any
        if not self.find_module(name, path):
            return None
        return import_module("importlib.machinery").ModuleSpec(name, self)

    def create_module(self, spec):
        # type: (object) -> None
        return None

    def exec_module(self, module):
        # type: (ModuleType) -> None
        for name, ours in self.found[module.__name__].items():
            setattr(module, name, ours or _refusal(module.__name__, name))


def _functions_of(source):
    # type: (str) -> dict[str, Any]
    """Each function of a .pyx file, and ours that does the same, or None."""
    with open(source, "rb") as file:
        text = re.sub("#.*", "", file.read().decode("latin-1"))
    parts = re.split(r"(?m)^c?p?def +(\w+) *\(", text)
    found = {}
    for name, body in zip(parts[1::2], parts[2::2]):
        ours, pattern = _FUNCTIONS.get(name, (None, ""))
        found[str(name)] = ours if re.search(pattern, "".join(body.split())) else None
    return found


def _refusal(module, function):
    # type: (str, str) -> Callable[..., None]
    def refuse(*arguments, **named):
        # type: (object, object) -> None
        advice = "install pycocotools" if module.endswith("_mask") else "build it with Cython"
        message = "{} is not built, and its {} has no stand-in; {}"
        raise NotImplementedError(message.format(module, function, advice))

    return refuse


_finder = _Finder()
