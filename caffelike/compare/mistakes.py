"""The known mistakes: for each type of layer, what a port may compute in its place.

They are only candidates. One is named when the port's own tensors equal its result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations, product
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.compare.report import Mend
from caffelike.compare.trace import Call, leaves
from caffelike.formats.blobs import describe
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step
from caffelike.layers.activations import Activation
from caffelike.nn.pooling import CaffeAvgPool2d, CaffeMaxPool2d, Windows


class Mistake(NamedTuple):
    cause: str
    explanation: str
    remedy: str
    result: Callable[[], Tensor]
    # The call at fault, if it comes before the layer.
    call: Call | None = None
    # Without one, Caffe's result takes the place of the port's.
    mend: Mend | None = None


class Context(NamedTuple):
    """A layer of Caffe's that differs, and what the port does there."""

    step: Step
    bottoms: list[Tensor]
    # Of the layers that made the bottoms.
    names: list[str]
    calls: list[Call]
    # Whether the port has a tensor of so many values.
    has_size: Callable[[int], bool]

    def run(self, bottoms: Sequence[Tensor]) -> Tensor:
        return self.step.run(bottoms)[0]

    def feeding(self, at: int, bottom: Tensor) -> Callable[[], Tensor]:
        """The layer's result with another tensor as one of its bottoms."""
        return partial(self.run, [*self.bottoms[:at], bottom, *self.bottoms[at + 1 :]])

    def numbers(self, *usual: float) -> list[Any]:
        """Those in the port's calls are the ones worth trying."""
        given = leaves([call.settings for call in self.calls])
        found = [x for x in given if isinstance(x, int | float) and not isinstance(x, bool)]
        return list(dict.fromkeys([*usual, *filter(math.isfinite, found)]))

    def sizes(self, own: Sequence[int], most: int, least: int = 1) -> list[tuple[int, ...]]:
        whole = [x for x in self.numbers(*range(least, 4)) if x == int(x) and least <= x <= most]
        return list(dict.fromkeys([tuple(own), *((int(x),) * len(own) for x in whole)]))


def in_layer(context: Context) -> Iterator[Mistake]:
    step, kind = context.step, context.step.spec.type
    if kind in _BY_TYPE:
        yield from _BY_TYPE[kind](context)
    elif is_activation(step):
        yield from _activation(context)
    elif not step.layer.declared:
        yield _missing(context)


def _missing(context: Context) -> Mistake:
    text = f"The port lacks this {context.step.spec.type}."
    return Mistake("missing layer", text, "Add it.", context.bottoms[0].clone)


def is_activation(step: Step) -> bool:
    kind = kind_of(step.spec)
    return isinstance(step.layer, Activation) and not (kind.drops or kind.squash == "softmax")


def activations(context: Context) -> dict[str, Callable[[Tensor], Tensor]]:
    slopes = [x for x in context.numbers(0.01, 0.1, 0.2) if 0 < x < 1]
    plain = "relu relu6 tanh sigmoid elu selu gelu silu mish hardswish hardtanh softplus abs"
    return {name: getattr(torch, name, None) or getattr(F, name) for name in plain.split()} | {
        f"leaky_relu({slope:g})": partial(F.leaky_relu, negative_slope=slope) for slope in slopes
    }


def _activation(context: Context) -> Iterator[Mistake]:
    step, x = context.step, context.bottoms[0]
    kind, remedy = step.spec.type, f"Use {module_of(step)}."
    yield Mistake("missing activation", f"The port lacks this {kind}.", remedy, x.clone)
    for name, function in activations(context).items():
        is_slope = kind == "ReLU" and (name == "relu" or name.startswith("leaky"))
        cause = "activation slope" if is_slope else "other activation"
        yield Mistake(cause, f"The port applies {name} here.", remedy, partial(function, x))


def module_of(step: Step) -> str:
    op = step.layer.lower_for_port(*(value.shape for value in step.bottoms))
    args = [*map(_shown, op.args), *(f"{k}={_shown(v)}" for k, v in op.kwargs.items())]
    home = "nn" if op.target.__module__.startswith("torch") else op.target.__module__
    return f"{home}.{op.target.__name__}({', '.join(args)})"


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else repr(value)


def _softmax(context: Context) -> Iterator[Mistake]:
    x, own = context.bottoms[0], context.step.layer.param.axis
    for axis in set(range(x.ndim)) - {own % x.ndim}:
        for function in (torch.softmax, torch.log_softmax):
            text = f"The port's softmax runs along axis {axis}."
            yield Mistake("softmax axis", text, f"Give it dim={own}.", partial(function, x, axis))
    yield _missing(context)


class _Pool(NamedTuple):
    """The fields are in the order in which they name the cause."""

    method: str
    window: tuple[Sequence[int], Sequence[int]]
    padding: Sequence[int]
    edge: str
    rounding: bool


_EDGES = {
    "MAX": {"zeros": "pads with zeros, which win over negative values"},
    "AVE": {
        "whole": "divides by the whole window even where it hangs over the edge",
        "inside": "leaves the padding out of the divisor",
        "sum": "does not divide the sum",
    },
}


def _pooling(context: Context) -> Iterator[Mistake]:
    layer: Any = context.step.layer
    x = context.bottoms[0]
    own, plane = layer.windows(tuple(x.shape)), tuple(x.shape[2:])
    if layer.method not in _EDGES or len(plane) != 2:
        return
    window = tuple(own.kernel), tuple(own.stride)
    caffe = _Pool(layer.method, window, tuple(own.padding), "", own.ceil_mode)
    kernels = dict.fromkeys([*context.sizes(own.kernel, min(plane) + 1), plane])
    windows = list(product(kernels, context.sizes(own.stride, min(plane))))
    forms = [
        _Pool(method, window, padding, edge, rounding)
        for method, window, rounding in product(_EDGES, windows, (True, False))
        for padding in context.sizes(own.padding, min(window[0]) // 2, least=0)
        for edge in ("", *_EDGES[method])
    ]
    remedy = f"Use {module_of(context.step)}."
    for form in sorted(forms, key=lambda form: sum(map(ne, form, caffe))):
        grid = Windows(plane, *form.window, form.padding, form.rounding)
        count, changes = math.prod([*x.shape[:2], *grid.counts]), list(_changes(form, caffe))
        if changes and min(grid.counts) > 0 and context.has_size(count):
            text = f"The port {', and '.join(words for _, words in changes)}."
            if grid.counts != own.counts:
                sizes = describe(tuple(grid.counts)), describe(tuple(own.counts))
                text += " So it gets {}, and Caffe {}.".format(*sizes)
            yield Mistake(changes[0][0], text, remedy, partial(_pool, x, form, grid))
    yield _missing(context)


def _changes(form: _Pool, caffe: _Pool) -> Iterator[tuple[str, str]]:
    if form.method != caffe.method:
        yield "pooling method", f"takes the {'maximum' if form.method == 'MAX' else 'average'}"
    if form.window != caffe.window:
        kernel, stride = (describe(tuple(sizes)) for sizes in form.window)
        yield "pooling window", f"has a kernel of {kernel} with a stride of {stride}"
    if form.padding != caffe.padding:
        yield "pooling padding", f"pads by {form.padding[0]} where Caffe pads by {caffe.padding[0]}"
    if form.edge:
        cause = "pooling padding" if form.method == "MAX" else "pooling divisor"
        yield cause, _EDGES[form.method][form.edge]
    if form.rounding != caffe.rounding:
        yield "pooling rounding", f"rounds the size {'up' if form.rounding else 'down'}"


def _pool(x: Tensor, form: _Pool, grid: Windows) -> Tensor:
    if not form.edge:
        return (CaffeMaxPool2d() if form.method == "MAX" else CaffeAvgPool2d()).pool(x, grid)
    if form.method == "MAX":
        return F.max_pool2d(grid.pad(x), grid.kernel, list(grid.stride))
    summed = partial(F.avg_pool2d, kernel_size=grid.kernel, stride=grid.stride, divisor_override=1)
    counts = {"whole": math.prod(grid.kernel), "sum": 1}.get(form.edge)
    return summed(grid.pad(x)) / (counts or summed(grid.pad(torch.ones_like(x[:1, :1]))))


def _lrn(context: Context) -> Iterator[Mistake]:
    layer: Any = context.step.layer
    x, param, remedy = context.bottoms[0], layer.param, f"Use {module_of(context.step)}."
    size, alpha = param.local_size, param.alpha
    own = {"size": size, "alpha": alpha, "beta": param.beta, "k": param.k if layer.across else 1}
    own["across"] = layer.across
    yield Mistake("LRN", "The port lacks this LRN.", remedy, x.clone)
    numbers = context.numbers(1, 2, 3, 5, 0.5, 0.75, 1e-4)
    changes: list[dict[str, Any]] = [
        {key: call.settings[key] for key in own.keys() & call.settings.keys()} | {"across": True}
        for call in context.calls
        if call.name == "local_response_norm"
    ]
    changes += [{"across": not layer.across}]
    changes += [{"alpha": alpha * size**power} for power in (1, -1, 2, -2)]
    changes += [{key: number} for key in ("k", "alpha", "beta") for number in numbers if number > 0]
    changes += [{"size": n} for (n,) in context.sizes([size], 2 * size + 1)]
    for change in changes:
        words = [
            f"{key} {value:g} where Caffe has {own[key]:g}"
            if key != "across"
            else f"a window {'across channels' if value else 'within each channel'}"
            for key, value in sorted(change.items())
            if not math.isclose(value, own[key], rel_tol=1e-5)
        ]
        if words:
            text = f"In effect the port has {', and '.join(words)}."
            yield Mistake("LRN", text, remedy, partial(_normalise, x, **own | change))


def _normalise(x: Tensor, size: int, alpha: float, beta: float, k: float, across: bool) -> Tensor:
    if across:
        return F.local_response_norm(x, size, alpha, beta, k)
    squares = F.pad(x * x, [size // 2, (size - 1) // 2] * 2)
    return x / (k + alpha * F.avg_pool2d(squares, size, 1)) ** beta


def _convolution(context: Context) -> Iterator[Mistake]:
    layer: Any = context.step.layer
    x = context.bottoms[0]
    if x.ndim != 4 or layer.axis != 1:
        return
    pads = [(pad, pad) for pad in context.sizes(layer.pad, max(layer.reach), least=0)]
    if all(layer.pad):  # As TensorFlow's SAME pads under a stride.
        pads.append((tuple(pad - 1 for pad in layer.pad), tuple(layer.pad)))
    own = tuple(layer.stride), tuple(layer.dilation), pads[0], "zeros"
    modes = ("zeros", "reflect", "replicate", "circular")
    forms = product(context.sizes(layer.stride, 4), context.sizes(layer.dilation, 36), pads, modes)
    for form in sorted(forms, key=lambda form: sum(map(ne, form, own)))[1:]:
        stride, dilation, (before, after), mode = form
        sizes = zip(x.shape[2:], before, after, layer.kernel, dilation, stride, strict=True)
        counts = [(n + a + b - d * (k - 1) - 1) // s + 1 for n, a, b, k, d, s in sizes]
        count = len(x) * layer.param.num_output * math.prod(counts)
        was_tried = mode != "zeros" and (form[:3] != own[:3] or not any(after))
        has_result = any(call.output.numel() == count for call in context.calls)
        if min(counts) < 1 or was_tried or not has_result:
            continue
        padding = describe(after) + (" at the end only" if before != after else "")
        words = [
            ("convolution stride", f"a stride of {describe(stride)}"),
            ("convolution dilation", f"a dilation of {describe(dilation)}"),
            ("convolution padding", f"a padding of {padding}"),
            ("convolution padding", f"{mode} padding"),
        ]
        changes = [pair for pair, a, b in zip(words, form, own, strict=True) if a != b]
        text = f"The port has {', and '.join(part for _, part in changes)}."
        remedy = f"Use {module_of(context.step)}."
        yield Mistake(changes[0][0], text, remedy, partial(_convolve, context.step, x, *form))


def _convolve(step: Step, x: Tensor, stride: Any, dilation: Any, pads: Any, mode: str) -> Tensor:
    (top, left), (bottom, right) = pads
    padded = F.pad(x, [left, right, top, bottom], "constant" if mode == "zeros" else mode)
    weight, bias, *_ = *step.blobs(), None
    return F.conv2d(padded, weight, bias, stride, 0, dilation, step.layer.param.group)


def _concat(context: Context) -> Iterator[Mistake]:
    names = context.names
    for order in list(permutations(range(len(names))) if len(names) < 6 else [])[1:]:
        text = f"The port joins {', '.join(names[at] for at in order)}."
        joined = partial(context.run, [context.bottoms[at] for at in order])
        yield Mistake("concat order", text, f"Join {', '.join(names)}.", joined)


def _eltwise(context: Context) -> Iterator[Mistake]:
    names, stacked = context.names, torch.stack(context.bottoms)
    param = context.step.layer.param
    factors = f", with the factors {', '.join(map(_shown, param.coeff))}" if param.coeff else ""
    remedy = f"Take the {param.EltwiseOp.Name(param.operation)} of {' and '.join(names)}{factors}."
    for name, x in zip(names, context.bottoms, strict=True):
        yield Mistake("missing branch", f"The port goes on with {name} alone.", remedy, x.clone)
    kinds: dict[str, Callable[..., Tensor]] = {
        "plain sum": torch.sum,
        "mean": torch.mean,
        "product": torch.prod,
        "maximum": torch.amax,
    }
    for name, function in kinds.items():
        text = f"The port takes the {name}."
        yield Mistake("Eltwise", text, remedy, partial(function, stacked, 0))


_BY_TYPE = {
    "Concat": _concat,
    "Convolution": _convolution,
    "Eltwise": _eltwise,
    "LRN": _lrn,
    "Pooling": _pooling,
    "Softmax": _softmax,
}
