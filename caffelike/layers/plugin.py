"""A torch.nn.Module of the user's as a layer type."""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cache
from typing import Any, Self, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from caffelike import glog
from caffelike.errors import InputError, require
from caffelike.formats.blobs import Shape, Stored
from caffelike.formats.kinds import declare_plugin, kind_of
from caffelike.formats.schema import FillerParameter, LayerState
from caffelike.layers.base import LAYER_TYPES, Blob, Layer
from caffelike.layers.foreign import Foreign, Registered
from caffelike.layers.op import is_tracing
from caffelike.layers.plugin_data import DataPlugin
from caffelike.layers.user_code import user_code
from caffelike.randomness.generators import Randomness

UsersClass = TypeVar("UsersClass", bound=type[nn.Module] | type[Dataset[Any]])
# The graph itself makes and reads these.
_IRREPLACEABLE = ("Input", "Split", "Silence")


@cache
def _built_in_types() -> dict[str, type[Layer]]:
    """As they were before the first plug-in."""
    return dict(LAYER_TYPES)


@overload
def register_layer(name: UsersClass, /) -> UsersClass: ...
@overload
def register_layer(
    name: str | None = None, *, loss: bool | None = None, replace: bool = False
) -> Callable[[UsersClass], UsersClass]: ...
def register_layer(name: Any = None, *, loss: bool | None = None, replace: bool = False) -> Any:
    """Let nets use a torch.nn.Module or a Dataset as the layer type `name`, by default its own.

    With `loss`, its first top counts towards the loss unless the net gives another loss_weight.
    With `replace`, it takes the place of one of BVLC Caffe's types.
    """
    if not isinstance(name, str | None):
        return register_layer()(name)

    def add(users_class: UsersClass) -> UsersClass:
        base = _base_for(users_class)
        kind = name or users_class.__name__
        require(kind not in _IRREPLACEABLE, f"the layer type {kind!r} cannot be replaced")
        require(
            replace or not is_caffes_own(kind),
            f"the layer type {kind!r} is built in; register yours under another name, "
            "or with replace=True",
        )
        built_in = _built_in_types().get(kind, Layer)
        if built_in is not Layer:
            glog.note(f"The plug-in {users_class.__name__} replaces the built-in type {kind}")
        # A file that --plugin runs is among the modules only while it runs.
        file = getattr(sys.modules.get(users_class.__module__), "__file__", None)
        LAYER_TYPES[kind], Registered.classes[kind] = base, (users_class, file, built_in.blocks)
        declare_plugin(kind, is_data=base is DataPlugin, is_loss=loss)
        return users_class

    return add


def is_caffes_own(kind: str) -> bool:
    """A fork's type may be replaced freely, since other forks use its name for other things."""
    built_in = _built_in_types().get(kind)
    return built_in is not None and built_in.__module__.startswith("caffelike.layers.")


def _base_for(users_class: Any) -> type[Registered]:
    is_class = isinstance(users_class, type)
    if is_class and issubclass(users_class, nn.Module):
        return Plugin
    require(
        is_class and issubclass(users_class, Dataset) and hasattr(users_class, "__len__"),
        "register_layer takes a subclass of torch.nn.Module, or of Dataset with __len__, "
        f"not {users_class!r}",
    )
    return DataPlugin


class Plugin(Registered, Foreign):
    """The net owns the weights, so that they are shared and stored as any layer's are."""

    own_fields = r"\w+_filler"
    has_modes = is_traceable = True
    # It may draw random numbers or keep statistics. Its gradient is always the true one.
    replayable = False
    module: nn.Module

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.first_shapes = bottoms
        self._top_count = len(self.spec.top) or int(kind_of(self.spec).is_loss)
        declared, fillers = [], dict(self.fields.left)
        for index, (name, tensor) in enumerate(self._create().items()):
            blob = self.unfilled(index, tensor, statistic=not tensor.requires_grad)
            declared.append(blob)
            if (field := f"{name.rpartition('.')[2]}_filler") in fillers:
                blob.filler, blob.filler_field = _filler(field, fillers.pop(field)), field
            if not tensor.requires_grad:
                self._freeze(index, name)
        for field in fillers:
            raise InputError(
                f"{field} is not supported: {self.module_type.__name__} has neither an argument "
                f"of that name nor a blob {field.removesuffix('_filler')}"
            )
        return declared

    def arrange_stored(self, stored: Sequence[Stored | None]) -> Sequence[Stored | None]:
        """Forks pad their blobs with axes of length 1, each in its own way."""
        arranged = list(stored)
        for index, (blob, wanted) in enumerate(zip(stored, self.declared, strict=False)):
            if blob and [n for n in blob.shape if n != 1] == [n for n in wanted.shape if n != 1]:
                arranged[index] = Stored(wanted.shape, blob.values)
        return arranged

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
        return self.fields.offer(bottom_shapes=list(self.first_shapes), spec=self.spec)

    def standalone(self) -> nn.Module:
        """A copy of the module that holds the blobs itself."""
        module = deepcopy(self.module)
        blobs = dict(zip(self.tensor_names, self.blobs(), strict=True))
        module.load_state_dict(blobs, strict=False)
        return module

    def _create(self) -> dict[str, Tensor]:
        """Make the module, and return the first values of its blobs."""
        with user_code(self.title), self._own_random_numbers(torch.device("cpu"), 0):
            module: nn.Module = self.module_type(**self.arguments())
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
        self.tensor_names = list(getattr(module, "blob_order", tensors))
        require(
            sorted(self.tensor_names) == sorted(tensors),
            f"blob_order must name each of these once: {', '.join(tensors)}",
        )
        return {name: tensors[name] for name in self.tensor_names}

    def start(self, randomness: Randomness, device: torch.device) -> None:
        super().start(randomness, device)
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
            with torch.no_grad(), self._own_random_numbers(self.placement.device, self._passes):
                tops = self._run(list(map(self.placement.new_zeros, bottoms)), weights, False)
            self._known_shapes[bottoms] = [tuple(top.shape) for top in tops]
        return self._known_shapes[bottoms]

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        # Copies, since the module may work in place on what other layers read too,
        # and in torch's usual layout, which `view` needs.
        copies = [bottom.clone(memory_format=torch.contiguous_format) for bottom in bottoms]
        if is_tracing() or self.randomness.follows_torch:
            return self._run(copies, self.blobs(), self.training)
        number = self.randomness.recall(self._passes + 1)
        self._passes = max(self._passes, number)
        with self._own_random_numbers(self.placement.device, number):
            return self._run(copies, self.blobs(), self.training)

    def _run(self, bottoms: list[Tensor], weights: list[Tensor], training: bool) -> list[Tensor]:
        tensors = dict(zip(self.tensor_names, weights, strict=True))
        module = self.module.train(training)
        with nullcontext() if is_tracing() else user_code(self.title):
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
    def _own_random_numbers(self, device: torch.device, pass_number: int) -> Iterator[None]:
        """They follow from the run's seed, and leave Caffe's stream and the caller's alone."""
        seed = zlib.crc32(b"%d" % pass_number, self._seed)
        gpus = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield

    def state_in(self, module: Any) -> LayerState:
        return LayerState(indices=[self._passes, self._seed])

    def restore_in(self, module: Any, state: LayerState) -> None:
        require(len(state.indices) in (1, 2), "it was of another type")
        # A run without random_seed has picked another. The first release stored no seed.
        self._passes, self._seed = [*state.indices, self._seed][:2]


def _filler(field: str, settings: Any) -> FillerParameter:
    try:
        return FillerParameter(**settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"{field} is not one of Caffe's fillers: {error}") from None
