"""A net's weights: filled, loaded from models, shared with a test net, and stored."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffelike import glog
from caffelike.errors import blame, require
from caffelike.formats import binary, blobs
from caffelike.formats.blobs import Array, StoredLayer, describe
from caffelike.formats.schema import TEST, TRAIN, LayerParameter, copy_of
from caffelike.formats.wire import Chunk
from caffelike.graph.model import Graph, Parameter, Step
from caffelike.layers.base import listed
from caffelike.randomness import fillers
from caffelike.randomness.generators import Randomness


def tensor_of(parameter: Parameter) -> nn.Parameter:
    owner = parameter.uses[0]
    return owner.step.layer.get_parameter(owner.blob.name)


def to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().float().cpu().numpy()


def assign(tensor: Tensor, values: Array) -> None:
    with warnings.catch_warnings(action="ignore"):  # That the array is read-only.
        tensor.detach().copy_(torch.from_numpy(values))


def initialise(graph: Graph, randomness: Randomness, device: torch.device) -> None:
    """Fill the blobs and start the layers in Caffe's order, which is that of the random draws."""
    owned = {id(entry.uses[0].blob): entry for entry in graph.parameters}
    for step in graph.steps:
        for index, blob in enumerate(step.layer.declared):
            with blame(f"{step.place}: its {blob.name}"):
                if step.spec.blobs:
                    values = blobs.to_array(step.spec.blobs[index], blob.shape).copy()
                else:  # Even a layer that only borrows the blob uses up the draws.
                    values = fillers.fill(blob.filler, blob.shape, randomness.stream)
            if parameter := owned.get(id(blob)):
                learns = any(use.learns for use in parameter.uses)
                _bind(parameter, nn.Parameter(torch.from_numpy(values).to(device), learns))
        with blame(step.place):
            step.layer.start(randomness, device)


def _bind(parameter: Parameter, tensor: nn.Parameter) -> None:
    for use in parameter.uses:
        use.step.layer.register_parameter(use.blob.name, tensor)


def pair_layers(train: Graph, test: Graph) -> tuple[list[tuple[Step, Step]], list[str]]:
    """The layers that the two nets share, and the names of those that only the train net has."""
    pairs, unmatched = _match(train.steps, test)
    for source, target in pairs:
        theirs, ours = ([blob.shape for blob in step.layer.declared] for step in (source, target))
        require(
            theirs == ours,
            f"{target.place}: its blobs ({listed(ours)}) differ from "
            f"the train net's ({listed(theirs)})",
        )
    return pairs, unmatched


def share(train: Graph, test: Graph) -> list[str]:
    """Make the test net use the train net's tensors. Return the train layers that it lacks."""
    pairs, unmatched = pair_layers(train, test)
    borrowed = {
        id(ours): source.layer.get_parameter(theirs.name)
        for source, target in pairs
        for theirs, ours in zip(source.layer.declared, target.layer.declared, strict=True)
    }
    for parameter in test.parameters:
        # Layers found only in the test net follow those with which they share a param name.
        found = [borrowed[id(use.blob)] for use in parameter.uses if id(use.blob) in borrowed]
        for use in parameter.uses if found else []:
            use.step.layer.register_parameter(use.blob.name, borrowed.get(id(use.blob), found[0]))
    return unmatched


def load(graphs: Sequence[Graph], paths: Iterable[str]) -> None:
    """Copy models into nets by layer name, later files over earlier ones."""
    loaded: set[Step] = set()
    for path in paths:
        model = binary.read_model(path)
        with blame(path):
            transfers = [Transfer(model, graph) for graph in graphs]
            copied = [step for transfer in transfers for step in transfer.steps]
            require(
                copied or not any(graph.parameters for graph in graphs),
                "none of its layers with weights has the name of one in the net",
            )
        for transfer in transfers:
            transfer.apply()
        loaded.update(copied)
    if missing := unloaded(graphs[0], loaded):
        glog.warn(f"No weights were loaded for these layers: {missing}")


class Transfer:
    """A model's weights, checked against a net, so that `apply` cannot fail half-way."""

    def __init__(self, model: Sequence[StoredLayer], graph: Graph) -> None:
        pairs, self._unmatched = _match(model, graph)
        self.steps = [target for source, target in pairs if source.blobs]
        self._copies: list[tuple[Step, Tensor, Array]] = []
        borrowed = _borrowed(graph)
        for source, target in pairs:
            declared, tensors = target.layer.declared, target.layer.blobs()
            stored = list(target.layer.arrange_stored(source.blobs))
            stored += [None] * (len(declared) - len(stored))
            fault = (
                f"layer {target.name!r} has {len(source.blobs)} blobs, but needs {len(declared)}"
            )
            require(len(stored) == len(declared), fault)
            for index, blob in enumerate(stored):
                if blob is None:
                    require(id(declared[index]) in borrowed, fault)
                    continue
                with blame(f"layer {target.name!r}, blob {index}"):
                    shape = declared[index].shape
                    require(
                        blobs.fits(blob, shape),
                        f"its shape is {describe(blob.shape)}, but the net needs "
                        f"{describe(shape)}; rename the layer to train it from its fillers",
                    )
                    self._copies.append((target, tensors[index], blobs.to_array(blob, shape)))

    def apply(self) -> None:
        for name in self._unmatched:
            glog.say("net.cpp:744", f"Ignoring source layer {name}")
        for step, tensor, values in self._copies:
            assign(tensor, values)
            if not (np.isfinite(values.min()) and np.isfinite(values.max())):
                glog.warn(f"The weights loaded for layer {step.name} are not all finite")


def _borrowed(graph: Graph) -> set[int]:
    return {id(use.blob) for parameter in graph.parameters for use in parameter.uses[1:]}


def unloaded(graph: Graph, loaded: Iterable[Step]) -> str:
    """The names of the layers with a parameter that none of the `loaded` steps uses."""
    done = set(loaded)
    entries = [e for e in graph.parameters if not any(use.step in done for use in e.uses)]
    return ", ".join(dict.fromkeys(entry.uses[0].step.name for entry in entries))


def _match(sources: Iterable[Any], graph: Graph) -> tuple[list[tuple[Any, Step]], list[str]]:
    """Pair layers by name. Namesakes pair off in order, where Caffe would fill only the first."""
    waiting = defaultdict(list)
    for step in graph.steps:
        waiting[step.name].append(step)
    pairs, unmatched = [], []
    for source in sources:
        if targets := waiting.get(source.name):
            pairs.append((source, targets.pop(0) if len(targets) > 1 else targets[0]))
        else:
            unmatched.append(source.name)
    return pairs, unmatched


def model_chunks(
    graph: Graph, diffs: Mapping[Tensor, Tensor] | None = None, *, as_hdf5: bool = False
) -> Iterable[Chunk]:
    layers = _stored_layers(graph, diffs)
    if not as_hdf5:
        return binary.model_chunks(graph.name, layers)
    from caffelike.formats import hdf5

    hdf5.check_layer_names([step.name for step in graph.steps])
    borrowed = _borrowed(graph)
    by_name = {
        step.name: [
            (None if id(blob) in borrowed else data, diff)
            for blob, (data, diff) in zip(step.layer.declared, arrays, strict=True)
        ]
        for step, (_, arrays) in zip(graph.steps, layers, strict=True)
    }
    return [hdf5.model_bytes(by_name)]


def _stored_layers(
    graph: Graph, diffs: Mapping[Tensor, Tensor] | None
) -> Iterator[tuple[LayerParameter, list[binary.BlobArrays]]]:
    """Every layer, Splits included, as a .caffemodel holds it."""
    for step in graph.steps:
        layer, stored = step.layer, copy_of(step.spec)
        if not stored.HasField("phase"):
            stored.phase = TRAIN if graph.is_train else TEST
        if layer.is_loss and not stored.loss_weight:
            stored.loss_weight.extend(top.loss_weight for top in step.tops)
        del stored.blobs[:]
        arrays = []
        for blob, tensor in zip(layer.declared, layer.blobs(), strict=True):
            diff = None if diffs is None else to_numpy(diffs[layer.get_parameter(blob.name)])
            arrays.append((to_numpy(tensor), diff))
        yield stored, arrays
