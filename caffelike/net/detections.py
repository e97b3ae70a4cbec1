"""The mean average precision of a test, from DetectionEvaluate's rows."""

import logging
from typing import NamedTuple

import numpy as np

from caffelike import glog
from caffelike.data.annotated.evaluation import average_precision
from caffelike.errors import require
from caffelike.formats.blobs import Array
from caffelike.graph.model import Graph


def evaluations(graph: Graph) -> list[str]:
    """The outputs that DetectionEvaluate layers give."""
    steps = [step for step in graph.steps if step.spec.type == "DetectionEvaluate"]
    return [step.tops[0].name for step in steps if step.tops[0] in graph.outputs]


def require_eval_type(graph: Graph, eval_type: str) -> None:
    require(
        eval_type != "detection" or evaluations(graph),
        f'{graph.source}: eval_type "detection" needs a DetectionEvaluate at the test net\'s end',
    )


class MeanPrecision(NamedTuple):
    """The solver's fields of these names."""

    ap_version: str = "Integral"
    show_per_class_result: bool = False

    def __call__(self, rows: Array) -> float:
        counts, judged = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(1)]
        labels, total = np.unique(counts[:, 1]).astype(int), 0.0
        for label in labels:
            own, objects = judged[judged[:, 1] == label], counts[counts[:, 1] == label, 2].sum()
            precision = average_precision(own[:, 2], own[:, 3], int(objects), self.ap_version)
            total += precision
            if not len(own):
                text = f"Missing true_pos for label: {label}"
                glog.say("solver.cpp:524", text, level=logging.WARNING)
            elif self.show_per_class_result:
                glog.say("solver.cpp:540", f"class{label}: {precision:g}")
        return total / max(1, len(labels))
