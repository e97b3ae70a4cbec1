"""`caffe.Net`."""

import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from caffelike import glog
from caffelike.api import load_graph
from caffelike.errors import InputError, did_you_mean, error_context, require
from caffelike.files import write_whole
from caffelike.formats import binary
from caffelike.formats.blobs import Array
from caffelike.formats.schema import PHASES, TRAIN, NetParameter
from caffelike.formats.wire import Chunk
from caffelike.graph.dialects import follow_model
from caffelike.graph.model import Step
from caffelike.layers.arrays import BlobVec
from caffelike.layers.exclusive import exclusive
from caffelike.layers.python import Python
from caffelike.layers.sources import MemoryData
from caffelike.layers.user_code import UserCodeError
from caffelike.net import module, weights
from caffelike.pycaffe import process
from caffelike.pycaffe.early import EarlyMethods
from caffelike.pycaffe.passes import Passes
from caffelike.pycaffe.process import FileName

Arrays = dict[str, Array]


class UnknownLayerError(InputError, ValueError):
    """Scripts catch pycaffe's as a ValueError."""


class SetOnce:
    """Some attributes are properties without a setter in pycaffe. A script may add others."""

    _read_only: ClassVar[Collection[str]]

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._read_only and name in vars(self):
            raise AttributeError(f"{type(self).__name__}.{name} cannot be replaced")
        super().__setattr__(name, value)


@dataclass(eq=False, frozen=True)
class BuiltInLayer:
    type: str
    blobs: BlobVec


@contextmanager
def users_own_errors() -> Iterator[None]:
    """What a Python layer raises while a net is made reaches the script as it is."""
    try:
        yield
    except UserCodeError as error:
        error.original.add_note(f"(in {error.place})")
        raise error.original from error.original.__cause__


class Net(SetOnce, EarlyMethods):
    """Net(file, phase, level=0, stages=None, weights=None), or Net(file, weights, phase)."""

    _read_only = (
        "blobs", "blob_loss_weights", "inputs", "outputs", "layers", "layer_dict", "params",
        "top_names", "bottom_names", "_blobs", "_blob_loss_weights", "_inputs", "_outputs",
    )  # fmt: skip
    _follows_phase = False

    def __init__(self, network_file: FileName, *arguments: Any, **named: Any) -> None:
        if arguments and isinstance(arguments[0], str | bytes | os.PathLike):
            named, arguments = {"weights": arguments[0], **named}, arguments[1:]
        if not arguments and "phase" not in named:
            self._follows_phase, named["phase"] = True, process.state.phase
        self._load(network_file, *arguments, **named)

    def _load(
        self,
        network_file: FileName,
        phase: int,
        level: int = 0,
        stages: Iterable[str] | None = None,
        weights: FileName | None = None,
    ) -> None:
        state, phases = process.state, {number: name for name, number in PHASES.items()}
        require(phase in phases, f"the phase is caffe.TRAIN or caffe.TEST, not {phase!r}")
        source = state.find(network_file)
        with users_own_errors():
            graph = load_graph(source, phases[phase], level, stages or (), state.paths.mapping)
        if graph.debug_info:
            glog.warn(f"{source}: debug_info is not supported in a script, and logs nothing")
        self._wrap(module.Net(graph, state.randomness, state.device))
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def around(cls, net: module.Net) -> "Net":
        wrapper = cls.__new__(cls)
        wrapper._wrap(net)
        return wrapper

    def _wrap(self, net: module.Net) -> None:
        self.passes = passes = Passes(net)
        self._steps = steps = net.graph.steps
        tops = [top for step in steps for top in step.tops]
        self.blobs = OrderedDict((top.name, passes.blobs[top]) for top in tops)
        self.blob_loss_weights = OrderedDict((top.name, float(top.loss_weight)) for top in tops)
        self.inputs, self.outputs = list(net.input_names), list(net.output_names)
        # Tuples, where pycaffe's net would take up an assignment and ours cannot.
        self.layers = tuple(map(self._layer, steps))
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params = OrderedDict(
            (step.name, blobs) for step in steps if (blobs := passes.weights.of_step[step])
        )
        self.top_names = OrderedDict((step.name, [top.name for top in step.tops]) for step in steps)
        self.bottom_names = OrderedDict((step.name, list(step.spec.bottom)) for step in steps)
        # Not public in pycaffe, but much used.
        self._blobs = tuple(self.blobs.values())
        self._blob_loss_weights = tuple(self.blob_loss_weights.values())
        self._inputs, self._outputs = self._ids(self.inputs), self._ids(self.outputs)

    @property
    def _layer_names(self) -> list[str]:
        return [step.name for step in self._steps]

    @property
    def _blob_names(self) -> list[str]:
        return list(dict.fromkeys(top.name for step in self._steps for top in step.tops))

    def _layer(self, step: Step) -> Any:
        if isinstance(step.layer, Python):
            return step.layer.user
        return BuiltInLayer(step.spec.type, self.passes.weights.of_step[step])

    def _ids(self, names: Iterable[str]) -> list[int]:
        return [self._blob_names.index(name) for name in names]

    def _top_ids(self, layer: int) -> list[int]:
        return self._ids(top.name for top in self._steps[layer].tops)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._ids(self._steps[layer].spec.bottom)

    def _number(self, layer: str) -> int:
        if layer not in self._layer_names:
            hint = did_you_mean(str(layer), self._layer_names)
            raise UnknownLayerError(f"{layer!r} is not a layer of the net{hint}")
        return self._layer_names.index(layer)

    def follow_mode(self) -> None:
        """A script may choose between the CPU and the GPU after it has made the net."""
        if self.passes.net.placement.device.type != process.state.device.type:
            self.passes.move(process.state.device)
        if self._follows_phase and self.passes.net.training != (process.state.phase == TRAIN):
            self.passes.weights.touch()
            self.passes.net.train(process.state.phase == TRAIN)

    @exclusive()
    def reshape(self) -> None:
        self.follow_mode()
        self.passes.reshape()

    @exclusive()
    def _forward(self, start: int, end: int) -> float:
        self.follow_mode()
        loss = self.passes.forward(start, end)
        self.passes.verify()
        return loss.item()

    @exclusive()
    def _backward(self, start: int, end: int) -> None:
        self.follow_mode()
        self.passes.backward(start, end)

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: Array,
    ) -> Arrays:
        """Return views of the outputs, or of the tops of `end`, and of `blobs`."""
        first = 0 if start is None else self._number(start)
        last = len(self.layers) - 1 if end is None else self._number(end)
        self._fill("data", inputs, self.inputs, "inputs")
        self._forward(first, last)
        names = self.outputs if end is None else self.top_names[end]
        return {name: self.blobs[name].data for name in (*names, *(blobs or ()))}

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: Array,
    ) -> Arrays:
        """Return views of the diffs of the inputs, or of the bottoms of `end`, and of `diffs`."""
        last = len(self.layers) - 1 if start is None else self._number(start)
        first = 0 if end is None else self._number(end)
        self._fill("diff", outputs, self.outputs, "outputs")
        self._backward(last, first)
        names = self.inputs if end is None else self.bottom_names[end]
        return {name: self.blobs[name].diff for name in (*names, *(diffs or ()))}

    def _fill(self, part: str, arrays: Arrays, needed: list[str], role: str) -> None:
        require(
            not arrays or arrays.keys() == set(needed),
            f"the net's {role} are {needed}, so give all of them or none, not {list(arrays)}",
        )
        for name, values in arrays.items():
            blob = self.blobs[name]
            require(
                np.shape(values)[:1] == blob.dims[:1],
                f"{name!r} is {np.shape(values)}, which is not a batch of {blob.dims}; "
                "reshape the blob first",
            )
            getattr(blob, part)[...] = values

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: Array) -> Arrays:
        """Run any number of items, a batch at a time."""
        results = [_copied(self.forward(blobs, **batch)) for batch in self._batch(inputs)]
        return self._joined(results, inputs)

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **given: Array
    ) -> tuple[Arrays, Arrays]:
        """`given` holds the data of inputs, and the diffs of outputs."""
        results, gradients = [], []
        for batch in self._batch(given):
            inputs, outputs = (
                {name: batch[name] for name in names if name in batch}
                for names in (self.inputs, self.outputs)
            )
            results.append(_copied(self.forward(blobs, None, None, **inputs)))
            gradients.append(_copied(self.backward(diffs, None, None, **outputs)))
        return self._joined(results, given), self._joined(gradients, given)

    def _batch(self, arrays: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
        """The last batch is filled up with zeros. Without arrays, data layers give one batch."""
        size = self._blobs[0].dims[0]
        for start in range(0, _item_count(arrays) if arrays else size, size):
            parts = {
                name: np.asarray(items[start : start + size]) for name, items in arrays.items()
            }
            yield {
                name: np.pad(part, [(0, size - len(part))] + [(0, 0)] * (part.ndim - 1))
                for name, part in parts.items()
            }

    def _joined(self, batches: list[Arrays], given: Arrays) -> Arrays:
        require(batches, "there are no items to run")
        size = self._blobs[0].dims[0]
        joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return {
            name: values[: _item_count(given)]
            if given and len(values) == size * len(batches)
            else values
            for name, values in joined.items()
        }

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        first = self._steps[0].layer
        if not isinstance(first, MemoryData):
            raise InputError("set_input_arrays needs a net whose first layer is a MemoryData")
        first.feed(*(np.ascontiguousarray(array, np.float32) for array in (data, labels)))

    _set_input_arrays = set_input_arrays

    @exclusive()
    def clear_param_diffs(self) -> None:
        self.passes.weights.clear_diffs()

    @exclusive()
    def share_with(self, other: "Net") -> None:
        self.follow_mode()
        other.follow_mode()
        for name in self.passes.weights.share_with(other.passes.weights):
            glog.say("net.cpp:676", f"Ignoring source layer {name}")

    @exclusive()
    def copy_from(self, filename: FileName) -> None:
        """Unlike the commands, this takes a model that fits few of the layers, or none."""
        path, graph = process.state.find(filename), self.passes.graph
        model = binary.read_model(path)
        with error_context(path), self.passes.weights.in_use():
            transfer = weights.Transfer(model, graph)
            for step in transfer.steps:
                with error_context(step.place):
                    self.passes.weights.require_sizes(step)
            follow_model([graph], path)
            self.passes.weights.touch()
            transfer.apply()
        if missing := weights.unloaded(graph, transfer.steps):
            glog.warn(f"{path} has no weights for these layers: {missing}")

    load_hdf5 = copy_from

    @exclusive()
    def save(self, filename: FileName) -> None:
        self.passes.weights.push()
        chunks = weights.model_chunks(self.passes.graph)
        _write(filename, self._with_new_shapes(chunks) if self.has_new_shapes() else chunks)

    @exclusive()
    def save_hdf5(self, filename: FileName) -> None:
        require(not self.has_new_shapes(), "save_hdf5 cannot store reshaped params; use save")
        self.passes.weights.push()
        _write(filename, weights.model_chunks(self.passes.graph, as_hdf5=True))

    def has_new_shapes(self) -> bool:
        """Pruning scripts reshape params, to save them for a net with other sizes."""
        return any(
            [blob.dims for blob in layer.blobs] != [blob.shape for blob in step.layer.declared]
            for layer, step in zip(self.layers, self._steps, strict=True)
        )

    def _with_new_shapes(self, chunks: Iterable[Chunk]) -> Iterable[Chunk]:
        model = NetParameter.FromString(b"".join(chunks))
        for stored in model.layer:
            stored.ClearField("blobs")
        arrays = ([(blob.data, None) for blob in layer.blobs] for layer in self.layers)
        return binary.model_chunks(model.name, zip(model.layer, arrays, strict=True))  # type: ignore[arg-type]

    def before_forward(self, callback: Callable[[int], object]) -> None:
        self.passes.callbacks["before_forward"].append(callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        self.passes.callbacks["after_forward"].append(callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        self.passes.callbacks["before_backward"].append(callback)

    def after_backward(self, callback: Callable[[int], object]) -> None:
        self.passes.callbacks["after_backward"].append(callback)


def _copied(views: Arrays) -> Arrays:
    return {name: np.array(view, ndmin=1) for name, view in views.items()}


def _item_count(arrays: Mapping[str, Array]) -> int:
    counts = {name: len(items) for name, items in arrays.items()}
    require(len(set(counts.values())) == 1, f"the numbers of items differ: {counts}")
    return max(counts.values())


def _write(filename: FileName, chunks: Iterable[Chunk]) -> None:
    state = process.state
    path = state.paths.output(os.fsdecode(filename))
    write_whole({path: chunks}, overwrite=state.overwrite)
