"""One pass of a test net over each of its records."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.experiments.evaluation.confusion import Counts, PixelCounts
from caffelike.experiments.evaluation.dataset import Records
from caffelike.export.plan import unsplit
from caffelike.export.session import accelerate
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step
from caffelike.layers.losses import Classifying
from caffelike.net.interpreter import Interpreter, Observer
from caffelike.net.module import Net
from caffelike.nn.losses import by_class
from caffelike.progress import progress_bar
from caffelike.solvers.resume import layer_states, restore_layers

# Small batches are counted together, since counting has a fixed cost.
_SCORES_AT_ONCE = 1 << 16


class Scorer:
    """A net that can go over its records again and again.

    The last batch wraps round. It runs whole, but the steps in `ends` see only its new records.
    """

    blob: str
    ends: Collection[Step]

    def __init__(self, net: Net, records: Records) -> None:
        self.net, self.records = net, records
        self._batches = math.ceil(len(self.records) / self.records.batch_size)
        self._start = layer_states([net.graph])
        accelerate(net, self._batches)

    def rewind(self) -> None:
        restore_layers([self.net.graph], self._start)

    def run_end(self, step: Step, bottoms: list[Tensor], fresh: int) -> list[Tensor]:
        """The tops for the first `fresh` records of the batch."""
        raise NotImplementedError

    def passes(self, title: str, observer: Observer | None = None) -> Iterator["_Pass"]:
        size = self.records.batch_size
        with progress_bar(title, self._batches) as show:
            for batch in range(self._batches):
                run = _Pass(self, min(size, len(self.records) - batch * size), observer)
                for segment in self.net.segments:
                    segment.run_in(run)
                yield run
                show(batch + 1)


class _Pass(Interpreter):
    def __init__(self, scorer: Scorer, fresh: int, observer: Observer | None) -> None:
        super().__init__(scorer.net.graph, {}, observer, scorer.net.fusions)
        self._scorer, self.fresh = scorer, fresh

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if step not in self._scorer.ends:
            return super().call(step, bottoms)
        whole = self.aliasing.read(step, bottoms) if self.aliasing else list(bottoms)
        return self._scorer.run_end(step, whole, self.fresh)


class ClassScorer(Scorer):
    """Takes the scores and the labels that the net's Accuracy layer, or else its loss, reads."""

    def __init__(self, net: Net, records: Records, blob: str | None) -> None:
        super().__init__(net, records)
        graph = net.graph
        writers = {top: step for step in graph.steps for top in step.tops}
        with error_context(graph.source):
            self._heads = heads = {
                step: (unsplit(step.bottoms[0], graph.steps), step.layer)
                for step in graph.steps
                if isinstance(step.layer, Classifying)
            }
            self._head = _choose({step: heads[step][0].name for step in heads}, blob)
        scores, self._layer = heads[self._head]
        self.blob, self.label_blob = scores.name, unsplit(self._head.bottoms[1], graph.steps).name
        self._are_probabilities = bool(kind_of(writers[scores].spec).squash)
        items, self.classes, positions = self._layer.class_axis(scores.shape)
        self._labels_pixels = len(scores.shape) > 3 and positions > 1
        require(
            scores.shape[0] == self.records.batch_size and items % scores.shape[0] == 0,
            f"{self._head.place}: the first axis of {self.blob!r} is not the batch of records",
        )
        self.ends = {
            step
            for step in graph.steps
            if step.bottoms and (step in heads or kind_of(step.spec).is_loss)
            if step.bottoms[0].shape[:1] == (self.records.batch_size,)
        }
        # The scores and labels of the batches that are not yet counted.
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def run_end(self, step: Step, bottoms: list[Tensor], fresh: int) -> list[Tensor]:
        size, cut = self.records.batch_size, bottoms
        if fresh < size:
            # A third bottom of a loss over classes has no row for each record.
            by_record = 2 if step in self._heads else len(bottoms)
            cut = [x[: len(x) * fresh // size] for x in bottoms[:by_record]] + bottoms[by_record:]
        if step is self._head:
            items, classes, _ = self._layer.class_axis(tuple(cut[0].shape))
            rows = cut[0].reshape(items, classes, -1).transpose(1, 2).reshape(-1, classes)
            self._waiting.append((rows, cut[1].flatten()))
        tops = step.run(cut)
        if fresh < size and len(tops) > 1:  # Later layers may read a loss's probabilities.
            tops[1:] = step.run(bottoms)[1:]
        return tops

    @torch.no_grad()
    def score(self, title: str, numbers: Sequence[int]) -> Counts:
        """With the net's present weights, from the first record. Label i becomes `numbers[i]`."""
        kind, total = PixelCounts if self._labels_pixels else Counts, len(self.records)
        counts = kind(self.classes, self._are_probabilities)
        ends = {top for step in self.ends for top in step.tops if not top.shape}
        sums = {value: 0.0 for value in self.net.graph.outputs if value in ends}
        first = end = 0
        for run in self.passes(title, partial(self._renumber, numbers) if numbers else None):
            for value in sums:
                sums[value] += run.tensors[value].item() * run.fresh
            end += run.fresh
            if end == total or len(self._waiting) * self._waiting[0][0].numel() >= _SCORES_AT_ONCE:
                self._count(counts, range(first, end))
                first = end
        require(counts.total, f"{self._head.place}: every label is its ignore_label")
        counts.outputs = {value.name: sums[value] / total for value in sums}
        return counts

    def _renumber(self, numbers: Sequence[int], step: Step, tops: list[Tensor]) -> None:
        for at, top in enumerate(step.tops):
            if top.name == self.label_blob and not step.bottoms:
                labels, table = tops[at], tops[at].new_tensor(numbers)
                places = labels.long().clamp(0, len(table) - 1)
                tops[at] = torch.where(places == labels, table[places], labels)

    def _count(self, counts: Counts, numbers: range) -> None:
        self.net.verify()
        scores, labels = map(torch.cat, zip(*self._waiting, strict=True))
        self._waiting.clear()
        _, indices, counted = by_class(scores, labels, 1, self._layer.ignored)
        kept = slice(None) if counted is None else counted.flatten()
        # A net that labels each pixel has no one mistake in a record.
        records = torch.arange(numbers.start, numbers.stop, device=scores.device)
        is_whole = len(records) == len(scores)
        counts.add(scores[kept], indices.flatten()[kept], records[kept] if is_whole else None)


def _choose(scores: dict[Step, str], blob: str | None) -> Step:
    """The last one, since side heads come before the main one."""
    require(
        scores,
        "it has no Accuracy layer, and no loss over classes; caffelike test gives its outputs",
    )
    steps = [step for step, name in scores.items() if blob in (None, name)]
    if not steps:
        hint = did_you_mean(str(blob), scores.values())
        raise InputError(f"--blob: no Accuracy or loss takes {blob!r} as its scores{hint}")
    return ([step for step in steps if kind_of(step.spec).is_metric] or steps)[-1]
