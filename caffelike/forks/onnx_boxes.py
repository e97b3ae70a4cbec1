"""The ONNX nodes that the detectors' layers have in common."""

from caffelike.layers.onnx_writer import UNNAMED, Length, Measured, Wire, Writer


def counting(g: Writer, length: Length) -> str:
    """0, 1, 2 and so on, as floats."""
    if isinstance(length, int):
        return g.floats(range(length))
    return g.op("Range", 0, g.cast(g.op("Squeeze", [length])), 1)


def part(g: Writer, x: Wire | str, start: int, stop: int) -> str:
    """Along the last axis."""
    return g.op("Slice", x, [start], [stop], [-1])


def cells(g: Writer, images: Wire) -> str:
    """Each pixel's column and row, as (pixel, 1, 2)."""
    height, width = sizes = g.lengths(images, 2)
    columns = g.op("Unsqueeze", counting(g, width), [1])
    rows = g.op("Unsqueeze", counting(g, height), [1, 2])
    planes = [g.op("Expand", plane, [*sizes, 1]) for plane in (columns, rows)]
    return g.reshape(g.op("Concat", *planes, axis=2), [-1, 1, 2])


def moved(g: Writer, boxes: str, deltas: str) -> str:
    """Deltas shift the centre, in units of the size, and give the logarithm of its growth."""
    first = part(g, boxes, 0, 2)
    sizes = g.op("Sub", part(g, boxes, 2, 4), first)
    middles = g.op("Add", first, g.affine(sizes, 0.5))
    centres = g.op("Add", middles, g.op("Mul", part(g, deltas, 0, 2), sizes))
    halves = g.affine(g.op("Mul", g.op("Exp", part(g, deltas, 2, 4)), sizes), 0.5)
    return g.op("Concat", g.op("Sub", centres, halves), g.op("Add", centres, halves), axis=-1)


def best(g: Writer, scores: str, length: Length, most: int) -> tuple[str, str, Length]:
    """The highest along the last axis, their places and their number. Negative is no limit."""
    if most >= 0 and isinstance(length, int):
        length = min(length, most)
    elif most >= 0:
        # Opset 11 has Min only for floats.
        length = Measured(g, g.op("Where", g.op("Less", [length], [most]), [length], [most]))
    values, places = g.ops("TopK", 2, scores, [length])
    return values, places, length


def suppress(g: Writer, boxes: str, taken: str, depth: Length, overlap: float, most: Length) -> str:
    """Rows of (list, 0, place), for lists of `depth` boxes, each with the best first.

    Boxes take part where `taken` is 1. Their ranks stand in for their scores, since OpenCV drops
    those that are not positive, and OpenVINO has its own order for ties.
    """
    ranks = g.op("Sub", g.cast(g.tensor([depth])), counting(g, depth))
    scores = g.op("Mul", g.reshape(taken, [-1, 1, depth]), ranks)
    boxes = g.op("Reshape", boxes, [0, 0, 4])  # OpenVINO must know this length beforehand.
    return g.op("NonMaxSuppression", boxes, scores, [most], g.floats([overlap]), g.floats([0.5]))


def offer(g: Writer, batch: Wire, count: Length, **tables: tuple[str, int]) -> None:
    """For an export without suppression: tensors of (image, box, width), with their widths."""
    rows = batch.dims[0], count if isinstance(count, int) else UNNAMED
    g.candidates = {role: Wire(name, (*rows, width)) for role, (name, width) in tables.items()}
