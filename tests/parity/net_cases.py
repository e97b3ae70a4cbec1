from tests.nets import (
    TEST_ONLY,
    TRAIN_ONLY,
    classify,
    conv,
    data,
    dense,
    dummy,
    given,
    in_place,
    layer,
    pool,
    softmax_loss,
)
from tests.parity.case import Case


def filled(filler, bias=None, outputs=6):
    """The snapshot of iteration 0 holds the fill. The last layer shows the stream in step."""
    fillers = f"weight_filler {{ {filler} }} bias_filler {{ {bias or filler} }}"
    net = (
        given(data=(1, 4, 6, 6))
        + conv("conv", "data", 6, "kernel_size: [3, 2] group: 2", fillers=fillers)
        + dense("wide", "conv", outputs, fillers=fillers)
        + dense("turned", "wide", 3, "transpose: true", fillers=fillers)
        + dense("last", "turned")
    )
    return unchanged(net)


def unchanged(net):
    return Case(net, "max_iter: 0", "display test_iter test_interval", bit_for_bit=True)


FILLERS = {
    "default": filled(""),
    "constant": filled("value: 0.3"),
    "uniform": filled('type: "uniform" min: -0.7 max: 0.2', 'type: "uniform"'),
    "uniform-to-zero": filled('type: "uniform" min: -1 max: 0', 'type: "uniform" max: 0'),
    "uniform-redrawn": filled('type: "uniform" min: 1000 max: 1000.001'),
    "gaussian": filled('type: "gaussian" mean: 0.1 std: 0.03'),
    # Enough draws to reach the rare branches of the ziggurat.
    "gaussian-large": filled('type: "gaussian" std: 0.01', outputs=20000),
    "sparse": filled('type: "gaussian" sparse: 2', 'type: "gaussian" sparse: 0'),
    "positive-unitball": filled('type: "positive_unitball"'),
    **{
        f"{kind}-{norm.lower()}": filled(f'type: "{kind}" variance_norm: {norm}')
        for kind in ("xavier", "msra")
        for norm in ("FAN_IN", "FAN_OUT", "AVERAGE")
    },
    # Sizes at which Caffe 1.0 and master agree.
    "bilinear": unchanged(
        given(data=(1, 2, 17, 17))
        + "".join(
            conv(
                f"conv{k}",
                "data",
                2,
                f"kernel_size: {k}",
                fillers='weight_filler { type: "bilinear" }',
            )
            for k in (4, 5, 8, 9, 12)
        )
    ),
}


def shown(net):
    """Every value of an unread top is logged, and these have at most six digits."""
    return Case(net, "max_iter: 4 test_iter: 1 test_interval: 2", bit_for_bit=True)


MEAN_FILE = 'mean_file: "data/colour.binaryproto" scale: 0.01'
ONES = dummy("ones", (2, 3, 2, 2), "value: 1")

DATA = {
    "crop-mirror-values": shown(data(batch=3, transform="crop_size: 2 mirror: true")),
    "crop-values": shown(data(batch=2, transform="crop_size: 3 mean_value: [1, 2, 3]")),
    "mirror-values": shown(data("floats", 1, "mirror: true", tops="data")),
    "dropout-masks": shown(
        ONES
        + layer("Dropout", "half", "ones")
        + layer("Dropout", "most", "ones", rest="dropout_param { dropout_ratio: 0.8 }")
    ),
    "dummy-values": shown(dummy("normal", (2, 5)) + dummy("flat", (7,), 'type: "uniform"')),
    "mean-file": Case(data(transform=MEAN_FILE) + classify("data")),
    "mean-file-crop-mirror": Case(
        data(transform=f"{MEAN_FILE} crop_size: 7 mirror: true") + classify("data")
    ),
    "mean-file-with-shape": Case(
        data(transform='mean_file: "data/modern.binaryproto" scale: 0.005') + classify("data")
    ),
    "channel-means": Case(
        data(transform="mean_value: [90, 120, 150] scale: 0.01") + classify("data")
    ),
    "batch-past-the-end": Case(data(batch=25) + classify("data")),
    "floats": Case(data("floats", 4, "") + classify("data")),
    "mixed-sizes-cropped": Case(
        data("mixed", 4, "crop_size: 6 mirror: true scale: 0.004") + classify("data")
    ),
    "mixed-sizes-one-by-one": Case(
        data("mixed", 1)
        + conv("conv", "data")
        + pool("halved", "conv", "kernel_size: 2 stride: 2")
        + pool("mean", "halved", "pool: AVE global_pooling: true")
        + classify("mean")
    ),
    "fields-caffe-ignores": Case(
        data().replace("backend", "rand_skip: 3 scale: 9 mirror: true prefetch: 2 backend")
        + classify("data")
    ),
    "two-sources": Case(
        data(transform="crop_size: 5 mirror: true scale: 0.004")
        + data("colour_test", transform="crop_size: 5 scale: 0.004", tops="other").replace(
            'name: "data"', 'name: "other"'
        )
        + layer("Concat", "both", "data other")
        + classify("both")
    ),
    "dummy": Case(
        layer(
            "DummyData",
            "dummy",
            tops="data label target",
            rest="dummy_data_param { shape { dim: [4, 7] } shape { dim: 4 } shape { dim: [4, 5] } "
            'data_filler { type: "gaussian" } data_filler { type: "uniform" max: 4.9 } '
            "data_filler { value: 0.5 } }",
        )
        + classify("data")
        + layer("EuclideanLoss", "distance", "scores target")
    ),
    "dummy-legacy": Case(
        layer(
            "DummyData",
            "dummy",
            tops="data target",
            rest="dummy_data_param { num: 3 channels: [4, 5] height: [2, 1] width: 1 "
            'data_filler { type: "msra" } }',
        )
        + dense("guess", "data")
        + layer("EuclideanLoss", "loss", "guess target")
    ),
    "input-zeros": Case(given(data=(3, 4), label=(3,)) + classify("data")),
    "input-dim": Case(
        'input: "data" input: "label" input_dim: [2, 3, 2, 2, 2, 1, 1, 1]' + classify("data")
    ),
}

START = data() + dense("hidden", "data", 6) + in_place("TanH", "hidden")


def twins(first, second):
    return Case(
        START
        + dense("left", "hidden", 6, rest=first)
        + in_place("TanH", "left")
        + dense("right", "left", 6, rest=second)
        + classify("right"),
        "clip_gradients: 1",
    )


def optional(name, rule):
    return layer(
        "Scale", name, "hidden", "hidden", f"{rule} scale_param {{ filler {{ value: 0.8 }} }}"
    )


RULED = (
    data()
    + dense("hidden", "data", 6)
    + optional("deep", "include { min_level: 2 }")
    + optional("shallow", "include { max_level: 1 }")
    + optional("both_stages", 'include { stage: "a" stage: "b" }')
    + optional("either", 'include { stage: "c" } include { phase: TEST }')
    + optional("not_a", 'include { not_stage: "a" }')
    + optional("dropped", 'exclude { phase: TEST } exclude { stage: "b" }')
    + classify("hidden")
)
CUT_BRANCH = (
    START
    + dense("side", "hidden", 6)
    + layer("Eltwise", "sum", "hidden side", rest="propagate_down: [true, false]")
    + dense("frozen", "sum", 6, rest="param { lr_mult: 0 } param { lr_mult: 0 }")
    + dense("scores", "frozen")
    + softmax_loss()
)

WIRING = {
    "rules": Case(RULED),
    "rules-by-flag": Case(RULED, flags="-level 2 -stage a,b"),
    "rules-by-state": Case(
        'state { stage: "a" level: 3 }' + RULED,
        'train_state { stage: "c" } test_state { level: 1 }',
    ),
    "layer-phase": Case(
        data()
        + dense("hidden", "data", 6, "bias_term: false")
        + in_place("BatchNorm", "hidden", "phase: TRAIN")
        + in_place("Dropout", "hidden", "phase: TRAIN")
        + layer("Dropout", "off", "hidden", rest="phase: TEST")
        + classify("off")
    ),
    "loss-weights": Case(
        START
        + dense("scores", "hidden")
        + softmax_loss(rest="loss_weight: 0.3")
        + dense("extra", "hidden")
        + softmax_loss("extra", "loss_weight: 2", name="Zloss")
        + dense("unused", "hidden")
        + softmax_loss("unused", "loss_weight: 0", name="silent"),
        "test_compute_loss: true",
    ),
    "loss-on-inner-blob": Case(
        data(batch=2)
        + dense("hidden", "data", 3)
        + layer("Sigmoid", "code", "hidden", rest="loss_weight: 0.2")
        + classify("code")
    ),
    "unnamed-loss": Case(
        START + dense("scores", "hidden") + layer("SoftmaxWithLoss", "loss", "scores label", ""),
        "test_compute_loss: true",
    ),
    "no-loss": Case(data(batch=2) + dense("scores", "data") + layer("Softmax", "prob", "scores")),
    "shared": twins(*['param { name: "w" } param { name: "b" lr_mult: 2 }'] * 2),
    "shared-adopts-multiplier": twins(
        'param { name: "w" decay_mult: 3 }', 'param { name: "w" lr_mult: 0.5 }'
    ),
    "shared-half-frozen": twins('param { name: "w" lr_mult: 0 }', 'param { name: "w" }'),
    "shared-permissive": Case(
        START
        + dense("down", "hidden", 4, rest='param { name: "w" }')
        + dense("up", "down", 6, rest='param { name: "w" share_mode: PERMISSIVE }')
        + classify("up")
    ),
    "tied-transpose": Case(
        START
        + dense("down", "hidden", 4, rest='param { name: "w" }')
        + dense("up", "down", 6, "transpose: true", 'param { name: "w" }')
        + classify("up")
    ),
    "propagate-down": Case(CUT_BRANCH, "clip_gradients: 1"),
    "propagate-down-in-place": Case(
        START + in_place("ReLU", "hidden", "propagate_down: false") + classify("hidden")
    ),
    "force-backward": Case(
        "force_backward: true " + CUT_BRANCH, 'clip_gradients: 1 type: "Adam" base_lr: 0.002'
    ),
    "inline-blobs": Case(
        START
        + dense(
            "given",
            "hidden",
            1,
            rest="blobs { shape { dim: [1, 6] } data: [1, -2, 3, 0.5, 0, 1] } "
            "blobs { shape { dim: 1 } double_data: 0.25 }",
        )
        + classify("given")
    ),
    "layers-of-one-phase": Case(
        START
        + dense("train_scores", "hidden", rest=TRAIN_ONLY)
        + softmax_loss("train_scores", TRAIN_ONLY)
        + dense("test_scores", "hidden", rest=TEST_ONLY)
        + softmax_loss("test_scores", TEST_ONLY)
    ),
    "awkward-names": Case(
        'name: "caf\\303\\251 \\"net\\"" '
        + data()
        + dense("block.1/3x3", "data", 6)
        + layer("ReLU", "train", "block.1/3x3", "block.1/3x3")
        + dense("forward", "block.1/3x3", 6)
        + layer("ReLU", "train", "forward", "forward")
        + classify("forward")
    ),
    "same-bottom-twice": Case(
        START
        + layer("Eltwise", "square", "hidden hidden", rest="eltwise_param { operation: PROD }")
        + classify("square")
    ),
    "harmless-in-place": Case(
        data()
        + conv("conv", "data")
        + layer("LRN", "a", "conv")
        + in_place("ReLU", "a")
        + dense("b", "a", 8)
        + in_place("ReLU", "b", "relu_param { negative_slope: 0.2 }")
        + in_place("Dropout", "b")
        + dense("c", "b", 8)
        + in_place("ReLU", "c")
        + in_place("TanH", "c")
        + dense("d", "c", 8)
        + in_place("Sigmoid", "d")
        + in_place("ReLU", "d", "relu_param { negative_slope: 0.2 }")
        + dense("e", "d", 8)
        + in_place("Dropout", "e")
        + in_place("TanH", "e")
        + in_place("ReLU", "e")
        + classify("e")
    ),
}
