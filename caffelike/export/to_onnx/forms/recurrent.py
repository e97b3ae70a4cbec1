"""LSTM, RNN and LSTMUnit.

`cont` can reset the state at any timestep, which ONNX's operators cannot. So each timestep is a
node of its own, unless the user promises whole sequences.
"""

from typing import Any

import torch

from caffelike.export.to_onnx.writer import ONNX_FORMS, Wire, Writer

# Caffe's gates are i, f, o, g, and ONNX's are i, o, f, g.
_GATE_ORDER = {"LSTM": [0, 2, 1, 3], "RNN": [0]}


@ONNX_FORMS("LSTM", "RNN")
def recurrent(g: Writer, layer: Any, x: Wire, cont: Wire, *others: Wire) -> list[str]:
    kind = layer.spec.type
    weight, bias, *rest = layer.blobs()
    inputs = g.flatten(x, 2)
    if layer.has_static:  # It is as though it came with the input at every timestep.
        shape = [*g.lengths(x, 0, 2), layer.statics]
        static = g.op("Expand", g.op("Flatten", others[0]), shape)
        inputs, weight = g.op("Concat", inputs, static, axis=2), torch.cat([weight, rest.pop(0)], 1)
    weight, hidden_weight, bias = (
        blob.unflatten(0, (-1, layer.width))[_GATE_ORDER[kind]].flatten(0, 1)[None]
        for blob in (weight, rest[0], bias)
    )
    both_biases = torch.cat([bias, torch.zeros_like(bias)], 1)
    weights = g.weights(weight=weight, hidden_weight=hidden_weight, bias=both_biases)

    state = [wire.name for wire in others[layer.has_static :]]
    continues = g.op("Unsqueeze", cont, [2])
    steps = 1 if g.whole_sequences else layer.steps
    parts = g.ops("Split", steps, inputs, [1] * steps) if steps > 1 else [inputs]
    pieces = []
    for step, piece in enumerate(parts):
        kept = g.op("Slice", continues, [step], [step + 1])
        initial = [None, *(g.op("Mul", part, kept) for part in state)] if state else []
        count = 1 + layer.state_count
        hidden, *state = g.ops(kind, count, piece, *weights, *initial, hidden_size=layer.width)
        pieces.append(hidden)
    y = g.op("Squeeze", g.op("Concat", *pieces, axis=0) if pieces[1:] else pieces[0], [1])
    if kind == "RNN":
        output_weight, output_bias = g.weights(output_weight=rest[1].T, output_bias=rest[2])
        y = g.op("Tanh", g.op("Add", g.op("MatMul", y, output_weight), output_bias))
    return [y, *state[: layer.exposed]]


@ONNX_FORMS("LSTMUnit")
def lstm_unit(g: Writer, layer: Any, before: Wire, gates: Wire, cont: Wire) -> list[str]:
    *logits, candidate = g.ops("Split", 4, gates, [g.length(before, 2)] * 4, axis=2)
    admit, keep, show = (g.op("Sigmoid", logit) for logit in logits)
    kept = g.op("Mul", g.op("Mul", keep, g.op("Unsqueeze", cont, [2])), before)
    cell = g.op("Add", kept, g.op("Mul", admit, g.op("Tanh", candidate)))
    return [cell, g.op("Mul", show, g.op("Tanh", cell))]
