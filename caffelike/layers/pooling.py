"""Pooling, and spatial pyramids of it."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, require_images
from caffelike.layers.onnx_writer import Length, Wire, Writer
from caffelike.layers.op import Op, is_tracing, one_or_all
from caffelike.nn.pooling import (
    CaffeAvgPool2d,
    CaffeMaxPool2d,
    MaxPoolWithMask,
    PyramidPool,
    StochasticPool2d,
    Windows,
    pyramid_windows,
)
from caffelike.randomness.generators import Randomness

_METHODS = {"MAX": CaffeMaxPool2d, "AVE": CaffeAvgPool2d, "STOCHASTIC": StochasticPool2d}


class Pooled(Layer):
    """Runtimes disagree on ONNX's `ceil_mode`, both in the number of windows and in an average's
    divisor, so there rounding up is written as padding at the end."""

    def configure(self) -> None:
        super().configure()
        self.method: str = self.param.PoolMethod.Name(self.param.pool)
        self.has_modes = self.draws = self.method == "STOCHASTIC"

    def top_under(self, windows: Windows, shape: Shape) -> Shape:
        require(not (self.draws and any(windows.padding)), "STOCHASTIC pooling cannot be padded")
        require(
            min(windows.counts) > 0,
            f"pooling_param.kernel_size {describe(tuple(windows.kernel))} is too large",
        )
        return (*shape[:2], *windows.counts)

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        module = op.build()
        for part in module.modules():
            if isinstance(part, StochasticPool2d):
                part.fill_uniform = partial(_fill_uniform, randomness)
        return module

    def pool(self, g: Writer, x: Wire, apply: Callable[[str, Wire], Wire]) -> Wire:
        """`apply` takes "Max" or "Average". In TEST, STOCHASTIC weighs each value by itself."""
        param = self.param
        if param.pool != param.STOCHASTIC:
            return apply("Max" if param.pool == param.MAX else "Average", x)
        require(
            not self.in_train_phase, "with phase: TRAIN it is random, which an export cannot be"
        )
        means = apply("Average", x)
        ratios = g.op("Div", apply("Average", g.op("Mul", x, x)), means)
        return g.op("Where", g.op("Greater", means, 0), ratios, 0)

    def pool_under(self, g: Writer, x: Wire, grid: Windows) -> Wire:
        def apply(kind: str, y: Wire) -> Wire:
            windows, pad = _attributes(x, grid), list(grid.padding)
            if kind == "Max":
                return g.op("MaxPool", y, **windows)
            if windows["pads"] == pad * 2:
                return g.op("AveragePool", y, **windows, count_include_pad=1)
            # Caffe's divisor counts the padding, but not what hangs over beyond it.
            overhang = [end - margin for end, margin in zip(windows["pads"][2:], pad, strict=True)]
            y = g.op("Pad", y, [0, 0, *pad] * 2) if any(pad) else y
            return g.op(
                "AveragePool", y, **windows | {"pads": [0, 0, *overhang]}, count_include_pad=0
            )

        return self.pool(g, x, apply)


def _fill_uniform(randomness: Randomness, tensor: Tensor) -> Tensor:
    if is_tracing() or randomness.follows_torch:
        return tensor.uniform_()
    with randomness.drawing():
        return randomness.fill_uniform(tensor)


class Pooling(Pooled):
    top_count = (1, 2)
    modules_read = (
        nn.MaxPool2d,
        nn.AvgPool2d,
        nn.AdaptiveMaxPool2d,
        nn.AdaptiveAvgPool2d,
        CaffeMaxPool2d,
        CaffeAvgPool2d,
    )

    def configure(self) -> None:
        super().configure()
        param, self.chooses = self.param, len(self.spec.top) == 2
        self.suits_bfloat16 = not self.chooses  # A mask needs more digits.
        self.rounds_up: bool = param.round_mode == param.CEIL
        require(
            len(self.spec.top) == 1 or param.pool == param.MAX,
            "only MAX pooling has a second top",
        )
        self.kernel = self._pair("kernel_size", "kernel")
        self.stride, self.pad = self._pair("stride", "stride"), self._pair("pad", "pad")
        if param.global_pooling:
            require(
                (self.kernel, self.stride, self.pad) == ((0, 0), (1, 1), (0, 0)),
                "pooling_param.global_pooling takes no kernel_size, stride or pad",
            )
            return
        require(min(self.kernel) > 0, "pooling_param.kernel_size must be set and positive")
        require(min(self.stride) > 0, "pooling_param.stride must be positive")
        require(
            self.pad[0] < self.kernel[0] and self.pad[1] < self.kernel[1],
            "pooling_param.pad must be less than kernel_size",
        )

    def _pair(self, field: str, stem: str) -> Shape:
        names = (f"{stem}_h", f"{stem}_w")
        given = [self.param.HasField(name) for name in names]
        # Caffe never reads a lone kernel_h or kernel_w beside kernel_size.
        if not any(given) or (stem == "kernel" and not all(given) and self.param.HasField(field)):
            return (getattr(self.param, field),) * 2
        require(
            all(given) and not self.param.HasField(field),
            f"pooling_param takes {field}, or both {names[0]} and {names[1]}",
        )
        return tuple(getattr(self.param, name) for name in names)

    def windows(self, shape: Shape) -> Windows:
        kernel = shape[2:] if self.param.global_pooling else self.kernel
        return Windows(shape[2:], kernel, self.stride, self.pad, self.rounds_up)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        require_images(shape)
        return [self.top_under(self.windows(shape), shape)] * len(self.spec.top)

    def _torch_agrees(self) -> bool:
        """At every input size."""
        if self.method == "AVE":
            return not any(self.pad) and not (self.rounds_up and max(self.stride) > 1)
        # torch limits the padding, and never keeps an empty window.
        return self.method == "MAX" and all(
            2 * pad <= kernel and (kernel >= stride or any(self.pad) or not self.rounds_up)
            for kernel, stride, pad in zip(self.kernel, self.stride, self.pad, strict=True)
        )

    def lower(self, *bottoms: Shape) -> Op:
        kind = MaxPoolWithMask if self.chooses else _METHODS[self.method]
        if self.param.global_pooling:
            return Op(nn.AdaptiveAvgPool2d, 1) if self.method == "AVE" else Op(kind)
        if self.chooses or not self._torch_agrees():
            return Op(
                kind, self.kernel, stride=self.stride, padding=self.pad, ceil_mode=self.rounds_up
            )
        return Op(
            nn.MaxPool2d if self.method == "MAX" else nn.AvgPool2d,
            one_or_all(self.kernel),
            stride=one_or_all(self.stride),
            padding=one_or_all(self.pad),
            ceil_mode=self.rounds_up and max(self.stride) > 1,
        )

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        fields: dict[str, Any] = {"pool": "MAX" if "Max" in type(module).__name__ else "AVE"}
        if (size := getattr(module, "kernel_size", getattr(module, "kernel", None))) is None:
            return fields | {"global_pooling": True}
        given = size, module.stride, module.padding
        kernel, stride, pad = ((n, n) if isinstance(n, int) else tuple(n) for n in given)
        for name, (height, width) in {"kernel_size": kernel, "stride": stride, "pad": pad}.items():
            stem = name.removesuffix("_size")
            fields |= (
                {name: height} if height == width else {f"{stem}_h": height, f"{stem}_w": width}
            )
        # Caffe 1.0 has no round_mode, so it is written only where it matters.
        counts = [
            Windows(bottom[-2:], kernel, stride, pad, up).counts for up in (module.ceil_mode, True)
        ]
        return fields | {"round_mode": None if counts[0] == counts[1] else "FLOOR"}

    def onnx(self, g: Writer, x: Wire) -> Wire | list[Wire]:
        is_global, grid = self.param.global_pooling, self.windows(x.shape)
        if len(self.spec.top) == 2:
            require(
                not is_global or _has_fixed_size(x),
                "the positions of global pooling need a fixed height and width",
            )
            maxima, found = g.ops("MaxPool", 2, x, **_attributes(x, grid))
            positions = g.cast(g.op("Mod", found, [g.count(x, 2)]))
            return [_with_empty(g, x, grid, maxima), _with_empty(g, x, grid, positions, -1)]
        if is_global:
            return self.pool(g, x, lambda kind, y: g.op(f"Global{kind}Pool", y))
        return _with_empty(g, x, grid, self.pool_under(g, x, grid))


class SPP(Pooled):
    """Level n has about 2**n windows a side. They are padded to fit, not stretched."""

    positive_fields = ("pyramid_height",)

    def levels(self, shape: Shape) -> Iterator[Windows]:
        return (pyramid_windows(shape[2:], level) for level in range(self.param.pyramid_height))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], tops = bottoms, []
        require_images(shape)
        for windows in self.levels(shape):
            require(
                all(map(operator.lt, windows.padding, windows.kernel)),
                "spp_param.pyramid_height is too great",
            )
            tops.append(self.top_under(windows, shape))
        return tops if len(tops) == 1 else [(shape[0], sum(math.prod(top[1:]) for top in tops))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(PyramidPool, Op(_METHODS[self.method]), self.param.pyramid_height)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        if _has_fixed_size(x):
            levels = [self.pool_under(g, x, grid) for grid in self.levels(x.shape)]
        else:
            levels = [self._free_level(g, x, 2**n) for n in range(self.param.pyramid_height)]
        if len(levels) == 1:
            return levels[0]
        return g.op("Concat", *(g.op("Flatten", level) for level in levels), axis=1)

    def _free_level(self, g: Writer, x: Wire, bins: int) -> Wire:
        """The kernel follows the size, so the windows are cut by a reshape."""
        sizes = g.lengths(x, 2)
        kernel = [(size + (bins - 1)) // bins for size in sizes]
        spare = [length * bins - size for length, size in zip(kernel, sizes, strict=True)]
        pads = [0, 0, *((n + 1) // 2 for n in spare), 0, 0, *(n // 2 for n in spare)]

        def apply(kind: str, y: Wire) -> Wire:
            padded = g.op("Pad", y, pads, -math.inf if kind == "Max" else 0)
            windows = g.op("Reshape", padded, [0, 0, bins, kernel[0], bins, kernel[1]])
            return g.reduce(
                "ReduceMax" if kind == "Max" else "ReduceMean", windows, (3, 5), keep=False
            )

        return self.pool(g, x, apply)


def _attributes(x: Wire, grid: Windows) -> dict[str, list[int]]:
    """Those that give all of Caffe's windows that hold a value."""

    def end(axis: int) -> int:
        pad, slack = grid.padding[axis], grid.stride[axis] - 1 if grid.ceil_mode else 0
        at_any_size = min(pad + slack, grid.kernel[axis] - 1)
        is_fixed = isinstance(x.dims[2 + axis], int)
        return min(max(pad, grid.beyond[axis]), at_any_size) if is_fixed else at_any_size

    pads = [*grid.padding, end(0), end(1)]
    return {"kernel_shape": grid.kernel, "strides": grid.stride, "pads": pads}


def _with_empty(g: Writer, x: Wire, grid: Windows, pooled: Wire, value: float = 0) -> Wire:
    """Unpadded, with a stride beyond the kernel, Caffe may keep a last window that is empty."""
    if any(grid.padding) or not grid.ceil_mode:
        return pooled
    extra: list[Length] = [
        (size + (stride - 1 - kernel)) // stride - (size - 1) // stride if kernel < stride else 0
        for size, kernel, stride in zip(g.lengths(x, 2), grid.kernel, grid.stride, strict=True)
    ]
    return pooled if extra == [0, 0] else g.op("Pad", pooled, [*[0] * 6, *extra], value)


def _has_fixed_size(x: Wire) -> bool:
    return all(isinstance(dim, int) for dim in x.dims[2:])
