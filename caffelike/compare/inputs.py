"""The batch that both nets get, in the form that the port takes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from caffelike.compare.trace import Edits, Port, Trace, Tracer
from caffelike.errors import InputError
from caffelike.export.axes import Axes
from caffelike.export.baking import fitted
from caffelike.export.samples import Sample, draw_sample, samples

# Pixels less their mean are about so large. LRN's mistakes hardly show on smaller values.
_PIXELS = 64
# Of the height and width. The first shows most mistakes of rounding, but not every net takes it.
_GROWTHS = ((1, 2), (32, 64))
# torch's losses take class numbers as integers, without axes of length 1.
LABEL_FORMS = ("classes", "as in Caffe", "squeezed")


@dataclass(frozen=True)
class Preparation:
    """What the port does to its first input, and Caffe's net expects done. In this order."""

    rgb: bool = False
    mean: Tensor | None = None
    scale: Tensor | None = None

    def undo(self, x: Tensor) -> Tensor:
        if self.scale is not None:
            x = x / torch.tensor(fitted(self.scale.numpy(), x.shape, "scale"))
        if self.mean is not None:
            x = x + torch.tensor(fitted(self.mean.numpy(), x.shape, "mean"))
        return x.flip(1) if self.rgb else x


@dataclass(frozen=True)
class Batch:
    # Caffe's inputs, of which the port takes those in `names`. The others are labels.
    tensors: dict[str, Tensor]
    names: list[str]
    preparation: Preparation
    layout: str = ""
    # Whether the port takes images with height and width swapped.
    is_transposed: bool = False

    def trace(self, tracer: Tracer, edits: Edits) -> Trace:
        trace = tracer(self.for_port(), edits)
        trace.is_transposed = self.is_transposed
        for call in trace.calls:
            call.output = self.turned(call.output)
        return trace

    def turned(self, x: Tensor) -> Tensor:
        return x.mT if self.is_transposed and x.ndim == 4 else x

    def for_port(self) -> list[Tensor]:
        first = next(name for name in self.tensors if name in self.names)
        tensors = self.tensors | {first: self.preparation.undo(self.tensors[first])}
        return [self._arranged(self.turned(tensors[name])) for name in self.names]

    def _arranged(self, x: Tensor) -> Tensor:
        if x.ndim < 3 or not self.layout:
            return x
        return x.flatten(1) if self.layout == "flat" else x.movedim(1, -1).contiguous()

    def like_pixels(self) -> "Batch":
        """Large values, with little change across a plane.

        On noise, the maximum of a window is nearly always positive, which hides a ReLU's mistakes.
        """

        def changed(x: Tensor) -> Tensor:
            corner = x[:, :, *[slice(1)] * (x.ndim - 2)] if x.ndim > 2 else 0
            return x if _is_whole(x) else (x / 4 + corner) * _PIXELS

        return replace(self, tensors={name: changed(x) for name, x in self.tensors.items()})

    def at_another_size(self, axes: Axes) -> "Batch | None":
        """None unless the net is one for images of any size, and so takes twice its own."""
        batch = dict.fromkeys(axes.free, 0)
        if "batch" in batch:
            value, axis = next(iter(axes.free["batch"].items()))
            batch["batch"] = self.tensors[value.name].shape[axis] - value.shape[axis]
        axes = Axes(axes.plan)
        try:
            axes.free_image_size()
            axes.shapes({side: axes.length(side) for side in ("height", "width")})
        except InputError:
            return None
        for height, width in _GROWTHS:
            with suppress(InputError):
                shapes = axes.shapes(batch | {"height": height, "width": width})
                drawn = draw_sample(axes.plan, shapes, torch.Generator().manual_seed(0))
                return replace(self, tensors={value.name: x for value, x in drawn.items()})
        return None

    def filled(self, sample: Sample) -> "Batch":
        """With the items of `sample`, left out or repeated to keep the size of the batch."""
        arrays = {v.name: np.resize(x, self.tensors[v.name].shape) for v, x in sample.items()}
        return replace(self, tensors={name: torch.tensor(x) for name, x in arrays.items()})

    def redrawn(self, *, joined: bool) -> "Batch":
        """Other values for the same labels. If `joined`, they are added to the batch."""

        def changed(x: Tensor) -> Tensor:
            other = x if _is_whole(x) else x.roll(1, -1) / 2
            return torch.cat([x, other]) if joined else other

        return replace(self, tensors={name: changed(x) for name, x in self.tensors.items()})

    @property
    def label_names(self) -> list[str]:
        return [name for name in self.tensors if name not in self.names]

    def labels(self, form: str) -> list[Tensor]:
        given = [self.tensors[name] for name in self.label_names]
        flat = [x.reshape(len(x), *(n for n in x.shape[1:] if n > 1)) for x in given]
        classes = [x.long() if _is_whole(x) else y for x, y in zip(flat, given, strict=True)]
        return {"classes": classes, "as in Caffe": given, "squeezed": flat}[form]


def _is_whole(x: Tensor) -> bool:
    """Whole numbers are labels or indices."""
    return bool((x == x.round()).all())


@torch.no_grad()
def find_batch(
    port: Port, axes: Axes, names: Sequence[str], preparation: Preparation
) -> tuple[Batch, Trace]:
    """The first batch that the port takes, or else the one with which it gets furthest."""
    if set(names) <= set(port.input_names):  # Otherwise the port takes them in Caffe's order.
        names = sorted(names, key=port.input_names.index)
    tried = []
    for batch in _batches(axes, list(names), preparation):
        trace = batch.trace(port.trace, {})
        if trace.error is None:
            return batch, trace
        tried.append((sum(bool(call.weights) for call in trace.calls), batch))
    reached, batch = max(tried, key=lambda pair: pair[0])
    trace = batch.trace(port.trace, {})
    if trace.error and not reached:
        raise trace.error
    return batch, trace


def _batches(axes: Axes, names: list[str], preparation: Preparation) -> Iterator[Batch]:
    """A port may be written for one batch size, for channels last, or for flat rows."""
    drawn = samples(axes)[::-1]
    declared = {v: torch.from_numpy(np.resize(x.numpy(), v.shape)) for v, x in drawn[0].items()}
    is_new = all(any(x.shape != v.shape for v, x in sample.items()) for sample in drawn)
    drawn += [declared] if is_new else []
    for sample in [declared] if _fixes_batch(axes) else drawn:
        tensors = {value.name: x for value, x in sample.items()}
        for layout in ("", "channels last", "flat"):
            yield Batch(tensors, names, preparation, layout)


def _fixes_batch(axes: Axes) -> bool:
    """A Reshape that spells out the batch size would fold a larger batch into another axis."""
    return any(
        axes.dims(step.bottoms[0])[:1] == ("batch",)
        and step.tops[0].shape[:1] == step.bottoms[0].shape[:1] == axes.dims(step.tops[0])[:1]
        for step in axes.plan.steps
        if step.layer.shares_memory
    )
