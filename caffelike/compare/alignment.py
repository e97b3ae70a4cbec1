"""Finding each of Caffe's blobs among the tensors of a port's pass."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from caffelike.check.deploy import is_softmax
from caffelike.compare.trace import Call, Trace
from caffelike.distances import magnitude, value_error
from caffelike.errors import InputError
from caffelike.export.agreement import forget_state
from caffelike.export.plan import leading_to
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.net.interpreter import Interpreter
from caffelike.net.module import Net

# How many layers a changed result is followed through, to see whether the port has it too.
_REACH = 12


class Alignment:
    """Each of Caffe's layers goes on from the port's own tensors, so rounding does not add up.

    A blob that the port lacks is no difference if all that follows from it is there. So a port may
    fold layers together, or swap a ReLU with a pooling.
    """

    def __init__(
        self,
        net: Net,
        inputs: Mapping[str, Tensor],
        trace: Trace,
        tolerance: float,
        outputs: Sequence[Value],
    ) -> None:
        self.steps, self.trace, self.tolerance = net.graph.steps, trace, tolerance
        self.outputs = outputs
        self.found: dict[Value, list[Call]] = {}
        # Caffe's blobs. Those that are found are the port's own tensors, in Caffe's shapes.
        self.tensors: dict[Value, Tensor] = {}
        self.largest_error = 0.0
        self.writers = {value: step for step in self.steps for value in step.tops}
        self._by_count: dict[int, list[tuple[Call, float]]] = defaultdict(list)
        self.softmaxes = self._omitted_softmaxes()
        self.returned = {*trace.returned, *self.softmaxes}
        for call in (*trace.calls, *self.softmaxes):
            self._by_count[call.output.numel()].append((call, magnitude(call.output.detach())))
        forget_state(net)
        interpreter = Interpreter(net.graph, inputs, self._borrow)
        interpreter.run(self.steps)
        self.loss = interpreter.loss
        self.explained = {call for calls in self.found.values() for call in calls}

    def _omitted_softmaxes(self) -> list[Call]:
        """A port may end in scores or their log_softmax, where Caffe's net ends in a Softmax."""
        calls = []
        for value in self.outputs:
            step = self.writers[value]
            for call in self.trace.returned if is_softmax(step.spec) else []:
                axis = step.spec.softmax_param.axis % len(value.shape)
                scores, others = call.output, math.prod(value.shape[1:])
                if others and scores.numel() % others == 0 and axis:
                    scores = scores.reshape(-1, *value.shape[1:])
                if axis < scores.ndim:
                    calls.append(Call("softmax", [call], scores.softmax(axis), place=call.place))
        return calls

    def _borrow(self, step: Step, tops: list[Tensor]) -> None:
        for index, (value, ours) in enumerate(zip(step.tops, tops, strict=True)):
            if kind_of(step.spec).is_split:
                self.found[value] = self.found[step.bottoms[0]]
                self.tensors[value] = self.tensors[step.bottoms[0]]
            else:
                matches = self._matches(ours.detach(), self.tolerance)
                self.found[value], self.tensors[value] = [x[1] for x in matches], ours.detach()
                if matches and step.bottoms:
                    error, _, self.tensors[value] = min(matches, key=lambda match: match[0])
                    self.largest_error = max(self.largest_error, error)
                    theirs = self.tensors[value].detach()
                    tops[index] = ours - ours.detach() + theirs if ours.requires_grad else theirs

    def _matches(self, ours: Tensor, tolerance: float) -> list[tuple[float, Call, Tensor]]:
        matches, size = [], magnitude(ours)
        for call, theirs in self._by_count[ours.numel()]:
            if abs(theirs - size) <= tolerance * size:
                for layout in layouts(call.output, ours):
                    if (error := value_error(layout.detach(), ours)) <= tolerance:
                        matches.append((error, call, layout))
                        break
        return matches

    def find(self, tensor: Tensor, tolerance: float = math.inf) -> list[Call]:
        return [call for _, call, _ in self._matches(tensor, min(tolerance, self.tolerance))]

    def find_new(self, tensor: Tensor, tolerance: float = math.inf) -> list[Call]:
        """Among the calls that give none of Caffe's blobs."""
        return [call for call in self.find(tensor, tolerance) if call not in self.explained]

    def has_size(self, count: int) -> bool:
        return bool(self._by_count[count])

    @torch.no_grad()
    def first_not_finite(self) -> Step | None:
        broken = (x for x, tensor in self.tensors.items() if not math.isfinite(magnitude(tensor)))
        return next((self.writers[value] for value in broken), None)

    def missing(self, needed: Sequence[Value] = ()) -> list[Step]:
        """The steps whose results the port lacks, from an output or a `needed` blob back."""
        lacking = {value for value in (*self.outputs, *needed) if not self.found[value]}
        wanted = leading_to(self.steps, [*self.outputs, *needed])
        lacking.update(x.bottoms[0] for x in wanted if _hides(x) and not self.found[x.bottoms[0]])
        # A deep net may all but forget a mistake. So two convolutions in a row cannot be lacking.
        depths: dict[Value, int] = defaultdict(int)
        for step in wanted:
            depth = max((depths[value] for value in step.bottoms), default=0) + mixes(step)
            depths.update((top, depth) for top in step.tops if not self.found[top])
        lacking.update(value for value, depth in depths.items() if depth > 1)
        steps = []
        for step in reversed(self.steps):
            if step.bottoms and lacking.intersection(step.tops):
                steps.append(step)
                lacking.update(value for value in step.bottoms if not self.found[value])
        return [step for step in reversed(steps) if not kind_of(step.spec).is_split]

    def heads(self, value: Value) -> list[Value]:
        """The blobs that Caffe only joins and reshapes to make one that the port lacks."""
        step, top = self.writers[value], self.tensors[value].flatten()
        if self.found[value] or not step.bottoms:
            return [value]
        joined = torch.cat([self.tensors[bottom].flatten() for bottom in step.bottoms])
        if not torch.equal(joined.sort().values, top.sort().values):
            return [value]
        return [head for bottom in step.bottoms for head in self.heads(bottom)]

    def calls_after(self, step: Step) -> list[Call]:
        """What the port does with the last blobs before `step` that it has, and Caffe does not."""
        starts: list[Call] = []
        waiting = list(step.bottoms)
        while waiting and len(starts) < 100:
            starts += self.found[value := waiting.pop()]
            waiting += [] if self.found[value] else self.writers[value].bottoms
            waiting = list(dict.fromkeys(waiting))
        return self.unexplained_after(starts or [x for x in self.trace.calls if not x.inputs])

    def unexplained_after(self, starts: Sequence[Call]) -> list[Call]:
        """The calls that follow from `starts`, up to and with the next ones that mix."""
        reached, found = set(starts), []
        for call in self.trace.calls:
            if call not in reached and reached.intersection(call.inputs):
                found.append(call)
                reached.update([] if call.mixes else [call])
        return [call for call in found if call not in self.explained]

    def try_out(self, tops: Mapping[Step, Tensor]) -> tuple[dict[Call, Tensor], bool]:
        """Put `tops` in the place of their steps', and follow them to the next layer with weights.

        Return the first of the port's calls that only this explains, with Caffe's own blob there,
        and whether the port agrees all the way.
        """
        changed: dict[Value, Tensor] = {}
        first: dict[Call, Tensor] = {}
        count = 0
        for step in self.steps:
            if step in tops:
                changed[step.tops[0]] = tops[step]
            elif step.tops and not changed.keys().isdisjoint(step.bottoms) and count < _REACH:
                bottoms = [changed.get(value, self.tensors[value]) for value in step.bottoms]
                if mixes(step) and not self.find(bottoms[0]):
                    continue
                try:
                    changed.update(zip(step.tops, step.run(bottoms), strict=True))
                except (InputError, RuntimeError):  # The port cannot go on from that shape either.
                    return first, bool(first)
            else:
                continue
            if not kind_of(step.spec).is_split:
                count += step not in tops
                top, own = changed[step.tops[0]], self.tensors[step.tops[0]]
                # Where the gap is small, a wrong mistake would also come within the tolerance.
                news = self.find_new(top, value_error(top, own) / 20)
                first = first or dict.fromkeys(news[:1], own)
                is_end = step.tops[0] in self.outputs and self.returned.intersection(news)
                if is_end or (news and step.layer.declared):
                    return first, True
        return first, False


def _hides(step: Step) -> bool:
    """A saturated Softmax, or weights of zero, give the same top for other bottoms."""
    return is_softmax(step.spec) or (mixes(step) and not step.blobs()[0].any())


def mixes(step: Step) -> bool:
    return bool(step.layer.declared) and hasattr(step.layer.param, "num_output")


def layouts(theirs: Tensor, ours: Tensor) -> list[Tensor]:
    """The port's tensor in the shape of Caffe's: as it is, and from channels last."""
    found = [theirs.reshape(ours.shape)]
    if theirs.ndim == ours.ndim > 2 and theirs.movedim(-1, 1).shape == ours.shape:
        found.append(theirs.movedim(-1, 1))
    return found
