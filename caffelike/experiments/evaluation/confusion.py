"""What is counted while a test set goes by. Its size does not grow with the records."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TOP_K = 5
MOST_MISTAKES = 40


class Misclassified(NamedTuple):
    confidence: float
    record: int
    label: int
    predicted: int


@dataclass
class Counts:
    classes: int
    # Otherwise the scores are logits.
    are_probabilities: bool
    # By label and predicted class. It is sparse, because nets for faces have 100,000 classes.
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    within_top_k: int = 0
    mistakes: list[Misclassified] = field(default_factory=list)
    # The net's own losses and accuracies.
    outputs: dict[str, float] = field(default_factory=dict)

    def add(self, scores: Tensor, labels: Tensor, records: Tensor | None) -> None:
        """A row of `scores` for each label. As in Caffe, ties and NaN count against the label."""
        own = labels[:, None]
        ranks = self.classes - (scores < scores.gather(1, own)).sum(1)
        self.within_top_k += int((ranks <= TOP_K).sum())
        wrong = (ranks > 1).nonzero()[:, 0]
        missed, predicted = scores[wrong].double(), labels.clone()
        lowest = torch.finfo(scores.dtype).min
        predicted[wrong] = missed.clamp(min=lowest).scatter(1, own[wrong], -torch.inf).argmax(1)
        pairs, times = (labels * self.classes + predicted).unique(return_counts=True)
        for pair, count in zip(pairs.tolist(), times.tolist(), strict=True):
            self.confusion[divmod(pair, self.classes)] += count
        if records is not None:
            beliefs = missed if self.are_probabilities else missed.softmax(1)
            confidence = beliefs.gather(1, predicted[wrong, None])[:, 0].nan_to_num(0)
            chosen = confidence.argsort(descending=True, stable=True)[:MOST_MISTAKES]
            rows = wrong[chosen]
            columns = confidence[chosen], records[rows], labels[rows], predicted[rows]
            found = [*self.mistakes, *map(Misclassified, *(column.tolist() for column in columns))]
            self.mistakes = heapq.nlargest(MOST_MISTAKES, found, key=lambda m: m.confidence)

    @property
    def total(self) -> int:
        return self.confusion.total()

    @property
    def right(self) -> int:
        return sum(count for (label, found), count in self.confusion.items() if label == found)

    @property
    def merit(self) -> float:
        """The best model has the most."""
        return self.right

    def verdict(self) -> str:
        return f"gets {self.right} of {self.total} right"

    def matrix(self) -> NDArray[np.int64]:
        matrix = np.zeros((self.classes, self.classes), np.int64)
        for pair, count in self.confusion.items():
            matrix[pair] = count
        return matrix

    def _totals(self) -> Counter[int]:
        totals: Counter[int] = Counter()
        for (label, _), count in sorted(self.confusion.items()):
            totals[label] += count
        return totals

    def by_class(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """With the class that each is most often taken for, if any, and how many times."""
        totals = self._totals()
        rivals: dict[int, dict[str, Any]] = {}
        for (label, found), count in sorted(self.confusion.items(), key=lambda x: (-x[1], x[0])):
            if found != label:
                rivals.setdefault(label, {"taken_for": names[found], "times": count})
        return [
            {
                "label": label,
                "name": names[label],
                "total": totals[label],
                "right": self.confusion[label, label],
                "accuracy": self.confusion[label, label] / totals[label] if totals[label] else None,
                **rivals.get(label, {"taken_for": None, "times": 0}),
            }
            for label in range(self.classes)
        ]

    def summary(self) -> dict[str, float]:
        """Each class that has records weighs the same in `mean_class`."""
        present = [self.confusion[label, label] / n for label, n in self._totals().items()]
        top_k = {"top5": self.within_top_k / self.total} if self.classes > TOP_K else {}
        return {"top1": self.right / self.total, **top_k, "mean_class": sum(present) / len(present)}


class PixelCounts(Counts):
    """Adds the intersection over union as in FCN's score.py, where the first of a tie wins."""

    def __init__(self, classes: int, are_probabilities: bool) -> None:
        super().__init__(classes, are_probabilities)
        self._intersections, self._unions = np.zeros((2, classes), np.int64)

    def add(self, scores: Tensor, labels: Tensor, records: Tensor | None) -> None:
        super().add(scores, labels, None)
        found = scores.argmax(1)
        is_right = found == labels
        self._intersections += labels[is_right].bincount(minlength=self.classes).cpu().numpy()
        either = torch.cat([labels, found[~is_right]])
        self._unions += either.bincount(minlength=self.classes).cpu().numpy()

    def _ious(self) -> dict[int, float]:
        """A class that neither occurs nor is predicted has none."""
        present = np.flatnonzero(self._unions).tolist()
        return {at: float(self._intersections[at] / self._unions[at]) for at in present}

    @property
    def merit(self) -> float:
        return fmean(self._ious().values())

    def verdict(self) -> str:
        return f"has a mean IoU of {self.merit:.6f}, and {super().verdict()}"

    def by_class(self, names: Sequence[str]) -> list[dict[str, Any]]:
        ious = self._ious()
        return [row | {"iou": ious.get(row["label"])} for row in super().by_class(names)]

    def summary(self) -> dict[str, float]:
        ious = self._ious()
        weighted = sum(ious[label] * n for label, n in self._totals().items()) / self.total
        return super().summary() | {"mean_iou": self.merit, "weighted_iou": weighted}
