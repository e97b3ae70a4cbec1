"""The confusion matrix, and the sheet of mistakes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from caffelike.data import Image
from caffelike.experiments.evaluation.confusion import Misclassified
from caffelike.logs.plot import plot_text, rendered

_MOST_NAMED, _MOST_NUMBERED = 60, 30
_COLUMNS = 8
_THUMBNAIL = 256


def confusion(matrix: NDArray[np.int64], names: Sequence[str]) -> bytes:
    """Shaded by the share of a row, so that a rare class shows as well as a common one."""
    count = len(names)
    side = min(14, 3.5 + 0.35 * count)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(shading, shrink=0.7, label="Share of the label's records")
    axes.set(xlabel="Predicted", ylabel="Label")
    if count <= _MOST_NAMED:
        shown = [plot_text(name, 24) for name in names]
        axes.set_xticks(range(count), shown, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(count), shown)
    for row, column in np.argwhere(matrix) if count <= _MOST_NUMBERED else []:
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", c=colour, size=8)
    return rendered(figure)


def mistakes(
    found: Sequence[Misclassified], records: Mapping[int, tuple[str, Image]], names: Sequence[str]
) -> bytes:
    rows = max(1, math.ceil(len(found) / _COLUMNS))
    figure = Figure((1.6 * _COLUMNS, 2 * rows))
    for at, mistake in enumerate(found):
        key, image = records[mistake.record]
        left, bottom = at % _COLUMNS / _COLUMNS, 1 - (at // _COLUMNS + 1) / rows
        axes = figure.add_axes((left, bottom + 0.1 / rows, 1 / _COLUMNS, 0.68 / rows))
        axes.imshow(_shown(image), cmap="gray", vmin=0, vmax=255)
        axes.set_axis_off()
        label, predicted = (plot_text(names[n], 18) for n in (mistake.label, mistake.predicted))
        axes.set_title(f"{label}, taken for\n{predicted} ({mistake.confidence:.2f})", size=8, y=1)
        centre = left + 0.5 / _COLUMNS
        figure.text(centre, bottom + 0.04 / rows, plot_text(key[-28:]), size=6, ha="center")
    if not found:
        figure.text(0.5, 0.5, "There is no mistake of a whole record.", ha="center")
    return rendered(figure)


def _shown(record: Image) -> Image:
    """RGB or grey. What is not bytes is stretched, and of other channels the first is shown."""
    planes = record.reshape(-1, *(1, 1, *record.shape)[-2:])
    step = math.ceil(max(planes.shape[1:]) / _THUMBNAIL / 2)
    planes = planes[:, ::step, ::step]
    if planes.dtype != np.uint8:
        values = np.nan_to_num(planes).astype(np.float64)
        planes = ((values - values.min()) * 255 / (np.ptp(values) or 1)).astype(np.uint8)
    return planes[::-1].transpose(1, 2, 0) if len(planes) == 3 else planes[0]
