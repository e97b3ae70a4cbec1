from tests.nets import (
    classify,
    conv,
    data,
    dense,
    dummy,
    in_place,
    layer,
    pool,
    softmax_loss,
)
from tests.parity.case import Case

# "x" is 4 x 6 x 10 x 8. The weights before it show whether the gradient through a layer is right.
STEM = data() + conv("x", "data", 6, "kernel_size: 3 bias_term: false")
BRANCHES = STEM + conv("b", "data", 6) + conv("c", "data", 6)
RANDOM = 'filler { type: "uniform" min: 0.5 max: 1.5 } bias_filler { type: "gaussian" std: 0.1 }'


def through(*layers, stem=STEM, top="y", solver="base_lr: 0.005"):
    return Case(stem + "".join(layers) + classify(top), solver)


def unary(kind, settings=""):
    return through(layer(kind, "y", "x", rest=settings))


def convolved(options, outputs=4):
    return through(conv("y", "x", outputs, options))


def pooled(options):
    return through(pool("y", "x", options))


def eltwise(settings, stem=BRANCHES):
    return through(
        layer("Eltwise", "y", "x b c", rest=f"eltwise_param {{ {settings} }}"), stem=stem
    )


def on_dummy(shape, *layers):
    labels = dummy("label", shape[:1], 'type: "uniform" max: 4.9')
    scaled = layer("Scale", "x", "data", rest="scale_param { axis: 0 num_axes: -1 }")
    return through(*layers, stem=dummy("data", shape) + labels + scaled)


def per_pixel(settings, labels=(4, 10, 8), classes=6):
    net = (
        data(tops="data")
        + conv("scores", "data", 6)
        + dummy("label", labels, f'type: "uniform" max: {classes - 0.1}')
        + softmax_loss(rest=settings)
    )
    return Case(net, "base_lr: 0.0005")


def accuracy(settings, tops="accuracy"):
    block = f"accuracy_param {{ {settings} }}"
    return layer("Accuracy", "accuracy", "scores label", tops, block)


SCORES = data(batch=8) + dense("scores", "data") + softmax_loss()
IGNORING = "ignore_label: 2"

LAYERS = {
    "conv-stride-pad": convolved("kernel_size: 3 stride: 2 pad: 2"),
    "conv-h-w": convolved("kernel_h: 2 kernel_w: 4 stride_h: 3 stride_w: 1 pad_w: 1"),
    "conv-per-axis": convolved("kernel_size: [4, 2] stride: [1, 2] pad: [1, 0] dilation: [2, 3]"),
    "conv-groups": convolved("kernel_size: 3 group: 2 engine: CAFFE force_nd_im2col: true"),
    "conv-depthwise": convolved("kernel_size: 3 group: 6 pad: 1", 12),
    "conv-1x1-strided": convolved("kernel_size: 1 stride: 2 bias_term: false"),
    "conv-oversized-kernel": convolved("kernel_size: 9 stride: 2"),
    "conv-1d-by-axis": convolved("kernel_size: 3 axis: 2"),
    "conv-no-batch-axis": through(
        conv(
            "y",
            "x",
            4,
            "kernel_size: 2 axis: 0",
            fillers='weight_filler { type: "gaussian" std: 0.1 }',
        )
    ),
    "conv-3d": on_dummy(
        (2, 2, 4, 5, 3),
        conv(
            "y",
            "x",
            3,
            "kernel_size: 2 pad: [1, 0, 1]",
            fillers='weight_filler { type: "gaussian" std: 0.2 }',
        ),
    ),
    "conv-two-bottoms": through(
        conv("pair", "x b", tops="p q"),
        layer("Concat", "y", "p q"),
        stem=STEM + conv("b", "data", 6),
    ),
    "pool-max": pooled("kernel_size: 3 stride: 2"),
    "pool-max-default-stride": pooled("kernel_size: 2"),
    "pool-max-padded": pooled("kernel_size: 3 stride: 3 pad: 1"),
    "pool-max-wide-pad": pooled("kernel_size: 3 stride: 2 pad: 2"),
    "pool-max-ties": through(in_place("ReLU", "x"), pool("y", "x", "kernel_size: 2 stride: 2")),
    "pool-max-global": pooled("global_pooling: true"),
    "pool-max-mask": Case(
        data(batch=1)
        + conv("x", "data", 2)
        + pool("y", "x", "kernel_size: 5 stride: 4", "y where")
        + classify("y")
    ),
    "pool-max-mask-wide-pad": Case(
        data(batch=1)
        + conv("x", "data", 1)
        + pool("y", "x", "kernel_size: 5 stride: 4 pad: 3", "y where")
        + classify("y")
    ),
    "pool-ave": pooled("pool: AVE kernel_size: 3 stride: 2"),
    "pool-ave-padded": pooled("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "pool-ave-edge-divisor": pooled("pool: AVE kernel_size: 7 stride: 3 pad: 3"),
    "pool-ave-wide-pad": pooled("pool: AVE kernel_size: 4 stride: 3 pad: 3"),
    "pool-ave-h-w": pooled(
        "pool: AVE kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 3 pad_h: 0 pad_w: 1"
    ),
    "pool-ave-oversized-kernel": pooled("pool: AVE kernel_size: 9 stride: 2"),
    "pool-ave-global": pooled("pool: AVE global_pooling: true"),
    "dense-axis": through(dense("y", "x", 3, "axis: 2")),
    "dense-last-axis": through(dense("y", "x", 3, "axis: -1 bias_term: false transpose: true")),
    "relu": unary("ReLU"),
    "relu-leaky": unary("ReLU", "relu_param { negative_slope: 0.1 }"),
    "relu-negative-slope": unary("ReLU", "relu_param { negative_slope: -0.5 }"),
    "relu-at-zero": through(
        dense("zeros", "x", fillers=""),
        layer("ReLU", "y", "zeros", rest="relu_param { negative_slope: 0.3 }"),
    ),
    "sigmoid": unary("Sigmoid"),
    "tanh": unary("TanH"),
    "softmax": unary("Softmax"),
    "softmax-axis": unary("Softmax", "softmax_param { axis: -2 }"),
    "softmax-in-place": through(in_place("Softmax", "x"), top="x"),
    "dropout": unary("Dropout", "dropout_param { dropout_ratio: 0.3 }"),
    "dropout-none": through(
        layer("Dropout", "all", "x", rest="dropout_param { dropout_ratio: 0 }"),
        layer("Dropout", "y", "all"),
    ),
    "dropout-after-sigmoid": through(in_place("Sigmoid", "x"), layer("Dropout", "y", "x")),
    "lrn": unary("LRN"),
    "lrn-settings": unary("LRN", "lrn_param { local_size: 3 alpha: 0.4 beta: 0.6 k: 2 }"),
    "lrn-wider-than-channels": unary("LRN", "lrn_param { local_size: 15 }"),
    "lrn-within": unary("LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 k: 2 }"),
    "batchnorm": unary("BatchNorm"),
    "batchnorm-settings": unary(
        "BatchNorm", "batch_norm_param { eps: 0.1 moving_average_fraction: 0.8 }"
    ),
    "batchnorm-old-params": unary("BatchNorm", "param { } param { lr_mult: 1 } param { }"),
    "batchnorm-batch-statistics-in-test": unary(
        "BatchNorm", "batch_norm_param { use_global_stats: false }"
    ),
    "batchnorm-stored-statistics": unary(
        "BatchNorm",
        "batch_norm_param { use_global_stats: true } "
        "blobs { shape { dim: 6 } data: [99, -200, 0, 400, 50, 1] } "
        "blobs { shape { dim: 6 } data: [999, 500, 2000, 700, 900, 1500] } "
        "blobs { shape { dim: 1 } data: 999 }",
    ),
    "batchnorm-one-value": Case(
        data(batch=1) + dense("x", "data") + in_place("BatchNorm", "x") + classify("x"),
        without="test_iter test_interval",
    ),
    "batchnorm-on-data": through(layer("BatchNorm", "y", "data"), stem=data()),
    "batchnorm-scale-relu": through(
        in_place("BatchNorm", "x"),
        in_place("Scale", "x", "scale_param { bias_term: true }"),
        in_place("ReLU", "x"),
        top="x",
    ),
    "scale": unary("Scale"),
    "scale-bias": unary("Scale", f"scale_param {{ bias_term: true {RANDOM} }}"),
    "scale-scalar": unary("Scale", f"scale_param {{ num_axes: 0 bias_term: true {RANDOM} }}"),
    "scale-axes": unary(
        "Scale", f"scale_param {{ axis: -2 num_axes: -1 bias_term: true {RANDOM} }}"
    ),
    "scale-by-bottom": through(
        dense("gate", "data", 6),
        layer("Scale", "y", "x gate", rest="scale_param { axis: 0 bias_term: true }"),
    ),
    "eltwise-sum": eltwise(""),
    "eltwise-coefficients": eltwise("coeff: [0.5, -1, 2]"),
    "eltwise-product": eltwise("operation: PROD"),
    "eltwise-product-by-division": eltwise("operation: PROD stable_prod_grad: false"),
    "eltwise-max": eltwise("operation: MAX"),
    "eltwise-max-ties": eltwise(
        "operation: MAX",
        data() + "".join(dense(n, "data", fillers="bias_filler { value: 1 }") for n in "xbc"),
    ),
    "concat": through(conv("b", "data", 2), layer("Concat", "y", "x b")),
    "concat-axis": through(
        layer("Concat", "y", "x b c", rest="concat_param { axis: -1 }"), stem=BRANCHES
    ),
    "concat-dim": through(
        layer("Concat", "y", "x b c", rest="concat_param { concat_dim: 2 }"), stem=BRANCHES
    ),
    "concat-one": unary("Concat"),
    "split": through(
        layer("Split", "split", "x", "p q"), layer("TanH", "r", "q"), layer("Eltwise", "y", "p r")
    ),
    "softmax-loss-per-pixel": per_pixel(""),
    "softmax-loss-axis": per_pixel("softmax_param { axis: 3 }", (4, 6, 10), 8),
    **{
        f"softmax-loss-{mode.lower()}": per_pixel(
            f"loss_param {{ {IGNORING} normalization: {mode} }}"
        )
        for mode in ("VALID", "FULL", "BATCH_SIZE", "NONE")
    },
    "softmax-loss-normalize-false": per_pixel(f"loss_param {{ {IGNORING} normalize: false }}"),
    "softmax-loss-all-ignored": Case(
        data(tops="data")
        + dummy("label", (4,), "value: -1")
        + dense("scores", "data")
        + softmax_loss(rest="loss_param { ignore_label: -1 }")
    ),
    "softmax-loss-capped": Case(
        data(transform="scale: 10") + dense("scores", "data") + softmax_loss(), "base_lr: 1e-8"
    ),
    "euclidean-both-sides": Case(
        STEM + dense("flat", "data", 480) + layer("EuclideanLoss", "loss", "x flat"),
        "base_lr: 0.001",
    ),
    "euclidean-on-labels": Case(
        data() + dense("guess", "data", 1) + layer("EuclideanLoss", "loss", "guess label"),
        "base_lr: 0.002",
    ),
    "accuracy-top-k": Case(SCORES + accuracy("top_k: 3")),
    "accuracy-per-class": Case(SCORES + accuracy(f"top_k: 2 {IGNORING}", "accuracy by_class")),
    "accuracy-per-pixel": Case(per_pixel("").net + accuracy("axis: -3"), "base_lr: 0.0005"),
}
