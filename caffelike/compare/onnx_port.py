"""An ONNX file's pass under onnxruntime, with the result of every node."""

import os
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from caffelike.compare.trace import Call, Edits, Trace, Weight
from caffelike.errors import InputError, error_context
from caffelike.export.to_onnx.runtime import open_session

# torch's names for a node and its inputs. Other nodes keep their own, in lower case.
_NODES = {
    "Conv": "conv input weight bias",
    "ConvTranspose": "conv_transpose input weight bias",
    "Gemm": "addmm input weight bias",
    "MatMul": "matmul input weight",
    "Gather": "embedding weight input",
    "BatchNormalization": "batch_norm input weight bias running_mean running_var",
    "PRelu": "prelu input weight",
    "LRN": "local_response_norm",
    "Transpose": "permute",
    "Dropout": "dropout input p training",
}
_SETTINGS = {"epsilon": "eps", "bias": "k", "strides": "stride", "dilations": "dilation"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "BatchNormalization": {"eps": 1e-5},
    "Dropout": {"training": False},
    "LRN": {"alpha": 1e-4, "beta": 0.75, "k": 1},
}


class OnnxPort:
    """The nodes run one by one, so that a shape which a later one refuses hides no mistake."""

    def __init__(self, path: str) -> None:
        with error_context(path):
            try:
                self._model = onnx.load(path)
            except (DecodeError, onnx.checker.ValidationError) as error:
                raise InputError(f"this is not a whole ONNX model: {error}") from None
            graph, self._title = self._model.graph, os.path.basename(path)
            if not graph.node:
                raise InputError("this is not an ONNX model with nodes")
        self._stored = {x.name: onnx.numpy_helper.to_array(x).copy() for x in graph.initializer}
        del graph.initializer[:]
        self._inputs = [x for x in graph.input if x.name not in self._stored]
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}
        self.input_names = [x.name for x in self._inputs]

    def trace(self, inputs: Sequence[Tensor], edits: Edits) -> Trace:
        trace, arrays, calls = Trace(), dict(self._stored), {}
        try:
            if len(inputs) != len(self._inputs):
                raise InputError(f"it takes {len(self._inputs)} inputs, not {len(inputs)}")
            for entry, tensor in zip(self._inputs, inputs, strict=True):
                arrays[entry.name] = _fitted(tensor, entry)
                calls[entry.name] = Call("input", [], tensor, place="the input")
                trace.calls.append(calls[entry.name])
            for index, node in enumerate(self._model.graph.node):
                arrays |= self._run(index, node, arrays)
                added = self._calls(node, arrays, calls)
                calls |= added
                for top, call in added.items():
                    if edit := edits.get(len(trace.calls)):
                        call.output = edit(call)
                        arrays[top] = call.output.contiguous().numpy().astype(arrays[top].dtype)
                    trace.calls.append(call)
            for entry in self._model.graph.output:
                # An output may depend only on shapes, as a detector's prior boxes do.
                if entry.name not in calls and _is_float(array := arrays.get(entry.name)):
                    tensor, place = torch.tensor(array).float(), f"the output {entry.name!r}"
                    calls[entry.name] = Call("constant", [], tensor, place=place)
                    trace.calls.append(calls[entry.name])
            trace.returned = [calls[x.name] for x in self._model.graph.output if x.name in calls]
        except InputError as error:
            trace.error = InputError(f"{self._title}: {error}")
        return trace

    def _run(self, index: int, node: onnx.NodeProto, arrays: dict[str, Any]) -> dict[str, Any]:
        feed = {name: arrays[name] for name in _names_read(node) if name in arrays}
        outputs = list(filter(None, node.output))
        try:
            if index not in self._sessions:
                self._sessions[index] = self._session(node, feed, outputs)
            return dict(zip(outputs, self._sessions[index].run(outputs, feed), strict=True))
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(f"onnxruntime refuses {_place(node)}: {error}") from None

    def _session(
        self, node: onnx.NodeProto, feed: dict[str, Any], outputs: list[str]
    ) -> onnxruntime.InferenceSession:
        helper, whole = onnx.helper, self._model
        inputs = [_described(name, value) for name, value in feed.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, results),
            opset_imports=whole.opset_import,
            ir_version=whole.ir_version,
            functions=whole.functions,
        )
        return open_session(model.SerializeToString(), threads=1, arena=False)

    def _calls(
        self, node: onnx.NodeProto, arrays: dict[str, Any], calls: dict[str, Call]
    ) -> dict[str, Call]:
        inputs = [calls[name] for name in _names_read(node) if name in calls]
        if not inputs or node.op_type in ("Shape", "Size"):
            return {}
        name, *keys = _NODES.get(node.op_type, node.op_type.lower()).split()
        keys += map(str, range(len(keys), len(node.input)))
        weights, settings = {}, dict(_DEFAULTS.get(node.op_type, {}))
        for attribute in node.attribute:
            key = _SETTINGS.get(attribute.name, attribute.name)
            settings[key] = onnx.helper.get_attribute_value(attribute)
        for key, source in zip(keys, node.input, strict=False):
            if source and source not in calls and _is_float(arrays[source]):
                tensor = torch.from_numpy(arrays[source])
                weights[key] = Weight(tensor, {source: tensor})
            if source and source not in calls and getattr(arrays[source], "size", 0) == 1:
                settings[key] = arrays[source].item()
        name = "linear" if settings.get("transB") else name
        return {
            top: Call(
                name, inputs, torch.tensor(arrays[top]).float(), weights, settings, _place(node)
            )
            for top in filter(None, node.output)
            if hasattr(arrays[top], "dtype")
        }


def _names_read(node: onnx.NodeProto) -> list[str]:
    """The branches of If and Loop read the outer graph too."""
    inner = (
        name for entry in node.attribute for part in entry.g.node for name in _names_read(part)
    )
    return list(dict.fromkeys([*node.input, *inner]))


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    helper, is_list = onnx.helper, isinstance(value, list)
    describe = helper.make_tensor_sequence_value_info if is_list else helper.make_tensor_value_info
    return describe(
        name, helper.np_dtype_to_tensor_dtype((value[0] if is_list else value).dtype), None
    )


def _fitted(tensor: Tensor, entry: onnx.ValueInfoProto) -> Any:
    kind = entry.type.tensor_type
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
    fits = len(dims) == tensor.ndim and all(
        dim in (None, size) for dim, size in zip(dims, tensor.shape, strict=True)
    )
    if dims and not fits:
        wanted = " x ".join(str(dim or "?") for dim in dims)
        raise InputError(f"its input {entry.name!r} is {wanted}; give Caffe's net that --shape")
    return tensor.contiguous().numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind == "f"


def _place(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or node.output[0]!r}"
