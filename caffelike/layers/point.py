"""What a layer needs in order to state a gradient of Caffe's that is not the true derivative."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Point(TorchFunctionMode):
    """Where finite differences are taken. The first pass is there; later ones move a value.

    Within `with point:`, whatever is detached stays as it was in the first pass.
    """

    def __init__(self, module: Any, gradients: Sequence[Tensor]) -> None:
        super().__init__()
        self.module = module
        # Those that arrive at the tops.
        self.gradients = gradients
        self._held: list[Tensor] = []
        self._calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.hold(args[0]) if func is Tensor.detach else func(*args, **(kwargs or {}))

    def start_pass(self) -> None:
        self._calls = 0

    def hold(self, x: Tensor) -> Tensor:
        """`x` as the same call saw it in the first pass: a `detach` for finite differences."""
        if self._calls == len(self._held):
            self._held.append(x.clone())
        self._calls += 1
        return self._held[self._calls - 1]

    def scale_gradient(self, x: Tensor, factor: Tensor) -> Tensor:
        held = self.hold(x)
        return held + (x - held) * self.hold(factor)
