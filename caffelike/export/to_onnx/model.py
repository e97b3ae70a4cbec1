"""A plan as an ONNX graph under Caffe's blob names, and that graph as files."""

import io
import os
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from caffelike import __version__
from caffelike.errors import InputError, error_context, require
from caffelike.export.axes import Axes
from caffelike.export.plan import leading_to
from caffelike.formats import wire
from caffelike.formats.blobs import Array
from caffelike.graph.model import Step, Value
from caffelike.layers.onnx_writer import FLOAT, UNNAMED, Dims, Wire, Writer
from caffelike.layers.plugin import Plugin
from caffelike.names import Names

# Protobuf's limit is 2 GiB, less room for the nodes.
MOST_INLINE_BYTES = 2**31 - 2**26
_LEAST_EXTERNAL_BYTES = 1024
_Chunks = list[wire.Chunk]


class Model:
    def __init__(
        self, axes: Axes, opset: int, *, whole_sequences: bool = False, keeps_tails: bool = False
    ) -> None:
        self.axes, self.plan = axes, axes.plan
        blobs = {top.name for step in self.plan.graph.steps for top in step.tops}
        self._names = Names({"", *blobs})
        self._writer = Writer(opset, self._names, whole_sequences=whole_sequences)
        self._writer.keeps_tails = keeps_tails
        self.tensors = {v: v.name or self._names.claim("blob") for v in self.plan.inputs}
        # By a detector's top: what goes into its suppression.
        self.candidates: dict[Value, dict[str, Wire]] = {}
        self._translate()
        self.outputs = self._name_tensors()
        self._end_at({name: axes.dims(value) for name, value in self.outputs.items()})

    def leave_out_suppression(self) -> None:
        """A detector's candidates take the place of its top among the outputs."""
        ends = {}
        for name, value in self.outputs.items():
            if value not in self.candidates:
                ends[name] = self._ends[name]
            for role, part in self.candidates.get(value, {}).items():
                ends[end := self._names.claim(f"{name}_{role}")] = part.dims
                self._rename({part.name: end})
        self._end_at(ends)

    def _end_at(self, ends: dict[str, Dims]) -> None:
        """Keep only what these outputs need."""
        self._ends = ends
        self._nodes = leading_to(self._writer.nodes, ends, lambda x: x.input, lambda x: x.output)
        read = {name for node in self._nodes for name in node.input}
        self._constants = {n: array for n, array in self._writer.constants.items() if n in read}
        written = {name for node in self._nodes for name in node.output}
        self.inner = {value: name for value, name in self.tensors.items() if name in written}

    @property
    def is_too_large(self) -> bool:
        return sum(array.nbytes for array in self._constants.values()) > MOST_INLINE_BYTES

    def _translate(self) -> None:
        g = self._writer
        for operation in self.plan.operations:
            step = operation.step
            g.begin(step.name, step.blobs(), _channel_map(operation.absorbed))
            bottoms = [
                Wire(g, self.tensors[v], self.axes.dims(v), v.shape) for v in operation.bottoms
            ]
            tops: Wire | list[Wire]
            with error_context(step.place):
                if operation.rereads:
                    tops = g.reshape(bottoms[0], g.lengths(bottoms[1]))
                elif isinstance(step.layer, Plugin):
                    tops = _write_plugin(g, step.layer, bottoms)
                elif step.layer.onnx:
                    tops = step.layer.onnx(g, *bottoms)
            names = [top.name for top in ([tops] if isinstance(tops, Wire) else tops)]
            self.tensors.update(zip(operation.tops, names, strict=True))
            if g.candidates:
                self.candidates[operation.tops[0]] = g.candidates

    def _name_tensors(self) -> dict[str, Value]:
        """A blob's name goes to its last value, unless it is an input. Return the outputs."""
        g, outputs = self._writer, {}
        renamed = {self.tensors[value]: self.tensors[value] for value in self.plan.inputs}
        for name, value in self.plan.outputs.items():
            g.begin(name)
            tensor = self.tensors[value]
            if not name or name in renamed.values():
                name = self._names.claim(f"{name}_out")
            renamed[g.op("Identity", Wire(g, tensor)).name if tensor in renamed else tensor] = name
            outputs[name] = value
        taken = {"", *renamed.values()}
        for value, tensor in reversed(self.tensors.items()):
            if tensor not in renamed and value.name not in taken:
                renamed[tensor] = value.name
                taken.add(value.name)
        self._rename(renamed)
        return outputs

    def _rename(self, renamed: Mapping[str, str]) -> None:
        for node in self._writer.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        self.tensors = {value: renamed.get(name, name) for value, name in self.tensors.items()}

    def files(self, path: str, metadata: Mapping[str, str], external: bool) -> dict[str, _Chunks]:
        """With `external`, the weights go to `path` + ".data"."""
        location = os.path.basename(path) + ".data" if external else ""
        chunks, arrays = self._encode(location, metadata)
        weights: _Chunks = [
            x for array in arrays.values() for x in (array.data, bytes(_gap(array)))
        ]
        return ({path + ".data": weights[:-1]} if external else {}) | {path: chunks}

    def in_memory(self) -> tuple[bytes, dict[str, Array]]:
        """The model, and its external weights."""
        chunks, arrays = self._encode("memory", {})
        return b"".join(chunks), arrays

    def _encode(self, location: str, record: Mapping[str, str]) -> tuple[_Chunks, dict[str, Array]]:
        """Given a `location`, the model refers to its larger constants there, and lacks them."""
        graph = helper.make_graph(
            [
                helper.make_node(n.kind, n.input, n.output, n.name, **n.attributes)
                for n in self._nodes
            ],
            self.plan.graph.name or "net",
            [_declared(self.tensors[v], self.axes.dims(v)) for v in self.plan.inputs],
            [_declared(name, dims) for name, dims in self._ends.items()],
        )
        opsets = [helper.make_opsetid("", self._writer.opset)]
        model = onnx.ModelProto(
            producer_name="caffelike", producer_version=__version__, opset_import=opsets
        )
        model.ir_version = helper.find_min_ir_version_for(opsets)
        helper.set_model_props(model, dict(record))
        # The weights stay out of the messages, where they would be copied three times.
        content, external, offset = _Chunks([graph.SerializeToString()]), {}, 0
        for name, array in self._constants.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor, raw = onnx.TensorProto(name=name, dims=array.shape, data_type=kind), []
            if not location or array.nbytes < _LEAST_EXTERNAL_BYTES:
                raw = wire.delimited(tensor, "raw_data", [array.ravel().view(np.uint8).data])
            else:
                tensor.data_location, external[name] = tensor.EXTERNAL, np.ascontiguousarray(array)
                place = {"location": location, "offset": offset, "length": array.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                offset += array.nbytes + _gap(array)
            content += wire.delimited(graph, "initializer", [tensor.SerializeToString(), *raw])
        return [model.SerializeToString(), *wire.delimited(model, "graph", content)], external


def _gap(array: Array) -> int:
    """The bytes after it, so that a runtime can map the weights into memory on any system."""
    return -array.nbytes % 2**16


def _channel_map(steps: Sequence[Step]) -> tuple[Tensor, Tensor] | None:
    """The factor and the shift that these layers come to, one after another."""
    factor, shift = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for step in steps:
        scale, added = (part.double() for part in step.layer.channel_map(step.blobs()))
        factor, shift = factor * scale, shift * scale + added
    return (factor, shift) if steps else None


def _declared(name: str, dims: Dims) -> onnx.ValueInfoProto:
    named = [f"{name}_axis_{axis}" if dim == UNNAMED else dim for axis, dim in enumerate(dims)]
    return helper.make_tensor_value_info(name, FLOAT, named)


def _write_plugin(g: Writer, layer: Plugin, bottoms: list[Wire]) -> list[Wire]:
    inputs = {f"bottom{index}": x for index, x in enumerate(bottoms)}
    graph = _exported(layer, inputs, g.opset).graph
    names = inputs | {"": Wire(g, "")}
    for tensor in graph.initializer:
        names[tensor.name] = g.constant(numpy_helper.to_array(tensor), tensor.name)
    for node in graph.node:
        require(
            not node.domain and not any(field.HasField("g") for field in node.attribute),
            f"its ONNX form has the node {node.op_type}, which cannot become part of the net's",
        )
        attributes = {field.name: helper.get_attribute_value(field) for field in node.attribute}
        operands = [names[name] for name in node.input]
        outputs = g.ops(node.op_type, len(node.output), *operands, **attributes)
        names.update(zip(node.output, outputs, strict=True))
    is_float = [top.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for top in graph.output]
    tops = zip((names[top.name] for top in graph.output), is_float, strict=True)
    return [g.op("Identity", top) if stays else g.cast(top) for top, stays in tops]


def _exported(layer: Plugin, inputs: dict[str, Wire], opset: int) -> onnx.ModelProto:
    """By tracing. torch's newer exporter needs onnxscript, and starts at opset 18."""
    module, file = layer.standalone().train(layer.in_train_phase), io.BytesIO()
    free = {
        name: {axis: f"{name}_{axis}" for axis, dim in enumerate(x.dims) if isinstance(dim, str)}
        for name, x in inputs.items()
    }
    try:
        # The check at two sizes finds what its warnings only suspect.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            torch.onnx.export(
                module,
                tuple(torch.zeros(x.shape) for x in inputs.values()),
                file,  # type: ignore[arg-type]
                input_names=list(inputs),
                dynamic_axes=free,
                opset_version=opset,
                training=torch.onnx.TrainingMode.PRESERVE,
                dynamo=False,
            )
    except Exception as error:  # Its errors have no base class but this.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export {type(module).__name__}: {reason}") from None
    return onnx.load_from_string(file.getvalue())
