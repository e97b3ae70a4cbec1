"""Which detections are right, and the average precision that follows."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelike import glog
from caffelike.forks.ssd.data import boxes
from caffelike.formats.blobs import Array


def overlaps(found: Array, wanted: Array, edge: int, own_edge: int) -> Array:
    """Of each found box with each wanted one.

    With an `edge` of 1, what two boxes share includes its last pixel. With `own_edge`, they do.
    """
    # In pixels, the fork gives boxes that lie apart one pixel in common.
    common = np.maximum(boxes.areas(boxes.intersections(found[:, None], wanted), edge), edge)
    unions = boxes.areas(found, own_edge)[:, None] + boxes.areas(wanted, own_edge) - common
    with np.errstate(all="ignore"):
        return np.where(common > 0, common / unions, 0)


def verdicts(overlaps: Array, threshold: float, ignored: NDArray[np.bool_]) -> Array:
    """For detections by falling score: (1, 0) if true, (0, 1) if false, (0, 0) if ignored."""
    result, taken = np.tile(np.float32([0, 1]), (len(overlaps), 1)), set[int]()  # type: ignore[arg-type]
    for index in np.flatnonzero(overlaps.max(1, initial=0) >= threshold):
        nearest = int(overlaps[index].argmax())
        if ignored[nearest]:
            result[index] = 0, 0
        elif nearest not in taken:
            result[index] = 1, 0
            taken.add(nearest)
    return result


def _eleven_points(precision: Array, recall: Array) -> float:
    levels = (precision[recall.astype(float) >= tenths / 10] for tenths in range(11))
    return sum(float(level.max(initial=0)) for level in levels) / 11


def _integral(precision: Array, recall: Array) -> float:
    return float(precision.astype(float) @ np.diff(recall, prepend=0))


def _max_integral(precision: Array, recall: Array) -> float:
    """Unlike VOC's own tool, the fork lets a step in recall have the precision from before it."""
    best = np.maximum.accumulate(precision[::-1])[::-1]
    return _integral(np.concatenate([best[:1], best[:-1]]), recall)


AP_VERSIONS: dict[str, Callable[[Array, Array], float]] = {
    "11point": _eleven_points,
    "MaxIntegral": _max_integral,
    "Integral": _integral,
}


def average_precision(scores: Array, is_true: Array, objects: int, version: str) -> float:
    if not (objects and len(scores)):
        return 0.0
    hits = is_true[np.argsort(-scores, kind="stable")].cumsum(dtype=np.float32)
    precision = hits / np.arange(1, len(hits) + 1, dtype=np.float32)
    return AP_VERSIONS[version](precision, hits / np.float32(objects))


class ClassPrecision(NamedTuple):
    label: int
    objects: int
    detections: int
    right: int
    ap: float


def class_precisions(rows: Array, version: str) -> list[ClassPrecision]:
    """From the rows that DetectionEvaluate gave in all batches of a test."""
    counts, detections = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(1)]
    found = []
    for label in np.unique(counts[:, 1]).astype(int).tolist():
        own = detections[detections[:, 1] == label]
        objects = int(counts[counts[:, 1] == label, 2].sum())
        precision = average_precision(own[:, 2], own[:, 3], objects, version)
        found.append(ClassPrecision(label, objects, len(own), int(own[:, 3].sum()), precision))
    return found


def mean_average_precision(rows: Array, version: str, logs_classes: bool) -> float:
    classes = class_precisions(rows, version)
    for each in classes:
        if not each.detections:
            text = f"Missing true_pos for label: {each.label}"
            glog.say("solver.cpp:524", text, level=logging.WARNING)
        elif logs_classes:
            glog.say("solver.cpp:540", f"class{each.label}: {each.ap:g}")
    return sum(each.ap for each in classes) / max(1, len(classes))
