"""A deploy net as a function from images to scores."""

from collections.abc import Sequence

import torch

from caffelike.data.preprocessing import is_image_input
from caffelike.errors import did_you_mean, require
from caffelike.formats.blobs import Array
from caffelike.net.module import Net


class Classifier:
    """The scores are `blob`, or else the output that is computed last."""

    def __init__(self, net: Net, blob: str | None = None) -> None:
        graph = net.graph
        require(
            len(graph.inputs) == 1 and is_image_input(graph.inputs[0].shape),
            f"{graph.source}: it needs one input, of grey or colour images, as a deploy net has",
        )
        written = [top for step in graph.steps for top in step.tops if top in graph.outputs]
        require(written or blob, f"{graph.source}: it has no output")
        self.net, self.shape = net, graph.inputs[0].shape[1:]
        self.blob = blob or written[-1].name
        writers = {top.name: (step, top) for step in graph.steps for top in step.tops}
        require(
            self.blob in writers,
            f"there is no blob {self.blob!r}{did_you_mean(self.blob, writers)}",
        )
        writer, top = writers[self.blob]
        self.output_shape = top.shape
        # The classes that a detector can find.
        self.detected: Sequence[int] = getattr(writer.layer, "labels", ())
        self.is_pure = not any(s.bottoms and s.layer.is_own_module for s in graph.steps)
        # Asking for an inner blob turns the fusions off.
        self._inner = [] if self.blob in net.output_names else [self.blob]

    @torch.no_grad()
    def __call__(self, images: Array) -> Array:
        inputs = {self.net.input_names[0]: torch.from_numpy(images).to(self.net.placement)}
        return self.net.inspect(inputs, self._inner)[self.blob].cpu().numpy()
