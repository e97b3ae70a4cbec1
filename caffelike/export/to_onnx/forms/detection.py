"""The forks' layers that deal in boxes, which are rows of (left, top, right, bottom)."""

import math
from typing import Any

import numpy as np

from caffelike.errors import require
from caffelike.export.fork_settings import stated_pair
from caffelike.export.to_onnx.writer import BOOL, INT64, ONNX_FORMS, Length, Measured, Wire, Writer
from caffelike.forks.proposal import OVERLAP, SMALLEST_SIDE


def _floats(g: Writer, values: Any) -> str:
    return g.constant(np.array(values, np.float32))


def _counting(g: Writer, length: Length) -> str:
    """0, 1, 2 and so on, as floats."""
    if isinstance(length, int):
        return _floats(g, range(length))
    return g.op("Range", 0, g.cast(g.op("Squeeze", [length])), 1)


def _part(g: Writer, x: Wire | str, start: int, stop: int) -> str:
    """Along the last axis."""
    return g.op("Slice", x, [start], [stop], [-1])


def _cells(g: Writer, images: Wire) -> str:
    """Each pixel's column and row, as (pixel, 1, 2)."""
    height, width = sizes = g.lengths(images, 2)
    columns = g.op("Unsqueeze", _counting(g, width), [1])
    rows = g.op("Unsqueeze", _counting(g, height), [1, 2])
    planes = [g.op("Expand", plane, [*sizes, 1]) for plane in (columns, rows)]
    return g.reshape(g.op("Concat", *planes, axis=2), [-1, 1, 2])


def _moved(g: Writer, boxes: str, deltas: str) -> str:
    """Deltas shift the centre, in units of the size, and give the logarithm of its growth."""
    first = _part(g, boxes, 0, 2)
    sizes = g.op("Sub", _part(g, boxes, 2, 4), first)
    middles = g.op("Add", first, g.affine(sizes, 0.5))
    centres = g.op("Add", middles, g.op("Mul", _part(g, deltas, 0, 2), sizes))
    halves = g.affine(g.op("Mul", g.op("Exp", _part(g, deltas, 2, 4)), sizes), 0.5)
    return g.op("Concat", g.op("Sub", centres, halves), g.op("Add", centres, halves), axis=-1)


def _best(g: Writer, scores: str, length: Length, most: int) -> tuple[str, str, Length]:
    """The highest along the last axis, their places and their number. Negative is no limit."""
    if most >= 0 and isinstance(length, int):
        length = min(length, most)
    elif most >= 0:
        length = Measured(g, g.op("Min", [length], [most]))
    values, places = g.ops("TopK", 2, scores, [length])
    return values, places, length


@ONNX_FORMS("PriorBox")
def prior_box(g: Writer, layer: Any, cells: Wire, image: Wire) -> str:
    if all(isinstance(dim, int) for dim in (*cells.dims[2:], *image.dims[2:])):
        return g.op("Identity", layer.priors())
    param = layer.param
    size, step = stated_pair(param, "img_size", "img"), stated_pair(param, "step", "step")
    extent = _floats(g, size) if size else g.cast(g.tensor(g.lengths(image, 2)[::-1]))
    counts = g.cast(g.tensor(g.lengths(cells, 2)[::-1]))
    steps = _floats(g, step) if step else g.op("Div", extent, counts)
    centres = g.op("Mul", g.affine(_cells(g, cells), 1, param.offset), steps)
    halves = _floats(g, np.array(layer.sizes) / 2)
    corners = [g.op("Div", g.op(kind, centres, halves), extent) for kind in ("Sub", "Add")]
    boxes = g.op("Concat", *corners, axis=2)
    variances = g.op("Expand", _floats(g, list(param.variance) or [0.1]), g.op("Shape", boxes))
    both = g.op("Concat", g.op("Clip", boxes, 0, 1) if param.clip else boxes, variances, axis=0)
    return g.reshape(both, [1, 2, -1])


@ONNX_FORMS("DetectionOutput")
def detection_output(g: Writer, layer: Any, offsets: Wire, scores: Wire, priors: Wire) -> str:
    """Each class of each image has a row for each of its best boxes, and a mask picks from them."""
    param, nms = layer.param, layer.param.nms_param
    require(
        nms.eta == 1 or nms.nms_threshold <= 0.5,
        "nms_param.eta lowers the threshold box by box, which ONNX's suppression cannot",
    )
    labels = [label for label in range(param.num_classes) if label != param.background_label_id]
    require(labels, "its only class is the background, so it detects nothing")
    items, count = g.length(offsets, 0), g.length(priors, 2) // 4
    table = g.op("Transpose", g.reshape(scores, [items, count, param.num_classes]), perm=[0, 2, 1])
    best, order, depth = _best(g, g.op("Gather", table, labels, axis=1), count, nms.top_k)
    if layer.box_sets > 1:
        own = np.array(labels, np.int64)[:, None]
        order = g.op("Add", g.op("Mul", order, [layer.box_sets]), own)
    decoded = g.op("Reshape", _decoded(g, layer, offsets, priors, count), [0, -1, 4])
    boxes = g.op("GatherND", decoded, g.op("Unsqueeze", order, [3]), batch_dims=1)

    kept = _surviving(g, layer, boxes, best, depth)
    if param.keep_top_k >= 0:
        ranked = g.op("Where", kept, g.op("Flatten", best), -math.inf)
        _, places, _ = _best(g, ranked, depth * len(labels), param.keep_top_k)
        nothing = g.op("Expand", np.array(False), g.op("Shape", kept))
        chosen = g.op("GatherElements", kept, places, axis=1)
        kept = g.op("ScatterElements", nothing, places, chosen, axis=1)

    images, column = _counting(g, items), g.op("Unsqueeze", best, [3])
    indices = g.reshape(images, [-1, 1, 1, 1]), _floats(g, np.reshape(labels, (-1, 1, 1)))
    columns = [g.op("Expand", index, g.op("Shape", column)) for index in indices]
    rows = g.reshape(g.op("Concat", *columns, column, boxes, axis=3), [-1, 7])
    # If nothing is found at all, each image gets a row that says so.
    blanks = g.op("Pad", g.reshape(images, [-1, 1]), [0, 0, 0, 6], -1)
    kept = g.reshape(kept, [-1])
    is_empty = g.op("Not", g.cast(g.reduce("ReduceMax", g.cast(kept), [0]), BOOL))
    mask = g.op("Concat", kept, g.op("Expand", is_empty, [items]), axis=0)
    found = g.op("Compress", g.op("Concat", rows, blanks, axis=0), mask, axis=0)
    return g.op("Unsqueeze", found, [0, 1])


def _decoded(g: Writer, layer: Any, offsets: Wire, priors: Wire, count: Length) -> str:
    """As (image, prior, class or 1, 4)."""
    param = layer.param
    first = g.op("Reshape", g.op("Slice", priors, [0], [1], [0]), [2, -1, 1, 4])
    corners, variances = (g.op("Gather", first, [index]) for index in (0, 1))
    deltas = g.reshape(offsets, [g.length(offsets, 0), count, layer.box_sets, 4])
    deltas = deltas if param.variance_encoded_in_target else g.op("Mul", deltas, variances)
    if param.code_type == param.CENTER_SIZE:
        return _moved(g, corners, deltas)
    if param.code_type == param.CORNER_SIZE:
        sizes = g.op("Sub", _part(g, corners, 2, 4), _part(g, corners, 0, 2))
        deltas = g.op("Mul", deltas, g.op("Concat", sizes, sizes, axis=-1))
    return g.op("Add", corners, deltas)


def _surviving(g: Writer, layer: Any, boxes: str, scores: str, depth: Length) -> str:
    """A mask of (image, class and rank). Classes go in as a batch, since each has its own boxes."""
    # ONNX would turn a box that is inside out round, where Caffe gives it no area.
    first = _part(g, boxes, 0, 2)
    upright = g.op("Concat", first, g.op("Max", first, _part(g, boxes, 2, 4)), axis=-1)
    lists = g.reshape(scores, [-1, 1, depth])
    selected = g.op(
        "NonMaxSuppression",
        g.reshape(upright, [-1, depth, 4]),
        lists,
        [depth],
        _floats(g, [min(layer.param.nms_param.nms_threshold, 1)]),
        _floats(g, [layer.threshold]),
    )
    marks = g.op("Expand", 1, g.op("Gather", g.op("Shape", selected), [0]))
    mask = g.op("ScatterND", g.op("ConstantOfShape", g.op("Shape", lists)), selected, marks)
    return g.cast(g.op("Reshape", mask, g.op("Shape", g.op("Flatten", scores))), BOOL)


@ONNX_FORMS("Proposal")
def proposal(g: Writer, layer: Any, scores: Wire, deltas: Wire, info: Wire) -> list[str]:
    count, (before, after) = len(layer.anchors), layer.limits
    scores_last, deltas_last = (g.op("Transpose", x, perm=[0, 2, 3, 1]) for x in (scores, deltas))
    likely = g.reshape(_part(g, scores_last, count, 2 * count), [-1])
    shifts = g.op("Tile", g.affine(_cells(g, scores), layer.stride), [1, 1, 2])
    anchors = g.reshape(g.op("Add", shifts, _floats(g, layer.anchors)), [-1, 4])
    numbers = g.reshape(info, [-1])
    limits = g.affine(g.op("Gather", numbers, [1, 0, 1, 0]), 1, -1)
    boxes = g.op("Relu", g.op("Min", _moved(g, anchors, g.reshape(deltas_last, [-1, 4])), limits))

    covered = g.op("Add", boxes, _floats(g, [0, 0, 1, 1]))
    sides = g.op("Sub", _part(g, covered, 2, 4), _part(g, covered, 0, 2))
    least = g.affine(g.op("Gather", numbers, [2]), SMALLEST_SIDE)
    large = g.op("GreaterOrEqual", g.reduce("ReduceMin", sides, [1], keep=False), least)
    ranked = g.op("Where", large, likely, -math.inf)
    best, order, _ = _best(g, ranked, g.count(scores, 2) * count, before)
    selected = g.op(
        "NonMaxSuppression",
        g.op("Unsqueeze", g.op("Gather", covered, order), [0]),
        g.op("Unsqueeze", best, [0, 1]),
        [after],
        _floats(g, [OVERLAP]),
        _floats(g, [-math.inf]),
    )
    kept = g.op("Gather", order, g.op("Gather", selected, np.array(2, np.int64), axis=1))
    regions = g.op("Pad", g.op("Gather", boxes, kept), [0, 1, 0, 0])
    return [regions, g.op("Unsqueeze", g.op("Gather", likely, kept), [1])][: len(layer.spec.top)]


@ONNX_FORMS("ROIPooling")
def roi_pooling(g: Writer, layer: Any, features: Wire, regions: Wire) -> str:
    require(g.opset < 22, "onnxruntime has MaxRoiPool only up to --opset 21")
    settings = {"pooled_shape": list(layer.bins), "spatial_scale": layer.param.spatial_scale}
    return g.op("MaxRoiPool", features, g.flatten(regions, 1), **settings)


@ONNX_FORMS("PSROIPooling")
def psroi_pooling(g: Writer, layer: Any, features: Wire, regions: Wire) -> str:
    """A bin's mean is a product with weights for its rows, and with weights for its columns."""
    bins, depth = layer.param.group_size, layer.param.output_dim
    (items, _, height, width), table = g.lengths(features), g.flatten(regions, 1)
    # Halves go away from zero, where Round would take them to the even side.
    rounded = g.op("Mul", g.op("Sign", table), g.op("Floor", g.affine(g.op("Abs", table), 1, 0.5)))
    columns, rows = (
        _shares(g, layer.param, _part(g, rounded, i, i + 1), _part(g, rounded, i + 2, i + 3), size)
        for i, size in ((1, width), (2, height))
    )
    # The images lie one above another, so that a region's rows pick its image too.
    images = g.cast(_part(g, table, 0, 1), INT64)
    own = g.cast(g.op("Equal", images, g.cast(_counting(g, items), INT64)))
    rows = g.op("Mul", g.op("Unsqueeze", rows, [2]), g.op("Unsqueeze", own, [2]))
    rows = g.op("Unsqueeze", g.op("Reshape", rows, [0, 0, items * height]), [1, 2])
    planes = g.reshape(features, [items, depth, bins, bins, height, width])
    planes = g.op("Transpose", planes, perm=[2, 3, 1, 0, 4, 5])
    planes = g.reshape(planes, [bins, bins, depth, items * height, width])
    terms = g.op("Mul", g.op("MatMul", rows, planes), g.op("Unsqueeze", columns, [1]))
    return g.op("Transpose", g.reduce("ReduceSum", terms, [4], keep=False), perm=[3, 2, 0, 1])


def _shares(g: Writer, param: Any, first: str, last: str, size: Length) -> str:
    """Along one axis, what each pixel counts towards each bin, as (bin, region, pixel)."""
    bins, scale = param.group_size, param.spatial_scale
    start = g.affine(first, scale)
    length = g.op("Max", g.op("Sub", g.affine(g.affine(last, 1, 1), scale), start), 0.1)
    step, counts = g.op("Div", length, bins), np.arange(bins).reshape(-1, 1, 1)
    low, high = (g.op("Add", g.op("Mul", _floats(g, counts + i), step), start) for i in (0, 1))
    pixels = _counting(g, size)
    after = g.op("GreaterOrEqual", pixels, g.op("Floor", low))
    inside = g.cast(g.op("And", after, g.op("Less", pixels, g.op("Ceil", high))))
    return g.op("Div", inside, g.op("Max", g.reduce("ReduceSum", inside, [2]), 1))
