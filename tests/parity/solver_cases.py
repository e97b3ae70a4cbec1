from tests.nets import (
    PERCEPTRON,
    TEST_ONLY,
    TRAIN_ONLY,
    classify,
    conv,
    data,
    dense,
    in_place,
    layer,
    pool,
    softmax_loss,
)
from tests.parity.case import Case

# Multipliers, a frozen blob, statistics and a layer off the loss's path: all are in the history.
VARIED = (
    data()
    + dense("hidden", "data", 6, "bias_term: false", "param { lr_mult: 2 decay_mult: 0.5 }")
    + in_place("BatchNorm", "hidden")
    + dense("frozen", "hidden", 6, rest="param { lr_mult: 0 } param { decay_mult: 0 }")
    + in_place("TanH", "frozen")
    + dense("aside", "frozen", 1, fillers="weight_filler { value: 0.1 } bias_filler { value: 3 }")
    + classify("frozen")
)
CUT = 'lr_policy: "step" stepsize: 2 gamma: 0.5'

SOLVERS = {
    "sgd": Case(VARIED, CUT),
    "sgd-plain": Case(without="momentum weight_decay"),
    "nesterov": Case(VARIED, f'type: "Nesterov" {CUT}'),
    "adagrad": Case(VARIED, f'type: "AdaGrad" delta: 0.01 {CUT}', "momentum"),
    "rmsprop": Case(VARIED, f'type: "RMSProp" rms_decay: 0.9 base_lr: 0.002 {CUT}', "momentum"),
    "adadelta": Case(VARIED, f'type: "AdaDelta" momentum: 0.95 base_lr: 1 delta: 1e-6 {CUT}'),
    "adadelta-no-momentum": Case(solver='type: "AdaDelta" base_lr: 1', without="momentum"),
    "adam": Case(VARIED, f'type: "Adam" base_lr: 0.005 {CUT}'),
    "adam-large-delta": Case(solver='type: "Adam" momentum: 0.5 momentum2: 0.555 delta: 0.1'),
    "adam-no-momentum": Case(solver='type: "Adam" base_lr: 0.001', without="momentum"),
    "enum-type": Case(solver="solver_type: NESTEROV"),
}

POLICIES = {
    "fixed": Case(),
    "step": Case(solver='lr_policy: "step" stepsize: 5 gamma: 0.1 max_iter: 20 base_lr: 0.005'),
    "exp": Case(solver='lr_policy: "exp" gamma: 0.8'),
    "inv": Case(solver='lr_policy: "inv" gamma: 0.3 power: 0.75'),
    "poly": Case(solver='lr_policy: "poly" power: 1.5'),
    "sigmoid": Case(solver='lr_policy: "sigmoid" gamma: 0.7 stepsize: 3'),
    "sigmoid-falling": Case(solver='lr_policy: "sigmoid" gamma: -0.7 stepsize: 3'),
    "multistep": Case(solver='lr_policy: "multistep" gamma: 0.3 stepvalue: [2, 5, 9]'),
    "multistep-crowded": Case(solver='lr_policy: "multistep" gamma: 0.5 stepvalue: [0, 3, 3, 1]'),
}

BODY = dense("hidden", "data", 6) + in_place("TanH", "hidden") + classify("hidden")
STAGED = (
    data(rest=TRAIN_ONLY)
    + data("colour_test", 3, rest='include { phase: TEST stage: "held-out" }')
    + data(batch=5, rest='include { phase: TEST not_stage: "held-out" }')
    + BODY
)

FIELDS = {
    "iter-size": Case(VARIED, "iter_size: 3"),
    "clip": Case(VARIED, "clip_gradients: 3 display: 4"),
    "clip-iter-size-adam": Case(
        solver='clip_gradients: 9 iter_size: 2 type: "Adam" base_lr: 0.002'
    ),
    "clip-multistep": Case(
        solver='clip_gradients: 1 lr_policy: "multistep" gamma: 0.5 stepvalue: 4 display: 5'
    ),
    "l1": Case(VARIED, 'regularization_type: "L1"'),
    "average-loss": Case(solver="average_loss: 4 max_iter: 9"),
    "average-loss-sparse-display": Case(solver="average_loss: 3 display: 4 max_iter: 8"),
    "no-display-or-test": Case(without="display test_iter test_interval"),
    "uneven-end": Case(solver="max_iter: 7 display: 2 snapshot: 3"),
    "snapshots": Case(VARIED, "snapshot: 2"),
    "no-last-snapshot": Case(solver="snapshot: 4 snapshot_after_train: false"),
    "snapshot-diff": Case(VARIED, "snapshot_diff: true"),
    "snapshot-diff-adam": Case(solver='snapshot_diff: true type: "Adam" base_lr: 0.002'),
    "test-settings": Case(solver="test_initialization: false test_compute_loss: true"),
    "cpu-mode": Case(solver="solver_mode: CPU layer_wise_reduce: false debug_info: false"),
    "large-seed": Case(solver="random_seed: 4294967299"),
    "test-states": Case(
        STAGED, 'test_iter: [2, 3] test_state { stage: "held-out" } test_state { level: 1 }'
    ),
    "separate-files": Case(
        data() + dense("hidden", "data", 6) + dense("scores", "hidden") + softmax_loss(),
        'train_net: "net.prototxt" test_net: "test.prototxt"',
        "net",
        files={"test.prototxt": 'name: "held out" ' + data("colour_test") + BODY},
    ),
    "inline-net": Case(solver=f'net_param {{ name: "inline" {PERCEPTRON} }}', without="net"),
    "inline-train-net": Case(
        solver=f"train_net_param {{ {PERCEPTRON} }} test_net_param {{ {PERCEPTRON} }}",
        without="net",
    ),
    "three-kinds-of-test-net": Case(
        solver='test_iter: [1, 2, 3] test_net: "test.prototxt" '
        f"test_net_param {{ {data('colour_test', 2) + BODY} }}",
        files={"test.prototxt": data("colour_test", 3) + BODY},
    ),
}

# A database stays on the device from its 50th batch, a tape starts at the 60th pass, and losses
# are read back every 100 iterations. The rate is small, so that rounding does not grow.
SLOWLY = "max_iter: 300 base_lr: 0.0002"
AUGMENTED = (
    data(transform="crop_size: 8 mirror: true scale: 0.01 mean_value: 120")
    + conv("c", "data", options="kernel_size: 3 bias_term: false")
    + in_place("BatchNorm", "c")
    + in_place("Scale", "c", "scale_param { bias_term: true }")
    + in_place("TanH", "c")
    + pool("p", "c", "pool: AVE kernel_size: 3 stride: 2")
    + in_place("Dropout", "p")
    + classify("p")
)
LONG = {
    "clip-rare-display": Case(solver=f"{SLOWLY} clip_gradients: 1 display: 150 test_interval: 300"),
    "clip-alone": Case(
        solver=f"{SLOWLY} clip_gradients: 4", without="display test_iter test_interval"
    ),
    "augmented": Case(
        AUGMENTED,
        f"{SLOWLY} display: 40 average_loss: 130 test_interval: 50 test_iter: 15 snapshot: 110 "
        'lr_policy: "inv" gamma: 0.01 power: 0.75',
    ),
    "adam-iter-size": Case(
        VARIED,
        'max_iter: 300 base_lr: 2e-5 type: "Adam" iter_size: 3 display: 101 test_interval: 7 '
        'lr_policy: "multistep" gamma: 0.5 stepvalue: [60, 100, 201]',
    ),
}

# The recorder keeps the snapshots of these runs whole, as data/by_caffe/<name>_iter_3.*.
ORIGINS = {
    "sgd": Case(VARIED, 'max_iter: 3 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 5]'),
    "adam": Case(VARIED, 'max_iter: 3 type: "Adam" base_lr: 0.005 random_seed: 8'),
}
RENAMED = VARIED.replace('"scores"', '"new_scores"') + dense("probe", "data", 1, rest=TEST_ONLY)
SGD_MODEL, ADAM_MODEL = (f"data/by_caffe/{name}_iter_3.caffemodel" for name in ORIGINS)

RESTARTS = {
    "resume-sgd": Case(
        VARIED,
        'max_iter: 8 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 5] average_loss: 2',
        flags="-snapshot data/by_caffe/sgd_iter_3.solverstate",
    ),
    "resume-adam": Case(
        VARIED + layer("Dropout", "drop", "aside"),
        'max_iter: 8 type: "Adam" base_lr: 0.005',
        flags="-snapshot data/by_caffe/adam_iter_3.solverstate",
    ),
    "weights": Case(RENAMED, "random_seed: 9", flags=f"-weights {SGD_MODEL}"),
    "two-weights": Case(VARIED, "random_seed: 9", flags=f"--weights={SGD_MODEL},{ADAM_MODEL}"),
}
