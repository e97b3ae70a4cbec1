"""Comparing a capture with the eager function, before a run relies on it."""

import math
import statistics
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from caffelike import glog
from caffelike.distances import norm, norm_error
from caffelike.formats.blobs import describe
from caffelike.net.capture.backend import Backend, Function, counting, preserved
from caffelike.runtime import true_float32

# Relative to a tensor's norm. An update starts from equal gradients, and has no products.
PASS_TOLERANCE, BFLOAT16_TOLERANCE, UPDATE_TOLERANCE = 1e-3, 2e-2, 1e-5
# A sum that cancels, such as the gradient of a bias before BatchNorm, is all rounding. It is
# judged by this share of the other tensors' typical size.
_SHARE_OF_TYPICAL = 0.01
# How many times further than two eager steps from each other a capture may be.
_NOISE_MARGIN = 4
# The second of those steps starts from weights that are off by this share of the tolerance.
_NUDGE = 1e-2
_LAST_BITS = 2 * torch.finfo(torch.float32).eps


def checked(
    backend: Backend, tolerance: float = PASS_TOLERANCE, *, compiles: bool = False
) -> Backend:
    """For a capture that nobody asked for. If it fails or is wrong, the function stays as it is.

    A back end that `compiles` has other kernels than the function, so TF32 would hide its faults.
    It leaves products to cuDNN and cuBLAS, which can be switched to float32 for the check.
    """

    def attempt(
        function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
    ) -> Function:
        try:
            replay = backend(function, arguments, state)
            if replay is not function:
                with true_float32() if compiles else nullcontext():
                    _compare(replay, function, arguments, state, tolerance)
        except Exception as error:  # The back ends rest on calls that torch may change or remove.
            reason = str(error).partition("\n")[0] or repr(error)
            way = "uncompiled" if compiles else "eagerly"
            glog.note(f"A part of the step cannot be captured, so it runs {way}: {reason}")
            return function
        return replay

    return attempt


def _compare(
    replay: Function,
    function: Function,
    arguments: Sequence[Tensor],
    state: Sequence[Tensor],
    tolerance: float,
) -> None:
    """Raise unless a step gives the same results, and changes the state by the same amounts."""

    def step(take: Function) -> list[Tensor]:
        with preserved([*arguments, *state]) as copies:
            results = [result.detach().clone().float() for result in take(*arguments)]
            before = copies[len(arguments) :]
            changes = [
                new.detach().float() - old.float() for new, old in zip(state, before, strict=True)
            ]
        return results + changes

    def nudged_step() -> list[Tensor]:
        """Rounding alone flips some ReLUs and maxima, which moves a deep net's gradients far."""
        with preserved(weights := [tensor for tensor in state if tensor.requires_grad]):
            for weight in weights:
                weight.data.mul_(1 + _NUDGE * tolerance * counting(weight).cos())
            return step(function)

    expected, found, again = step(function), step(replay), None
    count = len(expected) - len(state)
    floors = _floors(expected[:count])
    # A change is known no better than to the last bits of the tensor that it was added to.
    for floor, tensor in zip(_floors(expected[count:]), state, strict=True):
        floors.append(floor + _size(tensor) * _LAST_BITS / tolerance)
    for index, (eager, captured, floor) in enumerate(zip(expected, found, floors, strict=True)):
        if (error := norm_error(captured, eager, floor)) > tolerance:
            again = again or nudged_step()
            if error > tolerance + _NOISE_MARGIN * norm_error(again[index], eager, floor):
                kind = "a result" if index < count else "the change of a blob"
                raise ArithmeticError(
                    f"{kind} of shape {describe(tuple(eager.shape))} "
                    f"differs from the eager one by {error:.2g} of its size"
                )


def _floors(tensors: Sequence[Tensor]) -> list[float]:
    """For each tensor, the least norm against which its error is measured."""
    roots = [math.sqrt(tensor.numel()) for tensor in tensors]
    means = [size / root for size, root in zip(map(_size, tensors), roots, strict=True) if size]
    typical = statistics.median_low(means or [0])
    return [_SHARE_OF_TYPICAL * typical * root for root in roots]


def _size(tensor: Tensor) -> float:
    """The norm, in which values that are not finite count as zero."""
    return norm(tensor.detach().float().nan_to_num(0, 0, 0))
