"""What both kinds of form must know of the forks' settings."""

from typing import Any

from caffelike.forks.normalization import RunningBN


def is_frozen(layer: Any) -> bool:
    """Whether NVCaffe's BatchNorm or PSPNet's BN uses its stored statistics even in training."""
    param = layer.param
    return bool(param.frozen if isinstance(layer, RunningBN) else param.use_global_stats)


def resizes_by_factor(param: Any) -> bool:
    """Whether an Interp with one bottom goes by its factors, and not by a height and width."""
    factors = param.HasField("zoom_factor") + param.HasField("shrink_factor")
    return bool(factors == 1 or (factors and not param.HasField("height")))


def stated_pair(param: Any, both: str, stem: str) -> tuple[float, ...] | None:
    """A width and a height of PriorBox's, given as one number or as two."""
    pair = tuple(getattr(param, f"{stem}_{side}") or getattr(param, both) for side in "wh")
    return pair if all(pair) else None
