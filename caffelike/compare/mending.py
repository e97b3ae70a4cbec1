"""Applying each remedy to the port, which checks it and brings the next difference to light."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from caffelike.compare.alignment import Alignment
from caffelike.compare.blocks import fill
from caffelike.compare.inputs import Batch
from caffelike.compare.matching import Matching
from caffelike.compare.report import Difference, Mend
from caffelike.compare.trace import Call, Edit, Trace, Tracer
from caffelike.export.plan import leading_to
from caffelike.graph.model import Value
from caffelike.net.module import Net

# Each difference costs a pass of both nets.
_MOST_DIFFERENCES = 20
Finder = Callable[[Alignment, Matching], Difference | None]


@dataclass
class Trial:
    """Both nets on one batch, with the remedies so far. A train net has no `outputs`."""

    net: Net
    outputs: Sequence[Value]
    tracer: Tracer
    batch: Batch
    tolerance: float
    by_value: bool
    # Gives both nets the same weights.
    copy: Callable[[Matching], None]

    def __post_init__(self) -> None:
        # By the position of a call in the pass.
        self._edits: dict[int, Edit] = {}
        self._afterwards: list[tuple[int, Callable[[Trace, Call], object]]] = []
        self._own_weights: list[tuple[Tensor, Tensor]] = []
        self._run()

    def _run(self) -> None:
        trace = self.batch.trace(self.tracer, self._edits)
        for at, change in self._afterwards:
            for call in trace.calls[at : at + 1]:  # A pass that fails may not get there.
                change(trace, call)
        self.alignment = Alignment(
            self.net, self.batch.tensors, trace, self.tolerance, self.outputs
        )

    def matching(self) -> Matching:
        steps = self.net.graph.steps
        steps = leading_to(steps, self.outputs) if self.outputs else steps
        return Matching(steps, self.alignment.trace, by_value=self.by_value)

    def differences(self, find: Finder, allow: Collection[str]) -> list[Difference]:
        """Apply one remedy after another, until the port agrees or a remedy does not help."""
        seen, differences = set[object](), dict[object, Difference]()
        while found := find(self.alignment, self.matching()):
            # A blob with several readers is mended for one after another.
            key, progress = (found.layer, found.explanation), len(self._edits)
            count = sum(x.cause not in allow for x in differences.values())
            if (key, progress) in seen or count >= _MOST_DIFFERENCES:
                break
            seen.add((key, progress))
            differences.setdefault(key, replace(found, mend=None))
            if found.mend is None:
                break
            has_failed = self.alignment.trace.error
            self._apply(found.mend)
            if has_failed:  # That pass did not show all of the port's weights.
                self.copy(self.matching())
                self._run()
        for tensor, values in reversed(self._own_weights):
            tensor.copy_(values)
        return [replace(x, checked=not found) for x in differences.values()]

    def _apply(self, mend: Mend) -> None:
        position, edits = self.alignment.trace.calls.index, dict(mend.edits)
        for call, blob in mend.blobs.items():
            if call in self.alignment.softmaxes:  # The port leaves it out.
                call, blob = call.inputs[0], blob.clamp(min=1e-37).log()
            edits[call] = partial(_laid_out, self.batch.turned(blob))
        self._edits |= {position(call): edit for call, edit in edits.items()}
        self._afterwards += [(position(call), x) for call, x in mend.afterwards.items()]
        for tensor, values in mend.weights:
            self._own_weights.append((tensor, tensor.clone()))
            fill(tensor, values)
        self.batch = replace(self.batch, preparation=replace(self.batch.preparation, **mend.flags))
        mend.action()
        self._run()


def _laid_out(blob: Tensor, call: Call) -> Tensor:
    """Caffe's blob as the port would hold it. Their sizes may differ, as after a wrong pooling."""
    own = call.output
    if own.ndim != blob.ndim:
        return blob.reshape(own.shape if own.numel() == blob.numel() else (len(blob), -1))
    is_channels_last = own.ndim > 2 and own.shape[1] != blob.shape[1] == own.shape[-1]
    return blob.movedim(1, -1) if is_channels_last else blob
