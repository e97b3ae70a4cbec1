"""Which of several differences in the set-up is likeliest to matter."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from caffelike.formats.fields import UNSET
from caffelike.logs.setups import SOLVER, Change

# A change of a field counts as its weight times the logarithm of the values' ratio. The floor is
# the value below which it is as good as zero. The first pattern that fits counts.
_WEIGHTS = (
    (r"base_lr|loss_weight|\bscale$", 1.0, 1e-9),
    (r"param\[[1-9]\d*\]\.", 0.05, 0.1),  # Biases.
    (r"lr_mult", 0.8, 0.01),
    (r"^momentum$", 1.0, 1e-3),
    (r"weight_decay|decay_mult", 0.4, 1e-4),
    (r"batch_size|iter_size|^gpus$", 0.4, 1),
    (r"weight_filler|dropout_ratio|mean_value", 0.5, 1e-2),
    (r"crop_size", 0.5, 16),  # 0 is the whole image.
    (r"num_output|kernel|stride|\bgroup$|^shape$", 1.0, 1),
    (r"moving_average_fraction|\beps$|delta|momentum2|bias_filler", 0.1, 1e-8),
    (r"normalization|^weights$", 2.5, 1),
    (r"", 0.4, 1e-3),
)
_SCHEDULE = re.compile(r"lr_policy|gamma|power|step(size|value)|max_iter|min_lr|rampup|warmup")
_UNDONE_BY_BATCH_NORM = re.compile(r"transform_param\.(scale|mean)|convolution_param\.bias")
_ONLY_UPDATES = re.compile(r"lr_mult|decay_mult|propagate_down|moving_average|batch_size|^gpus$")


@dataclass(frozen=True)
class Evidence:
    """What the rates and curves show."""

    # The rates differ no later than the curves do.
    rates_part_first: bool = False
    # None if the first losses do not tell: those of two seeds may be alike or a little apart.
    same_first_loss: bool | None = None
    only_tests_differ: bool = False
    has_batch_norm: bool = False


def ranked(changes: Sequence[Change], evidence: Evidence) -> list[Change]:
    """The largest effect first."""
    layers = Counter((change.field, change.a, change.b) for change in changes)

    def effect(change: Change) -> float:
        breadth = 1 + math.log(layers[change.field, change.a, change.b]) / 10
        return _size(change) * _fit(change, evidence) * breadth

    return sorted(changes, key=effect, reverse=True)


def _key(change: Change) -> str:
    """What the patterns above are matched against."""
    return change.field if change.kind == "setting" else change.kind


def _size(change: Change) -> float:
    pair = change.a, change.b
    if change.part == SOLVER and change.field == "type":
        return 0.1 if set(pair) == {'"SGD"', '"Nesterov"'} else 2.5
    if change.kind == "layers":
        return 0.6 + math.log(change.count) / 2
    if change.field == "type" or change.field.endswith("weight_filler.type"):
        return 3.0 if '"constant"' in pair else 0.6
    weight, floor = next(row[1:] for row in _WEIGHTS if re.search(row[0], _key(change)))
    try:
        # Of a repeated field, the first value counts.
        a, b = (0.0 if text == UNSET else float(text.partition(",")[0]) for text in pair)
    except ValueError:
        return weight
    if change.field == "momentum":  # It multiplies the steps by 1 / (1 - momentum).
        a, b = 1 - a, 1 - b
    size = abs(math.log((abs(a) + floor) / (abs(b) + floor))) if math.isfinite(a + b) else 1
    # No floor suits every field of a fork, so those that we know nothing of count little.
    return weight * min(size or 1, 1 if (weight, floor) == _WEIGHTS[-1][1:] else 7)


def _fit(change: Change, evidence: Evidence) -> float:
    """How well the change would explain the evidence."""
    if change.is_of_test_net:
        return 100 if evidence.only_tests_differ else 0.01
    if change.part == SOLVER and _SCHEDULE.search(change.field):
        return 2 if evidence.rates_part_first else 0.01
    if evidence.has_batch_norm and _UNDONE_BY_BATCH_NORM.search(change.field):
        return 0.05
    acts_at_once = change.part != SOLVER and not _ONLY_UPDATES.search(_key(change))
    if acts_at_once and evidence.same_first_loss is not None:
        return 0.2 if evidence.same_first_loss else 5
    return 1
