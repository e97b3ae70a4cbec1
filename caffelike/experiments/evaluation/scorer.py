"""One pass of a test net over each of its records."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.experiments.evaluation.confusion import Counts, PixelCounts
from caffelike.experiments.evaluation.dataset import Records
from caffelike.export.session import accelerate
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.layers.classifying import Classifying
from caffelike.net.interpreter import Interpreter
from caffelike.net.module import Net
from caffelike.nn.losses import by_class
from caffelike.solvers.resume import layer_states, restore_layers

# Small batches are counted together, since counting has a fixed cost.
_SCORES_AT_ONCE = 1 << 16


class Passes:
    """A net that can go over its records again and again."""

    def __init__(self, net: Net, count: int | None) -> None:
        self.net = net
        with error_context(net.graph.source):
            self.records = Records(net.graph, count)
        self.batches = math.ceil(len(self.records) / self.records.batch_size)
        self._start = layer_states([net.graph])
        accelerate(net, self.batches)

    def rewind(self) -> None:
        restore_layers([self.net.graph], self._start)


class Scorer(Passes):
    """Takes the scores and the labels that the net's Accuracy layer, or else its loss, reads."""

    def __init__(self, net: Net, blob: str | None = None, count: int | None = None) -> None:
        super().__init__(net, count)
        graph = net.graph
        writers = {top: step for step in graph.steps for top in step.tops}

        def origin(value: Value) -> Value:
            step = writers[value]
            return origin(step.bottoms[0]) if kind_of(step.spec).is_split else value

        with error_context(graph.source):
            heads = {
                step: (origin(step.bottoms[0]), step.layer)
                for step in graph.steps
                if isinstance(step.layer, Classifying)
            }
            self._head = _choose({step: heads[step][0].name for step in heads}, blob)
        scores, self._layer = heads[self._head]
        self.blob, self.label_blob = scores.name, origin(self._head.bottoms[1]).name
        self._are_probabilities = bool(kind_of(writers[scores].spec).squash)
        items, self.classes, positions = self._layer.class_axis(scores.shape)
        self._labels_pixels = len(scores.shape) > 3 and positions > 1
        require(
            scores.shape[0] == self.records.batch_size and items % scores.shape[0] == 0,
            f"{self._head.place}: the first axis of {self.blob!r} is not the batch of records",
        )
        # For each, how many of its first bottoms have a row for each record.
        self._ends = {
            step: 2 if step in heads else len(step.bottoms)
            for step in graph.steps
            if step.bottoms and (step in heads or kind_of(step.spec).is_loss)
            if step.bottoms[0].shape[:1] == (self.records.batch_size,)
        }

    @torch.no_grad()
    def score(
        self, progress: Callable[[int], None], done: int = 0, numbers: Sequence[int] = ()
    ) -> Counts:
        """With the net's present weights, from the first record. Label i becomes `numbers[i]`."""
        net, size, total = self.net, self.records.batch_size, len(self.records)
        counts = (PixelCounts if self._labels_pixels else Counts)(
            self.classes, self._are_probabilities
        )
        ends = {top for step in self._ends for top in step.tops if not top.shape}
        sums = {value: 0.0 for value in net.graph.outputs if value in ends}
        waiting: list[list[Tensor]] = []
        first = 0
        for batch in range(self.batches):
            fresh = min(size, total - batch * size)
            run = _Pass(net, self._ends, self._head, fresh, size)
            if numbers:
                run.observer = partial(self._renumber, numbers)
            for segment in net.segments:
                segment.run_in(run)
            for value in sums:
                sums[value] += run.tensors[value].item() * fresh
            waiting.append(run.scored)
            end = batch * size + fresh
            if end == total or len(waiting) * run.scored[0].numel() >= _SCORES_AT_ONCE:
                net.verify()
                self._count(counts, waiting, range(first, end))
                waiting, first = [], end
            progress(done + batch + 1)
        require(counts.total, f"{self._head.place}: every label is its ignore_label")
        counts.outputs = {value.name: sums[value] / total for value in sums}
        return counts

    def _renumber(self, numbers: Sequence[int], step: Step, tops: list[Tensor]) -> None:
        for at, top in enumerate(step.tops):
            if top.name == self.label_blob and not step.bottoms:
                labels, table = tops[at], tops[at].new_tensor(numbers)
                places = labels.long().clamp(0, len(table) - 1)
                tops[at] = torch.where(places == labels, table[places], labels)

    def _count(self, counts: Counts, batches: list[list[Tensor]], numbers: range) -> None:
        layer, parts = self._layer, []
        for scores, labels in batches:
            items, classes, _ = layer.class_axis(tuple(scores.shape))
            rows = scores.reshape(items, classes, -1).transpose(1, 2).reshape(-1, classes)
            parts.append((rows, labels.flatten()))
        scores, labels = map(torch.cat, zip(*parts, strict=True))
        _, indices, counted = by_class(scores, labels, 1, layer.ignored)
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


class _Pass(Interpreter):
    """The last batch wraps round. It runs whole, and the `ends` see only its `fresh` records."""

    def __init__(self, net: Net, ends: dict[Step, int], head: Step, fresh: int, size: int) -> None:
        super().__init__(net.graph, {}, None, net.fusions)
        self._ends, self._head, self._fresh, self._size = ends, head, fresh, size

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if step not in self._ends:
            return super().call(step, bottoms)
        whole = self.aliasing.read(step, bottoms) if self.aliasing else list(bottoms)
        cut = whole
        if self._fresh < self._size:
            by_record = self._ends[step]
            cut = [x[: len(x) * self._fresh // self._size] for x in whole[:by_record]]
            cut += whole[by_record:]
        if step is self._head:
            self.scored = cut[:2]
        tops = step.run(cut)
        if cut is not whole and len(tops) > 1:  # Later layers may read a loss's probabilities.
            tops[1:] = step.run(whole)[1:]
        return tops
