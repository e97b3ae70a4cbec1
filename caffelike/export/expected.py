"""What an exported net expects of its first input, as it is recorded and reported."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from caffelike import glog
from caffelike.data.preprocessing import Preprocessing, is_image_input
from caffelike.formats.blobs import describe
from caffelike.graph.model import Graph


class ExpectedInput:
    """A net that takes no grey or colour images keeps only its labels."""

    def __init__(
        self, graph: Graph, preprocessing: Preprocessing, outputs: Sequence[str], is_sized: bool
    ) -> None:
        """Where the user has chosen the `outputs`, they may be features, and not classes."""
        widths = {value.shape[1] for value in graph.outputs if len(value.shape) > 1}
        if len(preprocessing.labels or ()) not in widths:
            preprocessing = (
                replace(preprocessing, labels=None)
                if outputs or not widths
                else preprocessing.for_scores(max(widths))
            )
        self._is_sized = is_sized
        self._inputs = graph.inputs
        shape = graph.inputs[0].shape if graph.inputs else ()
        self._is_image, self.shape = is_image_input(shape), shape[1:]
        if not self._is_image:
            preprocessing = Preprocessing(labels=preprocessing.labels)
        self.preprocessing, self.is_known = preprocessing, preprocessing.is_known
        self.entries = preprocessing.entries(self.shape, is_sized=is_sized)

    def report(self) -> None:
        for line in self._lines():
            glog.note(line)
        for doubt in self.preprocessing.doubts():
            glog.warn(doubt)

    def _lines(self) -> Iterator[str]:
        for at, value in enumerate(self._inputs):
            text = f"Input {value.name!r} is {describe(value.shape)}"
            if at == 0 and not self._is_sized:
                text = f"Input {value.name!r} has a free size; the size in training is not known"
            elif at == 0 and self.is_known:
                text += f": {self.preprocessing.describe(self.shape)}"
            elif at == 0 and self._is_image:
                text += "; no preprocessing is known for it"
            yield text
