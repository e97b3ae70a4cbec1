"""A plug-in's nodes, from torch's exporter."""

import io
import warnings

import onnx
import torch
from onnx import helper, numpy_helper

from caffelike.errors import InputError, require
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.plugin import Plugin


def write_plugin(g: Writer, layer: Plugin, bottoms: list[Wire]) -> list[str]:
    inputs = {f"bottom{index}": x for index, x in enumerate(bottoms)}
    graph = _exported(layer, inputs, g.opset).graph
    names = {name: x.name for name, x in inputs.items()} | {"": ""}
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
