"""The graph as a torch.nn.Module."""

import keyword
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from inspect import Parameter, Signature
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from caffelike import hooks
from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.files import write_whole
from caffelike.formats import prototxt
from caffelike.formats.metadata import with_metadata
from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.op import is_tracing
from caffelike.names import Names
from caffelike.net import weights
from caffelike.net.edits import Edits
from caffelike.net.fusions import find_fusions
from caffelike.net.interpreter import Interpreter, Outputs, Repeated
from caffelike.net.segments import Segment
from caffelike.net.tracing import Symbolic, Traced
from caffelike.randomness.generators import Randomness, is_in_backward
from caffelike.runtime import true_float32


class _FixedParts(nn.Module):
    """Refuses a new module or parameter, which no step would ever run."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._admit(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._admit(name, module)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._admit(name, param)
        super().register_parameter(name, param)

    def _admit(self, name: str, part: nn.Module | nn.Parameter | None) -> None:
        raise NotImplementedError


class Layers(_FixedParts, nn.ModuleDict):
    """A net's modules. The user may replace each of them."""

    # It is None while the net is being built.
    _names: frozenset[str] | None = None

    def fix_names(self) -> None:
        self._names = frozenset(self)

    def _admit(self, name: str, part: nn.Module | nn.Parameter | None) -> None:
        if self._names is not None:
            _require_known([name], self._names, "a layer")
            require(not isinstance(part, Tensor), f"layer {name!r} must be a module")


class Net(_FixedParts):
    """A Caffe net. Its layers are submodules of `layers`, under their own names."""

    # An empty tensor that moves with the module.
    placement: Tensor

    def __init__(
        self,
        graph: Graph,
        randomness: Randomness,
        device: torch.device,
        model: str | None = None,
        fills: bool = True,
    ) -> None:
        """With a `model`, only the blobs that it lacks are filled, so the draws are not Caffe's."""
        super().__init__()
        self.graph = graph
        self.register_buffer("placement", torch.empty(0, device=device), persistent=False)
        self.layers = Layers()
        weights.initialise(graph, self.layers, randomness, device, fills and model is None)
        self.layers.fix_names()
        for hook in hooks.AFTER_NET_IS_BUILT:
            hook([step.layer for step in graph.steps])
        self.train(graph.is_train)
        self.fusions = find_fusions(graph)
        self.segments = [Segment(graph, graph.steps, None)]
        self._blob_names = {top.name for step in graph.steps for top in step.tops}
        self._source_names = {
            top.name for step in graph.steps if not step.bottoms for top in step.tops
        }
        base: type = type(self)
        self.__class__ = _class_taking(base, tuple(self.input_names))
        if model is not None:
            weights.fill_unloaded(graph, weights.load([graph], [model]), randomness)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_net, (type(self).__base__, tuple(self.input_names)), vars(self)

    def _admit(self, name: str, part: nn.Module | nn.Parameter | None) -> None:
        if name == "layers" and self._modules.get(name, part) is part:
            return
        if name in self.layers:
            raise InputError(f"the net would never run net.{name}; assign net.layers[{name!r}]")
        raise InputError(
            f"the net would never run a new net.{name}; replace one of net.layers, "
            "or put both the net and the new part into a module of your own"
        )

    def _replicate_for_data_parallel(self) -> Self:
        """A replica's steps would still run the modules of the original."""
        raise InputError("nn.DataParallel cannot copy a net; use DistributedDataParallel")

    def train(self, mode: bool = True) -> Self:
        """The net's definition holds some layers in one mode."""
        super().train(mode)
        for step in self.graph.steps:
            pinned = step.layer.pinned_mode if step.layer.has_modes else None
            if pinned is not None and not step.is_replaced:
                step.module.train(pinned)
        return self

    @property
    def input_names(self) -> list[str]:
        return [value.name for value in self.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.graph.outputs]

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Outputs:
        """Run the net. Input blobs are given in order or by name; data layers' tops by name."""
        return self._forward(inputs, named)

    def _forward(self, inputs: Sequence[Tensor], named: Mapping[str, Tensor]) -> Outputs:
        names = self.input_names
        if isinstance(inputs, fx.Proxy):
            given = {name: inputs[index] for index, name in enumerate(names)}
            return self._trace(Symbolic(self.graph, given, inputs.tracer))
        if len(inputs) > len(names):
            raise InputError(f"the net takes the inputs {names}, but got {len(inputs)}")
        given = {**dict(zip(names, inputs, strict=False)), **named}
        if not is_tracing():
            return self.inspect(given)
        self._require_inputs(given)
        return self._trace(Traced(self.graph, given))

    def _trace(self, interpreter: Interpreter) -> Outputs:
        interpreter.run(self.graph.steps)
        return interpreter.outputs(self.placement)

    def _require_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        for name in self.input_names:
            require(name in inputs, f"input {name!r} is missing")

    def inspect(self, inputs: Mapping[str, Tensor], blobs: Collection[str] = ()) -> Outputs:
        """Run the net, and return `blobs` too, each as the pass leaves it."""
        self._require_inputs(inputs)
        with true_float32():
            outputs = self.run(inputs, blobs, kind=Repeated if is_in_backward() else Interpreter)
        self.verify()
        outputs.update({name: tensor.contiguous() for name, tensor in outputs.items()})
        return outputs

    def learn(self, inputs: Mapping[str, Tensor], *, bfloat16: bool = False) -> Outputs:
        """A forward and a backward pass, which adds to the parameters' `grad`."""
        outputs = self.run(inputs, bfloat16=bfloat16)
        if outputs.loss.requires_grad:
            outputs.loss.backward()
        return outputs

    def run(
        self,
        inputs: Mapping[str, Tensor],
        blobs: Collection[str] = (),
        *,
        bfloat16: bool = False,
        kind: type[Interpreter] = Interpreter,
    ) -> Outputs:
        """A forward pass that reads nothing back from the device. `verify` completes it."""
        _require_known(inputs, self._source_names, "an input")
        _require_known(blobs, self._blob_names, "a blob")
        kept: dict[Value, Tensor] = {}

        def keep(step: Step, tops: list[Tensor]) -> None:
            kept.update((v, top) for v, top in zip(step.tops, tops, strict=True) if v.name in blobs)

        fusions = {} if blobs or self.is_customised else self.fusions
        interpreter = kind(self.graph, inputs, keep if blobs else None, fusions, bfloat16)
        for segment in self.segments:
            kept |= segment.run_in(interpreter, blobs)
        return interpreter.outputs(self.placement, kept)

    @property
    def is_customised(self) -> bool:
        """Whether the user has edited or hooked a module, which a fusion would pass by."""
        steps = self.graph.steps
        return has_hooks(self) or any(step.is_edited or has_hooks(step.module) for step in steps)

    def run_source(self, step: Step) -> list[Tensor]:
        """A data layer's next tops, without hooks and the checks that only bottoms need."""
        try:
            return list(step.module.forward())
        except InputError as error:
            raise InputError(f"{step.place}: {error}") from None

    def verify(self) -> None:
        """Raise for errors, such as labels out of range, that passes have met since last time."""
        for step in self.graph.steps:
            if step.guard.extremes:
                with error_context(step.place):
                    step.guard.verify()

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Copy in the layers of a model or a saved state_dict whose names match."""
        for segment in self.segments:
            segment.reset()
        weights.load([self.graph], [os.fspath(path)])

    def save_weights(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a .caffemodel, .h5, .npz or .safetensors. A file in the way becomes a backup."""
        chunks = weights.file_chunks(Edits(self.graph).whole(), os.fspath(path))
        chunks = with_metadata(chunks, self._metadata(), os.fspath(path))
        write_whole({os.fspath(path): chunks}, overwrite=overwrite)

    def save_prototxt(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the net's whole definition, with the layers as they are now."""
        text = prototxt.render(Edits(self.graph).definition().net)
        write_whole({os.fspath(path): [text.encode(errors="surrogateescape")]}, overwrite=overwrite)

    def _metadata(self) -> Mapping[str, str]:
        """What `save_weights` records beside the weights."""
        return {}


@cache
def _class_taking(base: type, names: tuple[str, ...]) -> type[Net]:
    """torch.export and the ONNX exporter learn the inputs from the signature of `forward`."""

    def forward(self: Net, /, *inputs: Tensor, **named: Tensor) -> Outputs:
        return self._forward(inputs, named)

    taken = Names(["self", "named", *keyword.kwlist])
    words = [taken.claim(name if name.isidentifier() else "input") for name in names]
    parameters = [
        Parameter("self", Parameter.POSITIONAL_ONLY),
        *(Parameter(word, Parameter.POSITIONAL_OR_KEYWORD, default=None) for word in words),
        Parameter("named", Parameter.VAR_KEYWORD),
    ]
    vars(forward)["__signature__"] = Signature(parameters)
    return type("Net", (base,), {"forward": forward})


def _blank_net(base: type, names: tuple[str, ...]) -> Net:
    return object.__new__(_class_taking(base, names))


def _require_known(names: Collection[str], known: Collection[str], role: str) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{name!r} is not {role} of the net{did_you_mean(name, known)}")


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
        or nn.modules.module._global_backward_hooks
        or nn.modules.module._global_backward_pre_hooks
    )
