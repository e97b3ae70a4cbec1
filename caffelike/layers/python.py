"""The Python layer: a class of the user's, written against pycaffe, that works on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffelike import hooks
from caffelike.errors import CaffelikeError, require
from caffelike.formats import blobs
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import TEST, TRAIN
from caffelike.layers.arrays import ArrayBlob
from caffelike.layers.base import Blob, Content, Reads, SavedTensors
from caffelike.layers.foreign import Foreign
from caffelike.layers.user_code import UserCodeError, user_code
from caffelike.randomness.generators import Randomness
from caffelike.strings import native


class Python(Foreign):
    """The user's object keeps its own bottoms and tops, since it may count on what they held."""

    needs_user_code = True

    def configure(self) -> None:
        for field in ("module", "layer"):
            require(getattr(self.param, field), f"python_param.{field} is missing")
        require(
            all(part and "/" not in part for part in self.param.module.split(".")),
            f"python_param.module {self.param.module!r} is not the name of a module",
        )
        self.user: Any = None
        self.passes = 0
        self._phase: int | None = None

    def connect(self) -> None:
        try:
            with user_code(self.title):
                self.user = hooks.MAKE_PYTHON_LAYER[0](self.spec, self.paths.absolute_mapping())
        except UserCodeError as error:
            if isinstance(error.original, CaffelikeError):
                raise error.original from None
            raise
        self.reads = Reads(top=Content.VALUES)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        spec, user = self.spec, self.user
        self.bottoms = [ArrayBlob(*shape) for shape in bottoms]
        self.tops = [
            self.bottoms[index] if spec.bottom[index : index + 1] == [name] else ArrayBlob()
            for index, name in enumerate(spec.top)
        ]
        for stored in spec.blobs:
            user.blobs.add_blob()
            user.blobs[-1].write_data(torch.tensor(blobs.to_array(stored)))
        with user_code(self.title):
            user.param_str = native(self.param.param_str)
            self._tell_phase()
            user.setup(list(self.bottoms), list(self.tops))
            user.reshape(list(self.bottoms), list(self.tops))
        for top, weight in zip(self.tops, spec.loss_weight, strict=False):
            top.write_diff(weight)
        return [self.unfilled(index, own.read_data()) for index, own in enumerate(user.blobs)]

    def _tell_phase(self) -> None:
        """Only when it changes, since some layers keep a value of their own under that name."""
        phase = TRAIN if self.in_train_phase else TEST
        if phase != self._phase:
            self._phase = phase
            self.user._set_phase(phase)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """As the last `reshape` left them. One more call could cost the user's layer a batch."""
        least = 0 if bottoms else 1  # The graph takes no empty source, though a pass does.
        return [tuple(max(dim, least) for dim in top.dims) for top in self.tops]

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        self.fill(own.read_data() for own in self.user.blobs)
        self._lend_blobs()

    def _lend_blobs(self) -> None:
        """Each time, since a test net is given the train net's tensors after its start."""
        for own, tensor in zip(self.user.blobs, self.blobs(), strict=True):
            own.data_store.adopt(tensor)

    def _call(self, method: str, *arguments: Sequence[object]) -> None:
        self._lend_blobs()
        with user_code(self.title):
            getattr(self.user, method)(*map(list, arguments))
        for own in self.user.blobs:
            own.data_store.push()

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return list(_ThroughNumPy.apply(self, *bottoms, *self._learners()))  # type: ignore[no-untyped-call]

    def _learners(self) -> list[torch.nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def take_forward(self, bottoms: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.passes += 1
        self._wanted = [bottom.requires_grad for bottom in bottoms]
        self._shapes = [bottom.shape for bottom in bottoms]
        for blob, tensor in zip(self.bottoms, bottoms, strict=True):
            blob.write_data(tensor)
        self._tell_phase()
        self._call("_reshape_and_forward", self.bottoms, self.tops)
        return tuple(self._placed(top.read_data()) for top in self.tops)

    def take_backward(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the bottoms, and then of the parameters that learn."""
        for top, gradient in zip(self.tops, gradients, strict=True):
            top.write_diff(gradient)
        # The user's code finds the sum over iter_size so far, and may add to it or replace it.
        weights = [self.get_parameter(blob.name) for blob in self.declared]
        for own, weight in zip(self.user.blobs, weights, strict=True):
            own.write_diff(0 if weight.grad is None else weight.grad.view(own.dims))
        self._call("backward", self.tops, self._wanted, self.bottoms)
        added = {weight: torch.zeros_like(weight) for weight in self._learners()}
        for own, blob, weight in zip(self.user.blobs, self.declared, weights, strict=True):
            if weight in added and not blob.detached:
                total = self._placed(own.read_diff()).view(weight.shape)
                added[weight] += total if weight.grad is None else total - weight.grad
        of_bottoms = [
            self._placed(blob.read_diff()).view(shape) if wanted else None
            for blob, shape, wanted in zip(self.bottoms, self._shapes, self._wanted, strict=True)
        ]
        return [*of_bottoms, *added.values()]

    def backward(self, saved: SavedTensors) -> Sequence[Tensor | None]:
        self.tops[0].write_data(saved.top)
        return self.take_backward(saved.gradients)

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.placement, copy=True)


class _ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Python, *inputs: Tensor) -> tuple[Tensor, ...]:
        tops = layer.take_forward(inputs[: len(layer.bottoms)])
        ctx.layer, ctx.number = layer, layer.passes
        return tops

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        require(
            not torch.is_grad_enabled(),
            f"{ctx.layer.title}: a Python layer has no second derivative for create_graph",
        )
        require(
            ctx.number == ctx.layer.passes,
            f"{ctx.layer.title}: a Python layer remembers only its last forward pass, "
            "so take each backward pass before the next forward pass",
        )
        return None, *ctx.layer.take_backward(gradients)
