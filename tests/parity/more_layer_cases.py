"""The layers that the classic classification nets do without."""

from tests.nets import XAVIER, classify, conv, data, dense, dummy, in_place, layer
from tests.parity.case import Case
from tests.parity.layer_cases import STEM, on_dummy, through, unary


def of(kind, settings="", bottoms="x", tops="y"):
    """A layer whose block has the usual name."""
    block = "convolution" if kind in ("Deconvolution", "Im2col") else kind.lower()
    rest = f"{block}_param {{ {settings} }}" if settings else ""
    return layer(kind, tops.split()[0] if tops else kind, bottoms, tops, rest)


def positive(*layers):
    return through(layer("Sigmoid", "p", "x"), *layers)


def deconvolved(options):
    return of("Deconvolution", f"num_output: 4 {options} {XAVIER}")


ACTIVATIONS = {
    "prelu": unary("PReLU"),
    "prelu-in-place": through(
        in_place("PReLU", "x", 'prelu_param { filler { type: "gaussian" } }'), top="x"
    ),
    "prelu-shared": through(of("PReLU", "channel_shared: true")),
    "prelu-2d": through(dense("h", "x"), of("PReLU", bottoms="h")),
    "elu": through(of("ELU", "alpha: 0.4")),
    "elu-in-place": through(in_place("ELU", "x"), top="x"),
    "bnll": unary("BNLL"),
    "absval": unary("AbsVal"),
    "power-linear": through(of("Power", "scale: -0.5 shift: 0.3")),
    "power-square": through(of("Power", "power: 2 scale: 0.5 shift: -0.3")),
    "power-root": positive(of("Power", "power: -0.5 scale: 2 shift: 0.3", "p")),
    "power-cube": through(of("Power", "power: 3 scale: 0.5")),
    "power-constant": through(of("Power", "power: 2 scale: 0 shift: 0.5")),
    "power-zero": through(of("Power", "power: 0")),
    "exp": through(of("Exp", "scale: 0.3 shift: -1")),
    "exp-base": through(of("Exp", "base: 0.7 shift: 0.5")),
    "log": positive(of("Log", bottoms="p")),
    "log-base": positive(of("Log", "base: 10 scale: 3 shift: 0.5", "p")),
    "threshold": through(of("Threshold", "threshold: 0.2", "data"), stem=data()),
    "mvn": unary("MVN"),
    "mvn-across-eps": through(of("MVN", "across_channels: true eps: 0.5")),
    "mvn-mean-only": through(of("MVN", "normalize_variance: false")),
    "mvn-3d": on_dummy((4, 3, 7), of("MVN", "eps: 0.1")),
    "bias": through(of("Bias", 'filler { type: "gaussian" }')),
    "bias-axes": through(of("Bias", "axis: -2 num_axes: -1")),
    "bias-scalar-in-place": through(in_place("Bias", "x", "bias_param { num_axes: 0 }"), top="x"),
    "bias-bottom": through(dense("b", "x", 6), of("Bias", "axis: 0", "x b")),
    "parameter": through(
        of("Parameter", "shape { dim: [6, 10] }", "", "p"), of("Bias", bottoms="x p")
    ),
    "embed": through(
        dummy("ids", (4, 3), 'type: "uniform" max: 6.9'),
        of("Embed", f"input_dim: 7 num_output: 2 {XAVIER}", "ids"),
        stem=data(tops="data label") + layer("Silence", "hush", "data", ""),
    ),
    "embed-no-bias": through(
        of("Embed", f"input_dim: 5 num_output: 6 bias_term: false {XAVIER}", "label", "e"),
        layer("Scale", "y", "x e", rest="scale_param { axis: 0 }"),
    ),
}

SHAPES = {
    "flatten": unary("Flatten"),
    "flatten-middle": through(
        of("Flatten", "axis: 1 end_axis: -2", tops="f"), of("Softmax", bottoms="f")
    ),
    "reshape": through(of("Reshape", "shape { dim: [0, 4, -1, 5] }", tops="r"), conv("y", "r")),
    "reshape-part": through(
        of("Reshape", "axis: 2 num_axes: 1 shape { dim: [2, -1] }", tops="r"),
        of("Softmax", "axis: 3", "r"),
    ),
    "reshape-append": through(of("Reshape", "axis: -1 num_axes: 0 shape { dim: [1, 1] }")),
    "slice": through(of("Slice", tops="a b c"), of("Eltwise", "coeff: [1, -2, 3]", "a b c")),
    "slice-points": through(
        of("Slice", "axis: -1 slice_point: [1, 5]", tops="a b c"),
        layer("Silence", "hush", "b", ""),
        of("Concat", "axis: 3", "c a"),
    ),
    "slice-legacy": through(
        of("Slice", "slice_dim: 2 slice_point: 3", tops="y z"), of("Silence", "", "z", "")
    ),
    "slice-single": unary("Slice"),
    "crop": through(conv("small", "x", 2), of("Crop", "offset: [2, 1]", "x small")),
    "crop-axis": through(conv("small", "x", 2), of("Crop", "axis: 1 offset: 1", "x small")),
    "tile": through(of("Tile", "tiles: 2", tops="t"), conv("y", "t")),
    "tile-last": through(of("Tile", "axis: -1 tiles: 3")),
    **{
        f"reduction-{name.lower()}": through(
            of("Reduction", f"operation: {name} axis: 2 coeff: {coeff}")
        )
        for name, coeff in {"SUM": 0.05, "ASUM": -0.02, "SUMSQ": 0.01, "MEAN": 2}.items()
    },
    "reduction-as-loss": through(
        layer("Reduction", "r", "x", rest="loss_weight: 0.01 reduction_param { operation: SUMSQ }"),
        top="x",
    ),
    "argmax": through(
        dense("h", "x", 6),
        of("ArgMax", "", "h", "best"),
        of("ArgMax", "top_k: 3 out_max_val: true", "x", "three"),
        dummy("noise", (2, 4, 3)),
        of("Threshold", "", "noise", "ties"),
        of("ArgMax", "top_k: 2", "ties", "tied"),
        of("ArgMax", "axis: 1", "ties", "tied_along"),
        of("ArgMax", "axis: -1 top_k: 2 out_max_val: true", "noise", "values"),
        top="h",
    ),
    "batch-reindex": through(
        dummy("picks", (4,), 'type: "uniform" max: 3.9'), layer("BatchReindex", "y", "x picks")
    ),
    "filter": Case(
        STEM
        + of("Threshold", "threshold: 0.5", "label", "keep")
        + layer("Filter", "filter", "x label keep", "y kept")
        + dense("scores", "y")
        + layer("SoftmaxWithLoss", "loss", "scores kept", rest="propagate_down: [true, false]"),
        "base_lr: 0.005",
    ),
}

SPATIAL = {
    "deconv": through(deconvolved("kernel_size: 3 stride: 2 pad: 1")),
    "deconv-uneven": through(
        deconvolved("kernel_h: 2 kernel_w: 3 stride_h: 1 stride_w: 2 dilation: [2, 1] group: 2")
    ),
    "deconv-pointwise": through(deconvolved("kernel_size: 1 stride: 2 group: 2")),
    "deconv-wide-pad": through(deconvolved("kernel_size: 2 pad: 3")),
    "deconv-bilinear": through(
        of(
            "Deconvolution",
            "num_output: 6 group: 6 kernel_size: 4 stride: 2 pad: 1 bias_term: false "
            'weight_filler { type: "bilinear" }',
        )
    ),
    "deconv-1d": on_dummy((4, 2, 7), deconvolved("kernel_size: 3 stride: 2")),
    "im2col": through(of("Im2col", "kernel_size: [3, 2] stride: 2 pad: 1 dilation: [1, 2]")),
    "im2col-3d": on_dummy((4, 2, 4, 3, 5), of("Im2col", "kernel_size: 2 stride: [2, 1, 3]")),
    "im2col-axis": through(of("Im2col", "axis: 2 kernel_size: 3")),
    "conv-0d": on_dummy((4, 6), conv("y", "x", 4, "kernel_size: 1 group: 2")),
    **{
        f"{kind.lower()}-{len(shape) - 2}d": on_dummy(
            shape,
            of(
                kind,
                "num_output: 4 group: 2 kernel_size: 2 pad: 1 stride: 2 dilation: 2 "
                'weight_filler { type: "gaussian" std: 0.2 }',
            ),
        )
        for kind, shape in [
            ("Convolution", (4, 2, 3, 4, 3, 5)),
            ("Deconvolution", (4, 2, 2, 3, 2)),
            ("Deconvolution", (4, 2, 2, 1, 2, 3)),
        ]
    },
    "spp": through(of("SPP", "pyramid_height: 3")),
    "spp-average": through(
        conv("c", "x", 3, "kernel_size: 2"), of("SPP", "pyramid_height: 2 pool: AVE", "c")
    ),
    "spp-single": through(of("SPP", "pyramid_height: 1")),
}


def scored(kind, bottoms="scores label", rest="", before=""):
    loss = layer(kind, "loss", bottoms, rest=rest)
    return Case(STEM + dense("scores", "x") + before + loss, "base_lr: 0.001")


def sigmoid_loss(settings, filler="max: 1"):
    targets = dummy("targets", (4, 5, 1), f'type: "uniform" {filler}')
    return scored(
        "SigmoidCrossEntropyLoss", "scores targets", f"loss_param {{ {settings} }}", targets
    )


def contrastive(settings):
    pairs = dense("other", "x") + dummy("alike", (4,), 'type: "uniform" max: 1.9')
    block = f"contrastive_loss_param {{ {settings} }}"
    return scored("ContrastiveLoss", "scores other alike", block, pairs)


LOSSES = {
    "sigmoid": sigmoid_loss(""),
    "sigmoid-ignore": sigmoid_loss("ignore_label: 2 normalization: VALID", "max: 3"),
    "sigmoid-full": sigmoid_loss("ignore_label: 0 normalization: FULL", "max: 2"),
    "sigmoid-legacy": sigmoid_loss("normalize: true"),
    "hinge": scored("HingeLoss"),
    "hinge-l2": scored("HingeLoss", rest="loss_weight: 0.5 hinge_loss_param { norm: L2 }"),
    "multinomial": scored(
        "MultinomialLogisticLoss", "p label", before=of("Softmax", "", "scores", "p")
    ),
    "infogain-file": scored(
        "InfogainLoss",
        rest='infogain_loss_param { source: "data/gains.binaryproto" } '
        "loss_param { ignore_label: 1 }",
    ),
    "infogain-bottom": Case(
        data(tops="data")
        + conv("scores", "data", 3)
        + dummy("label", (4, 3, 8), 'type: "uniform" max: 9.9')
        + dummy("gains", (1, 1, 10, 10), 'type: "uniform"')
        + layer(
            "InfogainLoss",
            "loss",
            "scores label gains",
            rest="infogain_loss_param { axis: 2 } loss_param { normalization: BATCH_SIZE }",
        ),
        "base_lr: 0.001",
    ),
    "contrastive": contrastive("margin: 4"),
    "contrastive-legacy": contrastive("margin: 12 legacy_version: true"),
    "contrastive-close": Case(
        dummy("a", (4, 3), 'type: "gaussian" std: 0.0001')
        + dummy("b", (4, 3), "value: 0")
        + dummy("alike", (4,), "value: 0")
        + layer("Scale", "x", "a")
        + layer("ContrastiveLoss", "loss", "x b alike"),
        "base_lr: 10 weight_decay: 0",
    ),
}


def recurrent(kind, others="", tops="y", settings="", rest="", cont=None, solver=""):
    """Three timesteps of two streams. Most passes go on from the state of the one before."""
    block = f"recurrent_param {{ num_output: 4 {XAVIER} {settings} }} {rest}"
    stem = dummy("data", (3, 2, 2, 3)) + layer("Scale", "x", "data")
    stem += dummy("label", (3,), 'type: "uniform" max: 4.9')
    stem += cont or dummy("chance", (3, 2)) + of("Threshold", "threshold: -0.7", "chance", "cont")
    if "static" in others:
        stem += dummy("context", (2, 5)) + dense("static", "context", 3)
    for state in filter(others.split().__contains__, ("h0", "c0")):
        stem += dummy(f"{state}_noise", (1, 2, 4)) + layer("Scale", state, f"{state}_noise")
    net = stem + layer(kind, "recurrent", f"x cont {others}", tops, block) + classify("y")
    return Case(net, f"base_lr: 0.1 {solver}")


def unit(*after):
    inputs = "".join(
        dummy(f"{name}_noise", (1, 4, width)) + layer("Scale", name, f"{name}_noise")
        for name, width in (("before", 2), ("gates", 8))
    )
    return Case(
        inputs
        + dummy("cont", (1, 4), 'type: "uniform"')
        + dummy("label", (1,), 'type: "uniform" max: 4.9')
        + layer("LSTMUnit", "unit", "before gates cont", "cell hidden")
        + "".join(after)
        + layer("Concat", "y", "cell hidden")
        + classify("y")
    )


RECURRENT = {
    "lstm": recurrent("LSTM"),
    "lstm-static": recurrent("LSTM", "static", solver="iter_size: 2"),
    "lstm-exposed": recurrent("LSTM", "static h0 c0", "y h c", "expose_hidden: true"),
    "lstm-soft-cont": recurrent("LSTM", cont=dummy("cont", (3, 2), 'type: "uniform"')),
    "lstm-frozen-clipped": recurrent(
        "LSTM", rest="param { lr_mult: 0 }", solver="clip_gradients: 0.1"
    ),
    "rnn": recurrent("RNN"),
    "rnn-static": recurrent("RNN", "static"),
    "rnn-exposed": recurrent("RNN", "h0", "y h", "expose_hidden: true"),
    "unit": unit(),
}
