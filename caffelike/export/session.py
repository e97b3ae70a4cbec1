"""Some of a net's steps in onnxruntime, whose CPU kernels are the fastest for inference."""

import ctypes
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from weakref import WeakSet

import torch

from caffelike.errors import InputError
from caffelike.export.axes import Axes
from caffelike.export.plan import make_plan
from caffelike.graph.model import Graph, Step, Value
from caffelike.net.fusions import find_fusions
from caffelike.net.module import Net
from caffelike.net.segments import Tensors, find_segments

_OPSET = 13
_MOST_OF_A_PASS = 0.9
_sessions: WeakSet["OnnxSession"] = WeakSet()


def accelerate(net: Net, passes: float) -> None:
    """For a net whose weights change only through `load_weights`, and that nobody hooks.

    It will make so many `passes` of its declared size with each set of weights. It may take
    torch's threads away, so it is for commands.
    """
    segments = list(find_segments(net.graph, net.graph.steps, OnnxSession))
    for segment in segments:
        segment.plan(passes)
    taken = sum(segment.seconds() for segment in segments if segment.opener)
    if not (taken and net.placement.is_cpu):
        return
    net.segments, net.fusions = segments, {}
    # After each small operation, torch's threads would spin on the cores that the session needs.
    has_most = taken > _MOST_OF_A_PASS * sum(segment.seconds() for segment in segments)
    for segment in segments:
        segment.torch_threads = torch.get_num_threads() if has_most else 0
        # Half of a fusion would be lost in a session.
        net.fusions |= find_fusions(replace(net.graph, steps=list(segment.steps)))


class OnnxSession:
    _is_abandoned = False

    @torch.no_grad()
    def __init__(
        self, graph: Graph, steps: Sequence[Step], example: Tensors, outputs: Collection[Value]
    ) -> None:
        # Importing these takes as long as a few passes, so a short run does without.
        from caffelike.export.to_onnx.checked import absorber
        from caffelike.export.to_onnx.model import Model
        from caffelike.export.to_onnx.runtime import open_session

        self.outputs = [top for step in steps for top in step.tops if top in outputs]
        names = [value.name for value in self.outputs]
        plan = make_plan(replace(graph, steps=list(steps)), [], names, absorber(folds=True))
        plan.inputs = list(example)
        axes = Axes(plan)
        if any(x.shape[2:] != value.shape[2:] for value, x in example.items()):
            axes.free_image_size()
        model = Model(axes, _OPSET, keeps_tails=True)
        self._axes, self._shapes = axes, axes.declared
        self._inputs = {value: model.tensors[value] for value in example}
        written = dict(zip(plan.outputs, model.outputs, strict=True))
        self._names = [written[name] for name in names]
        try:
            self._session = open_session(*model.in_memory(), threads=torch.get_num_threads())
        except Exception as error:  # Their errors have no base class but this.
            raise InputError(str(error)) from None
        _sessions.add(self)

    def abandon(self) -> None:
        """In a forked child. Running or freeing the session would wait for the parent's threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._is_abandoned = True

    def __call__(self, inputs: Tensors) -> Tensors | None:
        """None for shapes that the model was not written for, and after a fork."""
        if self._is_abandoned:
            return None
        shapes = {value: tuple(x.shape) for value, x in inputs.items()}
        feed = {name: inputs[value].contiguous().numpy() for value, name in self._inputs.items()}
        try:
            if not shapes.items() <= self._shapes.items():
                self._shapes = self._axes.shapes_from(shapes)
            results = map(torch.from_numpy, self._session.run(self._names, feed))
        except Exception:  # The modules will name the layer.
            return None
        found = dict(zip(self.outputs, results, strict=True))
        return found if all(x.shape == self._shapes[v] for v, x in found.items()) else None


def _abandon_all() -> None:
    for session in _sessions:
        session.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
