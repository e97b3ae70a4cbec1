"""Caffe's blobs as a port's state_dict, and back."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import error_context, require
from caffelike.export.port.code import Code, Module
from caffelike.export.port.model import deploy_model
from caffelike.formats.blobs import describe
from caffelike.graph.model import Step
from caffelike.nn.normalization import stored_statistics
from caffelike.tables import first_few

_STATISTICS = ("running_mean", "running_var")
_BATCHES = "num_batches_tracked"
# Caffe's count of batches has stopped growing once it is this near to its limit.
_SATURATED = 1e-7
_MOST_NAMES = 8


def state_of(code: Code) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for module in code.modules.values():
        if plugin := module.plugin:  # Not all of its tensors are blobs.
            state |= plugin.standalone().state_dict(prefix=f"{module.path}.")
        state |= {module.key(slot): slot.view().contiguous() for slot in module.slots}
        if module.has_statistics:
            layer = module.step.layer
            batches = _batches(float(module.step.blobs()[2]), layer.param.moving_average_fraction)
            tensors = [*stored_statistics(*module.step.blobs()), torch.tensor(batches)]
            keys = [f"{module.path}.{name}" for name in (*_STATISTICS, _BATCHES)]
            state.update(zip(keys, tensors, strict=True))
    return state


def _count(batches: int, fraction: float) -> float:
    """What Caffe's third blob holds after so many batches."""
    return batches if fraction >= 1 else (1 - fraction**batches) / (1 - fraction)


def _batches(count: float, fraction: float) -> int:
    if not 0 < count < math.inf:
        return 0
    if not 0 < fraction < 1:
        return max(1, round(count))
    return max(1, round(math.log(max(_SATURATED, 1 - count * (1 - fraction)), fraction)))


def load_state(code: Code, state: Mapping[str, Tensor], path: str) -> set[Step]:
    """Copy a state_dict into the nets that `code` was made of. Return the steps that it filled."""
    loaded, used = set(), set()
    names = {module.path: module.name for module in deploy_model(code).code.modules.values()}
    parts = {key: key.rpartition(".") for key in state}
    # A port whose blocks are not folded has the layers' names already.
    state = {names.get(at, at) + dot + last: state[key] for key, (at, dot, last) in parts.items()}
    with error_context(path):
        for module in code.modules.values():
            keys = [module.key(slot) for slot in module.slots]
            keys += [f"{module.path}.{name}" for name in _STATISTICS] * module.has_statistics
            is_optional = module.step.spec.blobs or not module.is_deployed
            if keys and not (is_optional and state.keys().isdisjoint(keys)):
                with error_context(f"layer {module.step.name!r}"):
                    _load_module(module, state)
                loaded.update([module.step, *(slot.step for slot in module.slots)])
                used.update([*keys, f"{module.path}.{_BATCHES}"])
    if unused := [key for key in state if key not in used]:
        glog.warn(f"{path}: the net has no place for {first_few(unused, _MOST_NAMES)}")
    return loaded


@torch.no_grad()
def _load_module(module: Module, state: Mapping[str, Tensor]) -> None:
    def copy(key: str, target: Tensor) -> None:
        require(key in state, f"there is no {key!r}; is it the state_dict of this net's port?")
        require(
            state[key].shape == target.shape,
            f"{key!r} is {describe(state[key].shape)}, but the net needs {describe(target.shape)}",
        )
        target.copy_(state[key])

    for slot in module.slots:
        copy(module.key(slot), slot.view())
    if module.has_statistics:
        layer = module.step.layer
        *sums, count = module.step.blobs()
        for name, total in zip(_STATISTICS, sums, strict=True):
            copy(f"{module.path}.{name}", total)
        batches = max(int(state.get(f"{module.path}.{_BATCHES}", 0)), int(sums[1].any()))
        count.fill_(_count(batches, layer.param.moving_average_fraction))
        for total in sums if batches else []:
            total *= count
