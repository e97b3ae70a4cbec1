"""`caffe.Net`."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np

from caffelike import glog
from caffelike.api import load_graph
from caffelike.errors import InputError, error_context, require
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
from caffelike.pycaffe.methods import NetMethods
from caffelike.pycaffe.nccl import NCCL
from caffelike.pycaffe.passes import Passes
from caffelike.pycaffe.process import FileName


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


class Net(NetMethods):
    """Net(file, phase, level=0, stages=None, weights=None), or Net(file, weights, phase)."""

    _follows_phase = False

    # Until 2015 these were methods.
    set_mode_cpu = staticmethod(process.set_mode_cpu)
    set_mode_gpu = staticmethod(process.set_mode_gpu)
    set_device = staticmethod(process.set_device)
    set_phase_train = staticmethod(process.set_phase_train)
    set_phase_test = staticmethod(process.set_phase_test)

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

    def _find(self, name: FileName) -> str:
        return process.state.find(name)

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

    def memory_data(self) -> MemoryData:
        first = self._steps[0].layer
        if not isinstance(first, MemoryData):
            raise InputError("set_input_arrays needs a net whose first layer is a MemoryData")
        return first

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        self.memory_data().feed(
            *(np.ascontiguousarray(each, np.float32) for each in (data, labels))
        )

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

    def _add_callback(self, moment: str, callback: Callable[[int], object] | NCCL) -> None:
        """NCCL averages the diffs of all layers at once, when the solver calls it."""
        if not isinstance(callback, NCCL):
            self.passes.callbacks[moment].append(callback)

    before_forward = partialmethod(_add_callback, "before_forward")
    after_forward = partialmethod(_add_callback, "after_forward")
    before_backward = partialmethod(_add_callback, "before_backward")
    after_backward = partialmethod(_add_callback, "after_backward")


def _write(filename: FileName, chunks: Iterable[Chunk]) -> None:
    state = process.state
    path = state.paths.output(os.fsdecode(filename))
    write_whole({path: chunks}, overwrite=state.overwrite)
