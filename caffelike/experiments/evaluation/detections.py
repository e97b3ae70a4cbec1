"""A detector's average precisions, as SSD's solver computes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from caffelike.errors import require_choice
from caffelike.experiments.evaluation.dataset import Records
from caffelike.experiments.evaluation.scorer import Scorer
from caffelike.forks.ssd.data import label_maps
from caffelike.forks.ssd.data.evaluation import AP_VERSIONS, ClassPrecision, class_precisions
from caffelike.graph.model import Step
from caffelike.net.module import Net


@dataclass
class Precisions:
    version: str
    classes: list[ClassPrecision]
    outputs: dict[str, float] = field(default_factory=dict)

    @property
    def merit(self) -> float:
        return sum(each.ap for each in self.classes) / max(1, len(self.classes))

    def summary(self) -> dict[str, float]:
        return {"map": self.merit}

    def verdict(self) -> str:
        return f"has a mAP of {self.merit:.6f}, by the ap_version {self.version}"

    def by_class(self, names: Sequence[str]) -> list[dict[str, Any]]:
        return [{"label": x.label, "name": names[x.label]} | x._asdict() for x in self.classes]


class DetectionScorer(Scorer):
    """Takes the rows that `head`, a DetectionEvaluate, gives."""

    def __init__(self, net: Net, records: Records, head: Step, version: str) -> None:
        super().__init__(net, records)
        require_choice("ap_version", version, AP_VERSIONS)
        self.blob, self.ends = head.spec.bottom[0], [head]
        self._param, self._version = head.layer.param, version
        self._rows: list[Tensor] = []

    def names(self, file: str | None) -> list[str]:
        labels, definition = range(self._param.num_classes), self.net.graph.definition
        if file:
            objects = [label for label in labels if label != self._param.background_label_id]
            known = label_maps.read_names(file, objects)
        else:
            known = label_maps.names_in_net(definition.net.layer, definition.paths)
        return [known.get(label, str(label)) for label in labels]

    def run_end(self, step: Step, bottoms: list[Tensor], fresh: int) -> list[Tensor]:
        tops = step.run([rows[:, :, rows[0, 0, :, 0] < fresh] for rows in bottoms])
        self._rows.append(tops[0][0, 0].float().cpu())
        return tops

    @torch.no_grad()
    def score(self, title: str) -> Precisions:
        self._rows.clear()
        for _ in self.passes(title):
            pass
        self.net.verify()
        rows = torch.cat(self._rows).numpy()
        return Precisions(self._version, class_precisions(rows, self._version))
