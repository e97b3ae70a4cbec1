"""A torch.nn.Module of the user's as a layer type."""

import ast
import inspect
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, ClassVar, Self, TypeVar, overload

import torch
from torch import Tensor, nn

from caffelike.errors import InputError, require
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import LayerState
from caffelike.layers.base import LAYER_TYPES, Blob
from caffelike.layers.foreign import Foreign
from caffelike.layers.op import is_tracing
from caffelike.layers.user_code import user_code
from caffelike.randomness.generators import Randomness

ModuleType = TypeVar("ModuleType", bound=type[nn.Module])


@overload
def register_layer(name: ModuleType, /) -> ModuleType: ...
@overload
def register_layer(
    name: str | None = None, *, loss: bool = False
) -> Callable[[ModuleType], ModuleType]: ...
def register_layer(name: Any = None, *, loss: bool = False) -> Any:
    """Let nets use a torch.nn.Module as the layer type `name`, by default that of its class.

    With `loss`, its first top counts towards the loss unless the net gives another loss_weight.
    """
    if not isinstance(name, str | None):
        return register_layer()(name)

    def add(module_type: ModuleType) -> ModuleType:
        require(
            isinstance(module_type, type) and issubclass(module_type, nn.Module),
            f"register_layer takes a subclass of torch.nn.Module, not {module_type!r}",
        )
        kind = name or module_type.__name__
        require(
            issubclass(LAYER_TYPES.get(kind, Plugin), Plugin),
            f"the layer type {kind!r} is built in; register yours under another name",
        )
        LAYER_TYPES[kind] = _plugin_type(kind, module_type, loss)
        return module_type

    return add


def _plugin_type(kind: str, module_type: type[nn.Module], loss: bool) -> type["Plugin"]:
    # A file that --plugin runs is among the modules only while it runs.
    file = getattr(sys.modules.get(module_type.__module__), "__file__", None)
    facts = {"module_type": module_type, "is_loss": loss, "source_file": file}
    return type(kind, (Plugin,), facts)


def _blank_plugin(kind: str, module_type: type[nn.Module], loss: bool) -> "Plugin":
    return object.__new__(_plugin_type(kind, module_type, loss))


class Plugin(Foreign):
    """The net owns the weights, so that they are shared and stored as any layer's are."""

    module_type: ClassVar[type[nn.Module]]
    source_file: ClassVar[str | None]
    has_modes = is_traceable = True
    # It may draw random numbers or keep statistics. Its gradient is always the true one.
    replayable = False
    module: nn.Module

    def configure(self) -> None:
        self._settings = _read_settings(self.param.param_str)
        self._takes = set(inspect.signature(self.module_type).parameters)
        self._top_count = len(self.spec.top) or int(self.is_loss)
        self._seed = self._passes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made by `register_layer`, so pickle cannot find it by name."""
        return _blank_plugin, (type(self).__name__, self.module_type, self.is_loss), vars(self)

    def ignored_fields(self) -> list[str]:
        return [] if "spec" in self._takes else super().ignored_fields()

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.first_shapes = bottoms
        declared = []
        for index, (name, tensor) in enumerate(self._create().items()):
            declared.append(self.unfilled(index, tensor, statistic=not tensor.requires_grad))
            if not tensor.requires_grad:
                self._freeze(index, name)
        return declared

    def _freeze(self, index: int, name: str) -> None:
        """Or the solver would decay it."""
        params = self.spec.param
        for _ in range(len(params), index + 1):
            params.add()
        require(
            not (params[index].HasField("lr_mult") and params[index].lr_mult),
            f"its {name} cannot be learned: param {index} needs lr_mult: 0",
        )
        params[index].lr_mult = 0

    def arguments(self) -> dict[str, Any]:
        offered = {"bottom_shapes": list(self.first_shapes), "spec": self.spec}
        return self._settings | {name: v for name, v in offered.items() if name in self._takes}

    def standalone(self) -> nn.Module:
        """A copy of the module that holds the blobs itself."""
        module = deepcopy(self.module)
        blobs = dict(zip(self.tensor_names, self.blobs(), strict=True))
        module.load_state_dict(blobs, strict=False)
        return module

    def _create(self) -> dict[str, Tensor]:
        """Make the module, and return the first values of its blobs."""
        with user_code(self.title), self._own_random_numbers(torch.device("cpu")):
            module = self.module_type(**self.arguments())
            with torch.no_grad():  # Lazy modules get their weights on the first call.
                result = module.eval()(*map(torch.zeros, self.first_shapes))
        self._known_shapes = {self.first_shapes: [tuple(top.shape) for top in self._tops(result)]}
        # Not as a submodule, whose parameters would count as the net's.
        vars(self)["module"] = module
        statistics = {
            name: tensor
            for name, tensor in module.named_buffers()
            if tensor.is_floating_point() and name in module.state_dict()
        }
        tensors = {**dict(module.named_parameters()), **statistics}
        self.tensor_names = list(tensors)
        return tensors

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
        self._seed = zlib.crc32(f"{randomness.seed} {self.spec.name} {self.training}".encode())
        self.fill(self._create().values())
        self.module.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """So that `to` and `double` reach the module's other tensors too."""
        self.module._apply(fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if bottoms not in self._known_shapes:
            weights = [blob.detach().clone() for blob in self.blobs()]
            with torch.no_grad():
                tops = self._run(list(map(self.placement.new_zeros, bottoms)), weights, False)
            self._known_shapes[bottoms] = [tuple(top.shape) for top in tops]
        return self._known_shapes[bottoms]

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        if not is_tracing():
            self._passes += 1
        # Copies, since the module may work in place on what other layers read too,
        # and in torch's usual layout, which `view` needs.
        copies = [bottom.clone(memory_format=torch.contiguous_format) for bottom in bottoms]
        return self._run(copies, self.blobs(), self.training)

    def _run(self, bottoms: list[Tensor], weights: list[Tensor], training: bool) -> list[Tensor]:
        tensors = dict(zip(self.tensor_names, weights, strict=True))
        module = self.module.train(training)
        if is_tracing():
            result = torch.func.functional_call(module, tensors, tuple(bottoms))
        else:
            with user_code(self.title), self._own_random_numbers(self.placement.device):
                result = torch.func.functional_call(module, tensors, tuple(bottoms))
        for weight, left in zip(weights, tensors.values(), strict=True):
            if left is not weight:  # A buffer that the module has replaced by another.
                (weight if is_tracing() else weight.data).copy_(left.detach())
        return [top.to(self.placement) for top in self._tops(result)]

    def _tops(self, result: object) -> list[Tensor]:
        several = isinstance(result, list | tuple)
        tops: list[Any] = list(result) if several else [] if result is None else [result]  # type: ignore[call-overload]
        count = self._top_count
        require(
            len(tops) == count and all(isinstance(top, Tensor) for top in tops),
            f"it has {count} tops, so {self.module_type.__name__} must return as many tensors, "
            f"not ({', '.join(type(top).__name__ for top in tops)})",
        )
        return tops

    @contextmanager
    def _own_random_numbers(self, device: torch.device) -> Iterator[None]:
        """They follow from the run's seed, and leave Caffe's stream and the caller's alone."""
        seed = zlib.crc32(b"%d" % self._passes, self._seed)
        gpus = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield

    def state(self) -> LayerState:
        return LayerState(indices=[self._passes])

    def restore(self, state: LayerState) -> None:
        require(len(state.indices) == 1, "it was of another type")
        [self._passes] = state.indices


def _read_settings(text: str) -> dict[str, Any]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            settings = parse(text.strip() or "{}")
            if isinstance(settings, dict):
                return settings
    raise InputError("python_param.param_str must be a dict of the module's arguments, as in JSON")
