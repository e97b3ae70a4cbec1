"""A net under construction. Each method adds a layer or a few, and returns the top's name."""

from collections.abc import Sequence
from typing import Any

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import FillerParameter, LayerParameter

# Caffe's 0.999 remembers a thousand iterations, so tests would lag far behind the weights.
_BATCH_NORM_MEMORY = 0.9


class Stack:
    def __init__(self, image: Shape, filler: FillerParameter, width_scale: float) -> None:
        self.layers: list[LayerParameter] = []
        self.filler, self._width_scale = filler, width_scale
        self._image = image
        # Height and width by blob, to refuse an input that shrinks to nothing.
        self._sizes: dict[str, Shape] = {"data": image[1:]}

    def width(self, published: int) -> int:
        """Even, so that two groups can share it."""
        return 2 * max(1, round(published * self._width_scale / 2))

    def add(
        self, kind: str, name: str, bottoms: Sequence[str], top: str = "", **fields: Any
    ) -> str:
        top = top or name
        self.layers.append(
            LayerParameter(name=name, type=kind, bottom=bottoms, top=[top], **fields)
        )
        self._sizes[top] = self._sizes.get(bottoms[0], ())
        return top

    def in_place(self, kind: str, blob: str, suffix: str = "", **fields: Any) -> str:
        return self.add(kind, f"{blob}_{suffix or kind.lower()}", [blob], blob, **fields)

    def convolution(
        self,
        name: str,
        bottom: str,
        outputs: int,
        kernel: int,
        stride: int = 1,
        pad: int | None = None,
        param: Sequence[Any] = (),
        **settings: Any,
    ) -> str:
        """By default it is padded to keep the size."""
        pad = kernel // 2 if pad is None else pad
        block = {"num_output": outputs, "kernel_size": [kernel], "weight_filler": self.filler}
        block |= {"stride": [stride] * (stride > 1), "pad": [pad] * (pad > 0), **settings}
        self.add("Convolution", name, [bottom], param=param, convolution_param=block)
        return self._resized(name, [(n + 2 * pad - kernel) // stride for n in self._sizes[name]])

    def dense(
        self, name: str, bottom: str, outputs: int, param: Sequence[Any] = (), **settings: Any
    ) -> str:
        block = {"num_output": outputs, "weight_filler": self.filler, **settings}
        return self.add("InnerProduct", name, [bottom], param=param, inner_product_param=block)

    def max_pool(self, name: str, bottom: str, kernel: int) -> str:
        block = {"pool": "MAX", "kernel_size": kernel, "stride": 2}
        self.add("Pooling", name, [bottom], pooling_param=block)
        return self._resized(name, [-((kernel - n) // 2) for n in self._sizes[name]])

    def global_average(self, name: str, bottom: str) -> str:
        block = {"pool": "AVE", "global_pooling": True}
        return self.add("Pooling", name, [bottom], pooling_param=block)

    def normalise(self, bottom: str, top: str = "") -> str:
        """BatchNorm and Scale, in place unless a `top` is named."""
        top = top or bottom
        block = {"moving_average_fraction": _BATCH_NORM_MEMORY}
        self.add("BatchNorm", f"{top}_bn", [bottom], top, batch_norm_param=block)
        return self.in_place("Scale", top, scale_param={"bias_term": True})

    def dropout(self, bottom: str, ratio: float) -> str:
        """Not in place: after TanH, that would spoil Caffe's gradient."""
        if not ratio:
            return bottom
        block = {"dropout_ratio": ratio}
        return self.add("Dropout", f"{bottom}_drop", [bottom], dropout_param=block)

    def _resized(self, name: str, strides: Sequence[int]) -> str:
        height, width = self._image[1:]
        require(
            min(strides) >= 0,
            f"an input of {height} x {width} is too small: nothing is left of it after {name}",
        )
        self._sizes[name] = tuple(count + 1 for count in strides)
        return name
