"""In-place layers that change what other layers read, and some that only seem to."""

from dataclasses import replace

from tests.nets import XAVIER, classify, conv, data, dense, in_place, layer, pool
from tests.parity.layer_cases import BRANCHES, RANDOM, STEM, through
from tests.parity.more_layer_cases import of, recurrent, unit


def chain(*kinds, first=None, stem=STEM):
    """In place on "x", or on the top of a `first` layer."""
    blob = "y" if first else "x"
    specs = [kind if isinstance(kind, tuple) else (kind, "") for kind in kinds]
    layers = [in_place(kind, blob, rest) for kind, rest in specs]
    return through(first or "", *layers, top=blob, stem=stem)


def aliased(reader, writer="Dropout", writer_first=False):
    """A sibling of the reader writes over the memory that they share."""
    branch = layer("Flatten", "flat", "x") + in_place(writer, "flat") + dense("side", "flat")
    main = reader + dense("main", "y")
    both = branch + main if writer_first else main + branch
    return through(both, layer("Eltwise", "sum", "main side"), top="sum")


LRN = "lrn_param { local_size: 3 alpha: 2 k: 1.5 }"
WITHIN = "lrn_param { local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL }"
SAME = f"convolution_param {{ num_output: 6 kernel_size: 3 pad: 1 {XAVIER} }}"
APART = (
    data() + conv("raw", "data", 6, "kernel_size: 3 bias_term: false") + layer("BNLL", "x", "raw")
)

IN_PLACE = {
    **{
        f"{kind.lower()}-dropout": chain(kind, "Dropout")
        for kind in ("Sigmoid", "TanH", "ELU", "Softmax", "PReLU", "BNLL")
    },
    "exp-dropout": chain(("Exp", "exp_param { scale: 0.2 base: 2 }"), "Dropout"),
    "lrn-dropout": chain("Dropout", first=layer("LRN", "y", "x", rest=LRN)),
    "lrn-relu": chain("ReLU", first=layer("LRN", "y", "x", rest=LRN)),
    "lrn-within": chain(("LRN", WITHIN), "Dropout"),
    "mvn-relu": chain("ReLU", first=layer("MVN", "y", "x")),
    "mvn": chain("MVN"),
    "mvn-mean-only": chain(("MVN", "mvn_param { normalize_variance: false }")),
    "relu-batch-norm": chain("ReLU", "BatchNorm"),
    "relu-batch-norm-scale": chain(
        "ReLU", "BatchNorm", ("Scale", f"scale_param {{ bias_term: true {RANDOM} }}")
    ),
    "relu-dropout-sigmoid": chain("ReLU", "Dropout", "Sigmoid"),
    "relu-negative": chain(("ReLU", "relu_param { negative_slope: -1 }")),
    "tanh-relu": chain("TanH", "ReLU"),
    "softmax-scale": chain("Softmax", ("Scale", f"scale_param {{ {RANDOM} }}")),
    "sigmoid-bias": chain(
        ("Bias", 'bias_param { filler { type: "gaussian" } }'), first=layer("Sigmoid", "y", "x")
    ),
    "bnll": chain("BNLL"),
    "power-linear": chain(("Power", "power_param { scale: 0.05 }")),
    "power-square": chain(("Power", "power_param { power: 2 scale: 0.2 shift: 0.1 }")),
    "power-root": chain(("Power", "power_param { power: 0.5 scale: 0.1 shift: 1 }"), stem=APART),
    "power-dropout": chain("Dropout", first=of("Power", "power: 1.5 shift: 0.2"), stem=APART),
    "log": chain(("Log", "log_param { scale: 0.1 shift: 2 }"), stem=APART),
    "product-dropout": chain(
        "Dropout",
        first=of("Eltwise", "operation: PROD stable_prod_grad: false", "x b c"),
        stem=BRANCHES,
    ),
    "convolution": chain(("Convolution", SAME), "ReLU"),
    "deconvolution": chain(("Deconvolution", SAME)),
    "unit-dropout": unit(in_place("Dropout", "cell")),
    "through-reshape": through(
        layer("TanH", "t", "x"),
        of("Reshape", "shape { dim: [0, -1] }", "t"),
        in_place("Dropout", "y"),
    ),
    "sibling-input": aliased(conv("y", "x"), "ReLU", writer_first=True),
    "sibling-convolution": aliased(conv("y", "x")),
    "sibling-dense": aliased(dense("y", "x"), "ReLU"),
    "sibling-scale": aliased(layer("Scale", "y", "x"), "Sigmoid"),
    "sibling-product": aliased(
        conv("b", "data", 6) + of("Eltwise", "operation: PROD", "x b"), "TanH"
    ),
    "sibling-lrn": aliased(layer("LRN", "y", "x", rest=LRN), "ReLU"),
    "sibling-elu": aliased(layer("ELU", "y", "x"), "Sigmoid"),
    "sibling-prelu": aliased(layer("PReLU", "y", "x")),
    "sibling-reduction": aliased(of("Reduction", "operation: SUMSQ axis: 2 coeff: 0.01")),
    "branch-of-tanh": through(
        layer("TanH", "t", "x"),
        pool("p", "t", "kernel_size: 2"),
        dense("main", "p"),
        layer("Flatten", "flat", "t"),
        in_place("ReLU", "flat"),
        dense("side", "flat"),
        layer("Eltwise", "y", "main side"),
    ),
    "flatten-after-reshape": through(
        of("Reshape", "shape { dim: [0, 3, -1] }", tops="r"),
        in_place("PReLU", "r"),
        layer("Flatten", "y", "r"),
    ),
    "flatten-after-concat": through(layer("Concat", "c", "x"), layer("Flatten", "y", "c")),
    "flatten-after-slice": through(layer("Slice", "s", "x"), layer("Flatten", "y", "s")),
    "flatten-after-lstm": replace(
        lstm := recurrent("LSTM", tops="h"),
        net=lstm.net.replace(classify("y"), layer("Flatten", "y", "h") + classify("y")),
    ),
    "flatten-after-parameter": through(
        of("Parameter", "shape { dim: [6, 1] }", "", "p"),
        of("Flatten", "axis: 0", "p", "flat"),
        of("Bias", bottoms="x flat"),
    ),
    "output": through(dense("h", "x"), layer("Split", "s", "h", "shown y"), in_place("ReLU", "y")),
}
