"""Pooling and SPP.

Runtimes disagree on `ceil_mode`, both in the number of windows and in an average's divisor, so
rounding up is written as padding at the end.
"""

import math
from collections.abc import Callable
from typing import Any

from caffelike.errors import require
from caffelike.export.to_onnx.writer import ONNX_FORMS, Length, Wire, Writer
from caffelike.layers.windows import Grid, Windows


@ONNX_FORMS("Pooling")
def pooling(g: Writer, layer: Any, x: Wire) -> str | list[str]:
    is_global = layer.param.global_pooling
    if len(layer.spec.top) == 2:
        require(
            not is_global or _has_fixed_size(x),
            "the positions of global pooling need a fixed height and width",
        )
        maxima, found = g.ops("MaxPool", 2, x, **_windows(x, layer.grid))
        positions = g.cast(g.op("Mod", found, [g.count(x, 2)]))
        return [_with_empty(g, x, layer.grid, maxima), _with_empty(g, x, layer.grid, positions, -1)]
    if is_global:
        return _pool(g, layer, x.name, lambda kind, y: g.op(f"Global{kind}Pool", y))
    return _with_empty(g, x, layer.grid, _pool_grid(g, layer, x, layer.grid))


def _pool(g: Writer, layer: Any, x: str, apply: Callable[[str, str], str]) -> str:
    """`apply` takes "Max" or "Average". In TEST, STOCHASTIC weighs each value by itself."""
    param = layer.param
    if param.pool != param.STOCHASTIC:
        return apply("Max" if param.pool == param.MAX else "Average", x)
    require(not layer.in_train_phase, "with phase: TRAIN it is random, which an export cannot be")
    means = apply("Average", x)
    ratios = g.op("Div", apply("Average", g.op("Mul", x, x)), means)
    return g.op("Where", g.op("Greater", means, 0), ratios, 0)


def _pool_grid(g: Writer, layer: Any, x: Wire, grid: Grid) -> str:
    def apply(kind: str, y: str) -> str:
        windows, pad = _windows(x, grid), list(grid.pad)
        if kind == "Max":
            return g.op("MaxPool", y, **windows)
        if windows["pads"] == pad * 2:
            return g.op("AveragePool", y, **windows, count_include_pad=1)
        # Caffe's divisor counts the padding, but not what hangs over beyond it.
        overhang = [end - margin for end, margin in zip(windows["pads"][2:], pad, strict=True)]
        y = g.op("Pad", y, [0, 0, *pad] * 2) if any(pad) else y
        return g.op("AveragePool", y, **windows | {"pads": [0, 0, *overhang]}, count_include_pad=0)

    return _pool(g, layer, x.name, apply)


def _windows(x: Wire, grid: Grid) -> dict[str, list[int]]:
    """The attributes that give all of Caffe's windows that hold a value."""

    def end(along: Windows, dim: int | str) -> int:
        at_any_size = min(along.pad + (along.stride - 1) * grid.rounds_up, along.kernel - 1)
        needed = max(along.pad, along.padding[1])
        return min(needed, at_any_size) if isinstance(dim, int) else at_any_size

    pads = [*grid.pad, *map(end, (grid.rows, grid.columns), x.dims[2:])]
    return {"kernel_shape": list(grid.kernel), "strides": list(grid.stride), "pads": pads}


def _with_empty(g: Writer, x: Wire, grid: Grid, pooled: str, value: float = 0) -> str:
    """Unpadded, with a stride beyond the kernel, Caffe may keep a last window that is empty."""
    if any(grid.pad) or not grid.rounds_up:
        return pooled
    extra: list[Length] = [
        (size + (stride - 1 - kernel)) // stride - (size - 1) // stride if kernel < stride else 0
        for size, kernel, stride in zip(g.lengths(x, 2), grid.kernel, grid.stride, strict=True)
    ]
    return pooled if extra == [0, 0] else g.op("Pad", pooled, [*[0] * 6, *extra], value)


@ONNX_FORMS("SPP")
def spp(g: Writer, layer: Any, x: Wire) -> str:
    if _has_fixed_size(x):
        levels = [_pool_grid(g, layer, x, grid) for grid in layer.grids]
    else:
        levels = [_free_level(g, layer, x, 2**level) for level in range(len(layer.grids))]
    if len(levels) == 1:
        return levels[0]
    return g.op("Concat", *(g.op("Flatten", level) for level in levels), axis=1)


def _free_level(g: Writer, layer: Any, x: Wire, bins: int) -> str:
    """The kernel follows the size, so the windows are cut by a reshape."""
    sizes = g.lengths(x, 2)
    kernel = [(size + (bins - 1)) // bins for size in sizes]
    spare = [length * bins - size for length, size in zip(kernel, sizes, strict=True)]
    pads = [0, 0, *((n + 1) // 2 for n in spare), 0, 0, *(n // 2 for n in spare)]

    def apply(kind: str, y: str) -> str:
        padded = g.op("Pad", y, pads, -math.inf if kind == "Max" else 0)
        windows = g.op("Reshape", padded, [0, 0, bins, kernel[0], bins, kernel[1]])
        return g.reduce("ReduceMax" if kind == "Max" else "ReduceMean", windows, (3, 5), keep=False)

    return _pool(g, layer, x.name, apply)


def _has_fixed_size(x: Wire) -> bool:
    return all(isinstance(dim, int) for dim in x.dims[2:])
