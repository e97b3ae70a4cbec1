"""Layers that rearrange or pick values."""

from typing import Any

from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.syntax import Source, call


@SOURCE_FORMS("Flatten")
def flatten(code: Code, layer: Any, x: Var) -> str:
    return call(f"{x}.flatten", layer.param.axis, end_dim=(layer.param.end_axis, -1))


@SOURCE_FORMS("Reshape")
def reshape(code: Code, layer: Any, x: Var) -> str:
    param, rank = layer.param, len(x.shape)
    start = param.axis if param.axis >= 0 else rank + param.axis + 1
    stop = rank if param.num_axes == -1 else start + param.num_axes
    lengths = [str(dim or f"{x}.shape[{start + index}]") for index, dim in enumerate(layer.dims)]
    before = [f"*{x}.shape[:{start}]"] if start else []
    after = [f"*{x}.shape[{stop}:]"] if stop < rank else []
    return f"{x}.reshape({', '.join(before + lengths + after) or '()'})"


@SOURCE_FORMS("Concat")
def concat(code: Code, layer: Any, *bottoms: Var) -> str:
    return call("torch.cat", list(bottoms), dim=(layer.axis, None))


@SOURCE_FORMS("Slice")
def slices(code: Code, layer: Any, x: Var) -> str:
    if len(layer.spec.top) == 1:
        return x
    parts = list(layer.param.slice_point) or len(layer.spec.top)
    return call(f"{x}.tensor_split", parts, dim=(layer.axis, None))


@SOURCE_FORMS("Crop")
def crop(code: Code, layer: Any, x: Var, pattern: Var) -> str:
    offsets = tuple(part.start for part in layer.window[layer.param.axis :])
    return call("crop_like", x, pattern, offsets=(offsets, None))


@SOURCE_FORMS("Tile")
def tile(code: Code, layer: Any, x: Var) -> str:
    return call(f"{x}.repeat", *layer.repeats)


@SOURCE_FORMS("ArgMax")
def argmax(code: Code, layer: Any, x: Var) -> str:
    param, has_axis = layer.param, layer.param.HasField("axis")
    rows, axis = (x, param.axis) if has_axis else (Source(f"{x}.reshape(len({x}), -1)"), 1)
    values = f"{rows}.detach().topk({param.top_k}, dim={axis}).values"
    indices = f"rank_largest({rows}, {param.top_k}, dim={axis}).float()"
    if has_axis:
        return values if param.out_max_val else indices
    both = f"torch.cat([{indices}, {values}], dim=1)" if param.out_max_val else indices
    return call(f"{both}.reshape", -1, *layer.shape[1:])


@SOURCE_FORMS("BatchReindex")
def batch_reindex(code: Code, layer: Any, items: Var, indices: Var) -> str:
    return f"{items}[{indices}.long()]"


@SOURCE_FORMS("Filter")
def filtered(code: Code, layer: Any, *bottoms: Var) -> list[str]:
    return [f"{batch}[{bottoms[-1]}.flatten() != 0]" for batch in bottoms[:-1]]
