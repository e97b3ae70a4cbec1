from tests.nets import TEST_ONLY, classify, conv, data, dense, in_place, layer, pool, softmax_loss
from tests.parity.case import Case
from tests.workspace import ROOT


def alexnet():
    def fillers(std, bias=0.0):
        return f'weight_filler {{ type: "gaussian" std: {std} }} bias_filler {{ value: {bias} }}'

    rates = "param { lr_mult: 1 decay_mult: 1 } param { lr_mult: 2 decay_mult: 0 }"
    lrn = "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }"
    net = data("large", 8, 'crop_size: 35 mirror: true mean_file: "data/large.binaryproto"')
    blob = "data"
    for number, (outputs, options, std, bias) in enumerate(
        [
            (8, "kernel_size: 5 stride: 2", 0.01, 0),
            (12, "kernel_size: 5 pad: 2 group: 2", 0.03, 0.1),
            (16, "kernel_size: 3 pad: 1", 0.05, 0),
            (16, "kernel_size: 3 pad: 1 group: 2", 0.1, 0.1),
            (12, "kernel_size: 3 pad: 1 group: 2", 0.1, 0.1),
        ],
        start=1,
    ):
        net += conv(f"conv{number}", blob, outputs, options, rates, fillers(std, bias))
        blob = f"conv{number}"
        net += in_place("ReLU", blob)
        if number <= 2:
            net += layer("LRN", f"norm{number}", blob, rest=lrn)
            blob = f"norm{number}"
        if number in (1, 2, 5):
            net += pool(f"pool{number}", blob, "kernel_size: 3 stride: 2")
            blob = f"pool{number}"
    for name in ("fc6", "fc7"):
        net += dense(name, blob, 32, rest=rates, fillers=fillers(0.1, 0.1))
        net += in_place("ReLU", name) + in_place("Dropout", name)
        blob = name
    return net + classify(blob)


def wide_resnet(filler):
    """Depth 10: one pre-activation block in each of three groups."""

    def convolve(name, bottom, outputs, kernel=3, stride=1):
        options = f"kernel_size: {kernel} pad: {kernel // 2} stride: {stride} bias_term: false"
        return conv(name, bottom, outputs, options, fillers=f'weight_filler {{ type: "{filler}" }}')

    def activate(name, bottom):
        return (
            layer("BatchNorm", name, bottom)
            + in_place("Scale", name, "scale_param { bias_term: true }")
            + in_place("ReLU", name)
        )

    net = data("large", 8, "crop_size: 12 mirror: true mean_value: 128 scale: 0.015")
    net += convolve("sum0", "data", 4)
    for i, (width, stride) in enumerate([(8, 1), (16, 2), (32, 2)], start=1):
        net += activate(f"in{i}", f"sum{i - 1}") + convolve(f"a{i}", f"in{i}", width, 3, stride)
        net += activate(f"mid{i}", f"a{i}")
        net += in_place("Dropout", f"mid{i}", "dropout_param { dropout_ratio: 0.3 }")
        net += convolve(f"b{i}", f"mid{i}", width) + convolve(
            f"skip{i}", f"in{i}", width, 1, stride
        )
        net += layer("Eltwise", f"sum{i}", f"b{i} skip{i}")
    net += activate("out", "sum3") + pool("mean", "out", "pool: AVE global_pooling: true")
    top5 = f"accuracy_param {{ top_k: 5 }} {TEST_ONLY}"
    return (
        net
        + dense("scores", "mean", 27)
        + softmax_loss()
        + layer("Accuracy", "top1", "scores label", rest=TEST_ONLY)
        + layer("Accuracy", "top5", "scores label", rest=top5)
    )


# The settings of Park and Kim's comparison of initialisations and update rules (2018).
DECAY = "weight_decay: 0.0005"
STEPS = 'lr_policy: "step" gamma: 0.94 stepsize: 10000 average_loss: 1000'
WRN_SOLVERS = {
    "SGD": f'base_lr: 0.001 {DECAY} momentum: 0.9 lr_policy: "inv" gamma: 0.0001 power: 0.75',
    "AdaGrad": f"base_lr: 0.01 {DECAY}",
    "RMSProp": f"base_lr: 0.01 {DECAY} rms_decay: 0.9 delta: 1.0 {STEPS}",
    "AdaDelta": f"base_lr: 1.0 {DECAY} momentum: 0.99 delta: 1e-8",
    "Nesterov": f"base_lr: 0.01 {DECAY} momentum: 0.9 {STEPS}",
    "Adam": "base_lr: 0.001 momentum: 0.9 momentum2: 0.99",
}

MODELS = {
    "lenet": Case(
        (ROOT / "prototxt/lenet/train_val.prototxt").read_text(),
        f'base_lr: 0.01 {DECAY} lr_policy: "inv" gamma: 0.0001 power: 0.75',
    ),
    "alexnet": Case(alexnet(), f'base_lr: 0.002 {DECAY} lr_policy: "step" gamma: 0.1 stepsize: 4'),
    # Wide enough for Winograd's backward pass.
    "wide-convolutions": Case(
        data(batch=16)
        + conv("first", "data", 96, "kernel_size: 1")
        + conv("five", "first", 96, "kernel_size: 5 pad: 2 group: 2")
        + in_place("ReLU", "five")
        + conv("three", "five", 64, "kernel_size: 3 pad: 1")
        + pool("pooled", "three", "pool: AVE kernel_size: 4 stride: 4")
        + classify("pooled")
    ),
    **{
        f"wrn-{kind.lower()}-{filler}": Case(
            wide_resnet(filler), f'type: "{kind}" {settings}', "momentum weight_decay"
        )
        for kind, settings in WRN_SOLVERS.items()
        for filler in ("xavier", "msra")
    },
}
