"""The graph as a torch.nn.Module."""

import os
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from caffelike.errors import InputError, blame, did_you_mean, require
from caffelike.files import write_whole
from caffelike.graph.in_place import Memory
from caffelike.graph.model import Graph, Step, Value
from caffelike.net import weights
from caffelike.net.shortcuts import Shortcut
from caffelike.randomness.generators import Randomness
from caffelike.runtime import true_float32


class Outputs(dict[str, Tensor]):
    """A net's outputs by name, in Caffe's order. `loss` is the weighted sum of all losses."""

    loss: Tensor


class Net(nn.Module):
    """A Caffe net. Its layers are submodules of `layers`, under their own names."""

    # An empty tensor that moves with the module.
    placement: Tensor

    def __init__(self, graph: Graph, randomness: Randomness, device: torch.device) -> None:
        super().__init__()
        self.graph = graph
        self.register_buffer("placement", torch.empty(0, device=device), persistent=False)
        self.layers = nn.ModuleDict()
        namesakes: Counter[str] = Counter()
        for step in graph.steps:
            self.layers[_module_name(step.name, self.layers, namesakes)] = step.layer
        self.train(graph.is_train)
        weights.initialise(graph, randomness, device)
        self._blob_names = {top.name for step in graph.steps for top in step.tops}
        self._source_names = {
            top.name for step in graph.steps if not step.bottoms for top in step.tops
        }
        self._checked_shapes = {
            step: [bottom.shape for bottom in step.bottoms] for step in graph.steps
        }
        self._detached = {step: _detached_bottoms(step, graph) for step in graph.steps}

    @property
    def input_names(self) -> list[str]:
        return [value.name for value in self.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.graph.outputs]

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Outputs:
        """Run the net. Input blobs are given in order or by name; data layers' tops by name."""
        require(
            len(inputs) <= len(self.graph.inputs),
            f"the net takes the inputs {self.input_names}, but got {len(inputs)}",
        )
        return self.inspect(dict(zip(self.input_names, inputs, strict=False)) | named)

    def inspect(self, inputs: Mapping[str, Tensor], blobs: Collection[str] = ()) -> Outputs:
        """Run the net, and return `blobs` too, each as the pass leaves it."""
        for name in self.input_names:
            require(name in inputs, f"input {name!r} is missing")
        with true_float32():
            outputs = self.run(inputs, blobs)
        self.verify()
        outputs.update({name: tensor.contiguous() for name, tensor in outputs.items()})
        return outputs

    def learn(self, inputs: Mapping[str, Tensor], shortcuts: Mapping[Step, Shortcut]) -> Outputs:
        """A forward and a backward pass, which adds to the parameters' `grad`."""
        outputs = self.run(inputs, shortcuts=shortcuts)
        if outputs.loss.requires_grad:
            outputs.loss.backward()
        return outputs

    def run(
        self,
        inputs: Mapping[str, Tensor],
        blobs: Collection[str] = (),
        *,
        shortcuts: Mapping[Step, Shortcut] = {},
    ) -> Outputs:
        """A forward pass that reads nothing back from the device. `verify` completes it."""
        _require_known(inputs, self._source_names, "an input")
        _require_known(blobs, self._blob_names, "a blob")
        live: dict[Value, Tensor] = {}
        kept: dict[Value, Tensor] = {}
        loss = None
        memory = Memory(self.graph.overwrites) if self.graph.overwrites else None
        for step in self.graph.steps:
            # After splitting, a value has one reader at most, so it can be let go here.
            bottoms = [live.pop(value) for value in step.bottoms]
            tops = self.run_step(step, bottoms, inputs, memory, shortcuts.get(step))
            for value, tensor in zip(step.tops, tops, strict=True):
                live[value] = tensor
                if value.name in blobs:
                    kept[value] = tensor
                if value.loss_weight:
                    term = weighted_loss(value, tensor)
                    loss = term if loss is None else loss + term
        results = [*((value, live[value]) for value in self.graph.outputs), *kept.items()]
        outputs = Outputs(
            (value.name, memory.content(value, tensor) if memory else tensor)
            for value, tensor in results
        )
        outputs.loss = self.placement.new_zeros(()) if loss is None else loss
        return outputs

    def run_step(
        self,
        step: Step,
        bottoms: list[Tensor],
        inputs: Mapping[str, Tensor],
        memory: Memory | None,
        shortcut: Shortcut | None = None,
    ) -> list[Tensor]:
        given = [] if bottoms else [inputs.get(top.name) for top in step.tops]
        if given and all(tensor is not None for tensor in given):
            return [inputs[top.name] for top in step.tops]
        for index in self._detached[step]:
            bottoms[index] = bottoms[index].detach()
        try:
            shapes = [tuple(bottom.shape) for bottom in bottoms]
            if shapes != self._checked_shapes[step]:
                self._checked_shapes[step] = []
                step.layer.top_shapes(*shapes)
                self._checked_shapes[step] = shapes
            if shortcut:
                tops = shortcut(bottoms)
            else:
                tops = memory.run(step, bottoms) if memory else step.layer.run(bottoms)
        except InputError as error:
            raise InputError(f"{step.place}: {error}") from None
        for index, tensor in enumerate(given):
            if tensor is not None:
                tops[index] = tensor
        return tops

    def run_source(self, step: Step) -> list[Tensor]:
        """`run_step` for a data layer, without hooks and the checks that only bottoms need."""
        try:
            return list(step.layer.forward())
        except InputError as error:
            raise InputError(f"{step.place}: {error}") from None

    def verify(self) -> None:
        """Raise for faults, such as labels out of range, that passes have met since last time."""
        for step in self.graph.steps:
            with blame(step.place):
                step.layer.verify()

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Copy in the layers of a .caffemodel whose names match."""
        weights.load([self.graph], [os.fspath(path)])

    def save_weights(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a .caffemodel, or HDF5 for .h5. A file in the way becomes a numbered backup."""
        chunks = weights.model_chunks(self.graph, as_hdf5=os.fspath(path).endswith(".h5"))
        write_whole({os.fspath(path): chunks}, overwrite=overwrite)


def weighted_loss(value: Value, tensor: Tensor) -> Tensor:
    total = tensor.sum() if tensor.ndim else tensor
    return total if value.loss_weight == 1 else total * value.loss_weight


def _require_known(names: Collection[str], known: set[str], role: str) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{name!r} is not {role} of the net{did_you_mean(name, known)}")


def _module_name(name: str, taken: nn.ModuleDict, namesakes: Counter[str]) -> str:
    """Caffe allows what torch does not: dots, no name, a name twice, or a method's name."""
    candidate = stem = name.replace(".", "_") or "unnamed"
    while hasattr(taken, candidate):
        namesakes[stem] += 1
        candidate = f"{stem}_{namesakes[stem] + 1}"
    return candidate


def _detached_bottoms(step: Step, graph: Graph) -> list[int]:
    """Only an explicit `propagate_down: false` cuts: a caller may add a loss of their own."""
    flags = [] if graph.force_backward else step.spec.propagate_down
    return [index for index, flag in enumerate(flags) if not flag]
