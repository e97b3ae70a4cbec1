"""A detector's average precisions, as SSD's solver computes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from caffelike.errors import require_choice
from caffelike.experiments.evaluation.scorer import Passes
from caffelike.forks.ssd.data import label_maps
from caffelike.forks.ssd.data.evaluation import AP_VERSIONS, ClassPrecision, class_precisions
from caffelike.graph.model import Step
from caffelike.net.interpreter import Interpreter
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


class DetectionScorer(Passes):
    """Takes the rows that `head`, a DetectionEvaluate, gives."""

    def __init__(self, net: Net, head: Step, version: str, count: int | None) -> None:
        super().__init__(net, count)
        require_choice("ap_version", version, AP_VERSIONS)
        self._head, self._version = head, version
        self.blob, self.label_blob = head.spec.bottom
        self.classes = head.layer.param.num_classes

    def names(self, file: str | None) -> list[str]:
        definition, background = (
            self.net.graph.definition,
            self._head.layer.param.background_label_id,
        )
        if file:
            known = label_maps.read_names(file, [c for c in range(self.classes) if c != background])
        else:
            known = label_maps.names_in_net(definition.net.layer, definition.paths)
        return [known.get(label, str(label)) for label in range(self.classes)]

    @torch.no_grad()
    def score(
        self, progress: Callable[[int], None], done: int = 0, numbers: Sequence[int] = ()
    ) -> Precisions:
        rows = []
        for batch in range(self.batches):
            run = _Pass(self.net, self._head, len(self.records) - batch * self.records.batch_size)
            for segment in self.net.segments:
                segment.run_in(run)
            rows.append(run.rows)
            progress(done + batch + 1)
        self.net.verify()
        return Precisions(self._version, class_precisions(torch.cat(rows).numpy(), self._version))


class _Pass(Interpreter):
    """The last batch wraps round, so the `head` sees only the first `fresh` images."""

    def __init__(self, net: Net, head: Step, fresh: int) -> None:
        super().__init__(net.graph, {}, None, net.fusions)
        self._head, self._fresh = head, fresh

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if step is not self._head:
            return super().call(step, bottoms)
        tops = step.run([rows[:, :, rows[0, 0, :, 0] < self._fresh] for rows in bottoms])
        self.rows = tops[0][0, 0].float().cpu()
        return tops
