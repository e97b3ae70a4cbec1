"""Comparing a capture with the eager function, before a run relies on it."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from caffelike import glog
from caffelike.formats.blobs import describe
from caffelike.net.capture.backend import Backend, Function, preserved

# Relative to a tensor's root mean square. One product in TF32 is off by up to 8e-4.
_FLOAT32_TOLERANCE, _REDUCED_TOLERANCE = 1e-3, 2e-2
# A sum that cancels, such as the gradient of a bias before BatchNorm, is all rounding. It is
# judged by this share of the other tensors' typical size.
_SHARE_OF_TYPICAL = 0.01
# How many times further than two eager steps from each other a capture may be.
_NOISE_MARGIN = 4


def checked(backend: Backend, *, bfloat16: bool = False) -> Backend:
    """For a capture that nobody asked for. If it fails or is wrong, the function stays eager."""

    def attempt(
        function: Function, arguments: Sequence[Tensor], state: Sequence[Tensor]
    ) -> Function:
        is_reduced = bfloat16 or torch.backends.cuda.matmul.fp32_precision == "tf32"
        tolerance = _REDUCED_TOLERANCE if is_reduced else _FLOAT32_TOLERANCE
        try:
            replay = backend(function, arguments, state)
            if replay is not function:
                _compare(replay, function, arguments, state, tolerance)
        except Exception as error:  # The back ends rest on calls that torch may change or remove.
            reason = str(error).partition("\n")[0] or repr(error)
            glog.note(f"The pass cannot be captured, so it runs eagerly: {reason}")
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

    expected, found, again = step(function), step(replay), None
    sizes = list(map(_size, expected))
    count = len(expected) - len(state)
    limits = _limits(sizes[:count], tolerance)
    # A change is known no better than to the last bit of the tensor that it was added to.
    for limit, tensor in zip(_limits(sizes[count:], tolerance), state, strict=True):
        limits.append(limit + _size(tensor) * torch.finfo(torch.float32).eps)
    for index, (ours, theirs, limit) in enumerate(zip(expected, found, limits, strict=True)):
        error = _distance(ours, theirs)
        if error > limit:
            again = again or step(function)  # Some kernels add up in another order each time.
            if error > limit + _NOISE_MARGIN * _distance(ours, again[index]):
                kind = "a result" if index < count else "the change of a blob"
                raise ArithmeticError(
                    f"{kind} of shape {describe(tuple(ours.shape))} and size {sizes[index]:.3g} "
                    f"differs from the eager one by {error:.3g}"
                )


def _limits(sizes: list[float], tolerance: float) -> list[float]:
    typical = statistics.median_low([size for size in sizes if size] or [0])
    return [tolerance * (size + _SHARE_OF_TYPICAL * typical) for size in sizes]


def _size(tensor: Tensor) -> float:
    """The root mean square, in which values that are not finite count as zero."""
    finite = tensor.detach().double().nan_to_num(0, 0, 0)
    return finite.square().mean().sqrt().item() if tensor.numel() else 0.0


def _distance(first: Tensor, second: Tensor) -> float:
    is_alike = torch.equal(first.isfinite(), second.isfinite())
    return _size(first - second) if is_alike else torch.inf
