"""The ONNX nodes that the detectors' layers have in common."""

from caffelike.layers.onnx_writer import UNNAMED, Length, Measured, Wire, Writer


def counting(g: Writer, length: Length) -> Wire:
    """0, 1, 2 and so on, as floats."""
    if isinstance(length, int):
        return g.floats(range(length))
    return g.op("Range", 0, g.cast(g.op("Squeeze", [length])), 1)


def cells(g: Writer, images: Wire) -> Wire:
    """Each pixel's column and row, as (pixel, 1, 2)."""
    height, width = sizes = g.lengths(images, 2)
    columns = g.op("Unsqueeze", counting(g, width), [1])
    rows = g.op("Unsqueeze", counting(g, height), [1, 2])
    planes = [g.op("Expand", plane, [*sizes, 1]) for plane in (columns, rows)]
    return g.reshape(g.op("Concat", *planes, axis=2), [-1, 1, 2])


def sides(boxes: Wire) -> Wire:
    return boxes[..., 2:] - boxes[..., :2]


def moved(g: Writer, boxes: Wire, deltas: Wire) -> Wire:
    """Deltas shift the centre, in units of the size, and give the logarithm of its growth."""
    sizes = sides(boxes)
    centres = boxes[..., :2] + sizes * 0.5 + deltas[..., :2] * sizes
    halves = g.op("Exp", deltas[..., 2:]) * sizes * 0.5
    return g.op("Concat", centres - halves, centres + halves, axis=-1)


def best(g: Writer, scores: Wire, length: Length, most: int) -> tuple[Wire, Wire, Length]:
    """The highest along the last axis, their places and their number. Negative is no limit."""
    if most >= 0 and isinstance(length, int):
        length = min(length, most)
    elif most >= 0:  # Opset 11 has Min only for floats.
        length = Measured(g, g.op("Where", g.op("Less", [length], [most]), [length], [most]).name)
    values, places = g.ops("TopK", 2, scores, [length])
    return values, places, length


def suppress(
    g: Writer, boxes: Wire, taken: Wire, depth: Length, limit: float, most: Length
) -> Wire:
    """Rows of (list, 0, place), for lists of `depth` boxes, each with the best first.

    Boxes take part where `taken` is 1. Their ranks stand in for their scores, since OpenCV drops
    those that are not positive, and OpenVINO has its own order for ties.
    """
    ranks = g.cast(g.tensor([depth])) - counting(g, depth)
    scores = g.reshape(taken, [-1, 1, depth]) * ranks
    boxes = g.op("Reshape", boxes, [0, 0, 4])  # OpenVINO must know this length beforehand.
    return g.op("NonMaxSuppression", boxes, scores, [most], g.floats([limit]), g.floats([0.5]))


def blank_rows(g: Writer, items: Length) -> Wire:
    """If nothing is found at all, each image gets such a row of detections."""
    return g.op("Pad", g.reshape(counting(g, items), [-1, 1]), [0, 0, 0, 6], -1)


def offer(g: Writer, batch: Wire, count: Length, **tables: tuple[Wire, int]) -> None:
    """For an export without suppression: tensors of (image, box, width), with their widths."""
    rows = batch.dims[0], count if isinstance(count, int) else UNNAMED
    g.candidates = {role: Wire(g, x.name, (*rows, width)) for role, (x, width) in tables.items()}
