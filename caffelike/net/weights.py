"""A net's weights: filled, loaded from models, shared with a test net, and stored."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from textwrap import shorten
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from caffelike import glog
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary, blobs, named
from caffelike.formats.blobs import Array, StoredLayer, describe
from caffelike.formats.differences import differences
from caffelike.formats.kinds import kind_of
from caffelike.formats.recovery import recover_net
from caffelike.formats.schema import TEST, TRAIN, LayerParameter, copy_of
from caffelike.formats.wire import Chunk
from caffelike.graph.dialects import follow_model
from caffelike.graph.model import Graph, Parameter, Step
from caffelike.layers.base import listed
from caffelike.layers.op import Op
from caffelike.net import checkpoints
from caffelike.net.edits import Edits
from caffelike.randomness import fillers
from caffelike.randomness.generators import Randomness

STATE_DICT_FORMATS = ("torch", "safetensors")
_SHOWN = 3


def tensor_of(parameter: Parameter) -> nn.Parameter:
    owner = parameter.uses[0]
    return owner.step.parameter(owner.blob)


def entries_by_tensor(graph: Graph) -> dict[Tensor, Parameter]:
    """An edited module's parameter takes the entry of the blob whose name is part of its own."""
    entries = {id(use.blob): entry for entry in graph.parameters for use in entry.uses}
    found: dict[Tensor, Parameter] = {}
    for step in graph.steps:
        blobs = {blob.name: entries[id(blob)] for blob in step.layer.declared}
        for name, tensor in step.module.named_parameters():
            alike = (entry for role, entry in blobs.items() if role in name)
            found.setdefault(tensor, blobs.get(name) or next(alike, Parameter([])))
    order = {entry: place for place, entry in enumerate(graph.parameters)}
    return dict(sorted(found.items(), key=lambda pair: order.get(pair[1], len(order))))


def to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().float().cpu().numpy()


def assign(tensor: Tensor, values: Array) -> None:
    with warnings.catch_warnings(action="ignore"):  # That the array is read-only.
        tensor.detach().copy_(torch.from_numpy(values))


def initialise(
    graph: Graph, layers: nn.ModuleDict, randomness: Randomness, device: torch.device, fills: bool
) -> None:
    """Fill the blobs and put the modules into `layers`, in the order of Caffe's random draws."""
    entries = {id(use.blob): entry for entry in graph.parameters for use in entry.uses}
    namesakes: Counter[str] = Counter()
    for step in graph.steps:
        # Even a layer that only borrows a blob uses up the draws.
        first = [
            _first_values(step, at, randomness)
            if fills or step.spec.blobs
            else np.zeros(blob.shape, np.float32)
            for at, blob in enumerate(step.layer.declared)
        ]
        with error_context(step.place):
            key = _module_name(step.name, layers, namesakes)
            step.bind(layers, key, *_build(step, randomness, device))
            for blob, values in zip(step.layer.declared, first, strict=True):
                uses = entries[id(blob)].uses
                if uses[0].blob is blob:
                    learns = any(use.learns for use in uses)
                    tensor = nn.Parameter(torch.from_numpy(values).to(device), learns)
                else:
                    tensor = tensor_of(entries[id(blob)])
                step.set_parameter(blob, tensor)
            step.layer.start(randomness, device)


def fill_unloaded(graph: Graph, loaded: Iterable[Step], randomness: Randomness) -> None:
    for entry in _unloaded_entries(graph, loaded):
        step, blob = entry.uses[0].step, entry.uses[0].blob
        index = [id(each) for each in step.layer.declared].index(id(blob))
        assign(tensor_of(entry), _first_values(step, index, randomness))


def _first_values(step: Step, index: int, randomness: Randomness) -> Array:
    blob = step.layer.declared[index]
    with error_context(f"{step.place}: its {blob.name}"):
        if step.spec.blobs:
            return blobs.to_array(step.spec.blobs[index], blob.shape).copy()
        return fillers.fill(blob.filler, blob.shape, randomness.stream)


def _build(step: Step, randomness: Randomness, device: torch.device) -> tuple[nn.Module, Op | None]:
    layer = step.layer
    if layer.is_own_module:
        return cast(nn.Module, layer), None
    op = layer.lower(*(bottom.shape for bottom in step.bottoms))
    if not layer.declared:
        return layer.build(op, randomness).to(device), op.before
    with torch.device("meta"):  # torch's own first weights would take time, and its draws.
        return layer.build(op, randomness), op.before


def _module_name(name: str, taken: nn.ModuleDict, namesakes: Counter[str]) -> str:
    """Caffe allows what torch does not: dots, no name, a name twice, or a method's name."""
    candidate = stem = name.replace(".", "_") or "unnamed"
    while hasattr(taken, candidate):
        namesakes[stem] += 1
        candidate = f"{stem}_{namesakes[stem] + 1}"
    return candidate


def pair_layers(train: Graph, test: Graph) -> tuple[list[tuple[Step, Step]], list[str]]:
    """The layers that the two nets share, and the names of those that only the train net has."""
    pairs, unmatched = pair_by_name(train.steps, test)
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
        id(ours): source.parameter(theirs)
        for source, target in pairs
        for theirs, ours in zip(source.layer.declared, target.layer.declared, strict=True)
    }
    for parameter in test.parameters:
        # Layers found only in the test net follow those with which they share a param name.
        found = [borrowed[id(use.blob)] for use in parameter.uses if id(use.blob) in borrowed]
        for use in parameter.uses if found else []:
            use.step.set_parameter(use.blob, borrowed.get(id(use.blob), found[0]))
    return unmatched


def read(path: str, graphs: Sequence[Graph]) -> list[StoredLayer]:
    """A model, a file of arrays, or the state_dict of a `Net` like one of `graphs`."""
    with error_context(path):
        if binary.format_of(path) in STATE_DICT_FORMATS:
            state = checkpoints.read_state_dict(path)
            require(
                not checkpoints.is_ports(state),
                "this is not the state_dict of a caffelike.Net; if it is a port's, "
                "`caffelike export -o net.caffemodel` makes a model of it",
            )
            if all(key.rpartition(".")[2].isdecimal() for key in state):
                return named.to_layers({key: to_numpy(tensor) for key, tensor in state.items()})
            layers: list[StoredLayer] = []
            for graph in graphs:
                known = {layer.name for layer in layers if layer.blobs}
                layers += [x for x in checkpoints.to_layers(state, graph) if x.name not in known]
            return layers
    return binary.read_model(path)


@contextmanager
def showing_differences(path: str, graph: Graph) -> Iterator[None]:
    """Add to a misfit how the net differs from the model's own definition, if it has one."""
    try:
        yield
    except InputError as error:
        found = differences_from(path, graph)
        if not found:
            raise
        more = "; `caffelike check NET --weights MODEL` lists the rest" if found[_SHOWN:] else ""
        shown = "; ".join(shorten(line, 160, placeholder=" ...") for line in found[:_SHOWN])
        text = f"{error}. The net differs from the model's own definition: {shown}{more}"
        raise InputError(text) from None


def differences_from(path: str, graph: Graph) -> list[str] | None:
    """None if the model holds no definitions."""
    with suppress(InputError), glog.collected_warnings():
        stored = recover_net(path, TEST).net
        return list(differences([step.spec for step in graph.steps], stored.layer))
    return None


def load(graphs: Sequence[Graph], paths: Iterable[str], *, warns: bool = True) -> set[Step]:
    """Copy models into nets by layer name, later files over earlier ones. Return those layers."""
    loaded: set[Step] = set()
    edits = list(map(Edits, graphs))
    originals, graphs = graphs, [each.graph for each in edits]
    inline = {step for step in graphs[0].steps if step.spec.blobs}
    for path in paths:
        model = read(path, originals)
        with error_context(path), showing_differences(path, originals[0]):
            for each in edits:
                each.require_loadable({layer.name for layer in model if layer.blobs})
            transfers = [Transfer(model, graph) for graph in graphs]
            copied = [step for transfer in transfers for step in transfer.steps]
            require(
                copied or not any(unloaded(graph, inline) for graph in graphs),
                "none of its layers with weights has the name of one in the net",
            )
        follow_model(originals, path)
        for transfer in transfers:
            transfer.apply()
        loaded.update(copied)
        for each in edits:
            each.finish_loading()
    if warns and (missing := unloaded(graphs[0], loaded | inline)):
        glog.warn(f"No weights were loaded for these layers: {missing}")
    return loaded


class Transfer:
    """A model's weights, checked against a net, so that `apply` cannot fail half-way."""

    def __init__(self, model: Sequence[StoredLayer], graph: Graph) -> None:
        pairs, self._unmatched = pair_by_name(model, graph)
        self.steps = [target for source, target in pairs if source.blobs]
        self._copies: list[tuple[Step, Tensor, Array]] = []
        for source, target in pairs:
            copies = zip(target.blobs(), fitted_arrays(source, target, graph), strict=True)
            self._copies += [(target, tensor, x) for tensor, x in copies if x is not None]

    def apply(self) -> None:
        for name in self._unmatched:
            glog.say("net.cpp:744", f"Ignoring source layer {name}")
        for step, tensor, values in self._copies:
            assign(tensor, values)
            if not (np.isfinite(values.min()) and np.isfinite(values.max())):
                glog.warn(f"The weights loaded for layer {step.name} are not all finite")


def fitted_arrays(source: StoredLayer, target: Step, graph: Graph) -> list[Array | None]:
    """One for each blob of `target`. A model may leave out a blob that another layer owns."""
    declared = target.layer.declared
    stored = list(target.layer.arrange_stored(source.blobs))
    stored += [None] * (len(declared) - len(stored))
    count = sum(blob is not None for blob in source.blobs)
    error = f"layer {target.name!r} has {count} blobs, but needs {len(declared)}"
    require(len(stored) == len(declared), error)
    arrays: list[Array | None] = []
    for index, (blob, wanted) in enumerate(zip(stored, declared, strict=True)):
        if blob is None:
            require(id(wanted) in _borrowed(graph), error)
            arrays.append(None)
            continue
        with error_context(f"layer {target.name!r}, blob {index}"):
            require(
                blobs.fits(blob, wanted.shape),
                f"its shape is {describe(blob.shape)}, but the net needs "
                f"{describe(wanted.shape)}; rename the layer to train it from its fillers",
            )
            arrays.append(blobs.to_array(blob, wanted.shape))
    return arrays


def _borrowed(graph: Graph) -> set[int]:
    return {id(use.blob) for parameter in graph.parameters for use in parameter.uses[1:]}


def unloaded(graph: Graph, loaded: Iterable[Step]) -> str:
    """The names of the layers with a parameter that none of the `loaded` steps uses."""
    entries = _unloaded_entries(graph, loaded)
    return ", ".join(dict.fromkeys(entry.uses[0].step.name for entry in entries))


def _unloaded_entries(graph: Graph, loaded: Iterable[Step]) -> list[Parameter]:
    done = set(loaded)
    return [e for e in graph.parameters if not any(use.step in done for use in e.uses)]


def pair_by_name(sources: Iterable[Any], graph: Graph) -> tuple[list[tuple[Any, Step]], list[str]]:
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


def file_chunks(graph: Graph, path: str) -> Iterable[Chunk]:
    """In the format that `path` ends in; a .caffemodel for any other ending."""
    if path.lower().endswith(named.ENDINGS):
        layers = ((step.name, [*map(to_numpy, step.blobs())]) for step in graph.steps)
        return named.chunks(layers, path)
    return model_chunks(graph, as_hdf5=path.lower().endswith(".h5"))


def _stored_layers(
    graph: Graph, diffs: Mapping[Tensor, Tensor] | None
) -> Iterator[tuple[LayerParameter, list[binary.BlobArrays]]]:
    """Every layer, Splits included, as a .caffemodel holds it."""
    for step in graph.steps:
        layer, stored = step.layer, copy_of(step.spec)
        if not stored.HasField("phase"):
            stored.phase = TRAIN if graph.is_train else TEST
        if kind_of(layer.spec).is_loss and not stored.loss_weight:
            stored.loss_weight.extend(top.loss_weight for top in step.tops)
        del stored.blobs[:]
        arrays = []
        for blob, tensor in zip(layer.declared, step.blobs(), strict=True):
            diff = None if diffs is None else to_numpy(diffs[step.parameter(blob)])
            arrays.append((to_numpy(tensor), diff))
        yield stored, arrays
