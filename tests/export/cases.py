"""Nets to export and port: deploy nets of a layer or two, and the parity table's train/val nets."""

from tests.nets import XAVIER, conv, dense, dummy, given, in_place, layer, pool
from tests.parity.cases import CASES
from tests.parity.more_layer_cases import of

X = given(x=(2, 4, 8, 8))
TIES = X + of("Threshold", "", "x", "ties")
SEQUENCE = {"x": (3, 2, 5), "cont": (3, 2)}


def recurrent(kind, others="", tops="y", settings=""):
    block = f"recurrent_param {{ num_output: 4 {XAVIER} {settings} }}"
    return layer(kind, "recurrent", f"x cont {others}", tops, block)


# Those that gave wrong numbers in other converters, with the layer's own top as the output.
REPORTED = {
    "ave-rounded-up": X + pool("y", "x", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "ave-edge-divisor": given(x=(2, 1, 9, 9))
    + pool("y", "x", "pool: AVE kernel_size: 7 stride: 3 pad: 3"),
    "lrn-k": X + of("LRN", "k: 2"),
    "lrn-within": X + of("LRN", "norm_region: WITHIN_CHANNEL local_size: 3"),
    "eltwise-coeff": given(x=(2, 3), z=(2, 3)) + of("Eltwise", "coeff: [2, -0.5]", "x z"),
    "softmax-4d": X + of("Softmax"),
    "negative-slope": X + of("ReLU", "negative_slope: 0.2"),
    "dilation": X + conv("y", "x", 3, "kernel_size: 3 dilation: 2"),
    "kernel-h-w": X + conv("y", "x", 3, "kernel_h: 1 kernel_w: 3"),
    "batchnorm-eps": X + layer("BatchNorm", "y", "x", rest="batch_norm_param { eps: 0.3 }"),
    "v1": 'input: "x" input_dim: [2, 3, 4, 4] layers { name: "r" type: RELU bottom: "x" top: "y" }',
}

DIRECT = {
    "argmax-ties": TIES
    + of("ArgMax", "top_k: 3", "ties", "a")
    + of("ArgMax", "axis: 1", "ties", "b")
    + of("ArgMax", "axis: 2 top_k: 2", "ties", "c")
    + of("ArgMax", "axis: -1 top_k: 2 out_max_val: true", "x", "d")
    + of("ArgMax", "out_max_val: true", "x", "e"),
    "mask-ties": TIES + pool("y", "ties", "kernel_size: 3 stride: 2 pad: 1", "y where"),
    "mask-global": X + pool("y", "x", "global_pooling: true", "y where"),
    "lrn-negative": X + of("LRN", "beta: -0.5 local_size: 3"),
    "in-place-on-input": X + in_place("ReLU", "x") + conv("y", "x"),
    "input-is-output": X + in_place("Sigmoid", "x"),
    "outputs-of-one-split": X + layer("TanH", "t", "x") + layer("Split", "s", "t", "a b"),
    "slice-batch": given(x=(4, 3)) + of("Slice", "axis: 0", tops="a b"),
    "slice-batch-points": given(x=(4, 3)) + of("Slice", "axis: 0 slice_point: 1", tops="a b"),
    "flatten-batch": X + of("Flatten", "axis: 0 end_axis: 1"),
    "reshape-batch": X + of("Reshape", "axis: 0 num_axes: 2 shape { dim: -1 }"),
    "reduce-all": X + of("Reduction", "operation: ASUM"),
    "dense-all": X + dense("y", "x", 3, "axis: 3"),
    "batchnorm-2d": given(x=(2, 5)) + in_place("BatchNorm", "x") + layer("Scale", "y", "x"),
    "batchnorm-3d": given(x=(2, 3, 2, 4, 2)) + layer("BatchNorm", "y", "x"),
    "batchnorm-4d": given(x=(2, 3, 2, 1, 2, 2)) + layer("BatchNorm", "y", "x"),
    "filter": given(x=(5, 3), keep=(5, 1))
    + layer("Filter", "f", "x keep", "kept")
    + of("Tile", "tiles: 2", "kept"),
    "constant": X + dummy("zeros", (4, 8), "value: 0.5") + of("Bias", "", "x zeros"),
    "lstm": given(**SEQUENCE, static=(2, 3), h0=(1, 2, 4), c0=(1, 2, 4))
    + recurrent("LSTM", "static h0 c0", "y h c", "expose_hidden: true"),
    "lstm-plain": given(**SEQUENCE) + recurrent("LSTM"),
    "lstm-soft-cont": given(**SEQUENCE)
    + of("Power", "scale: 0.4 shift: 0.3", "cont", "cont")
    + recurrent("LSTM"),
    "lstm-unit": given(before=(1, 3, 2), gates=(1, 3, 8), cont=(1, 3))
    + layer("LSTMUnit", "unit", "before gates cont", "cell hidden"),
    "rnn-static": given(**SEQUENCE, static=(2, 3, 2)) + recurrent("RNN", "static"),
    "rnn": given(**SEQUENCE, h0=(1, 2, 4)) + recurrent("RNN", "h0", "y h", "expose_hidden: true"),
}

# Caffe 1.0 lacks these, runs them only on a GPU, or gives garbage for them.
BEYOND_CAFFE = {
    "clip": X + of("Clip", "min: -0.3 max: 0.6"),
    "swish": X + of("Swish", "", "x", "a") + of("Swish", "beta: 1.5", "x", "b"),
    "floor": X + pool("y", "x", "pool: AVE kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR"),
    "stochastic": X + of("ReLU", "", "x", "r") + pool("y", "r", "pool: STOCHASTIC kernel_size: 3"),
    "empty-max": X + pool("y", "x", "kernel_size: 1 stride: 2", "y where"),
    "empty-ave": X + pool("y", "x", "pool: AVE kernel_size: 1 stride: 3"),
    "batchnorm-1d": given(x=(5,)) + layer("BatchNorm", "y", "x"),
}

_GROUPS = ("layer", "activation", "shape", "spatial", "in-place-sibling-input")
_GROUPS += ("in-place-output", "in-place-convolution", "net-shared", "net-tied", "net-awkward")
_ONLY_LOSSES = ("layer-softmax-loss-", "layer-accuracy-")
TRAIN_VAL = {
    # Their stems have a Scale that only shows the gradient, and would fix the batch size.
    name: case.net.replace("axis: 0 num_axes: -1", "num_axes: 0")
    for name, case in CASES.items()
    if name.startswith(_GROUPS) and not name.startswith(_ONLY_LOSSES)
}
# Their weights have an axis as long as the batch.
FIXED_BATCH = {"layer-conv-no-batch-axis", "layer-scale-by-bottom"}
IN_CAFFE = REPORTED | DIRECT | TRAIN_VAL
