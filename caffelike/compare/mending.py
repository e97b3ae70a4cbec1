"""Applying each remedy to the port, which checks it and brings the next difference to light."""

from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from caffelike.compare.inputs import Batch
from caffelike.compare.report import Mend
from caffelike.compare.trace import Call, Edit, Port, Trace


@dataclass
class MendedPort:
    """A port on one batch, with the remedies so far."""

    port: Port
    batch: Batch
    edits: dict[int, Edit] = field(default_factory=dict)
    # The positions of the calls whose results it is to return too.
    returns: list[int] = field(default_factory=list)
    _weights: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def close(self) -> None:
        """The port gets its own weights back."""
        for tensor, values in reversed(self._weights):
            tensor.copy_(values)

    def trace(self) -> Trace:
        trace = self.batch.trace(self.port, self.edits)
        trace.returned += [call for at, call in enumerate(trace.calls) if at in self.returns]
        return trace

    def apply(self, mend: Mend, trace: Trace) -> None:
        blobs = {}
        for call, blob in mend.blobs.items():
            if call not in trace.calls:  # The Softmax that the port leaves out.
                call, blob = call.inputs[0], blob.clamp(min=1e-37).log()
            blobs[call] = partial(_laid_out, self.batch.turned(blob))
        for at, call in enumerate(trace.calls):
            if edit := mend.edits.get(call) or blobs.get(call):
                self.edits[at] = edit
            self.returns += [at] if call in mend.returns else []
        for tensor, values in mend.weights:
            if values.numel() not in (1, tensor.numel()):
                continue
            self._weights.append((tensor, tensor.clone()))
            tensor.copy_(values.reshape(tensor.shape if values.numel() > 1 else ()))
        self.batch = replace(self.batch, preparation=replace(self.batch.preparation, **mend.flags))


def _laid_out(blob: Tensor, call: Call) -> Tensor:
    """Caffe's blob as the port would hold it. Their sizes may differ, as after a wrong pooling."""
    own = call.output
    if own.ndim != blob.ndim:
        return blob.reshape(own.shape if own.numel() == blob.numel() else (len(blob), -1))
    is_channels_last = own.ndim > 2 and own.shape[1] != blob.shape[1] == own.shape[-1]
    return blob.movedim(1, -1) if is_channels_last else blob
