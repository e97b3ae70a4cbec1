"""Five small Caffe nets of well-known designs, as the ports in ports/ were written from them."""

PARAMS = "param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }"


def layer(name, kind, bottoms, fields="", top=None):
    bottoms = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {bottoms} top: "{top or name}" {fields} }}\n'


def conv(name, bottom, outputs, kernel, more="", params=PARAMS):
    fields = (
        f'num_output: {outputs} kernel_size: {kernel} {more} weight_filler {{ type: "xavier" }}'
    )
    return layer(name, "Convolution", bottom, f"{params} convolution_param {{ {fields} }}")


def dense(name, bottom, outputs):
    fields = f'num_output: {outputs} weight_filler {{ type: "xavier" }}'
    return layer(name, "InnerProduct", bottom, f"{PARAMS} inner_product_param {{ {fields} }}")


def pool(name, bottom, method, kernel, stride, pad=0):
    fields = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"
    return layer(name, "Pooling", bottom, f"pooling_param {{ {fields} }}")


def over(blob, name, kind="ReLU", fields=""):
    return layer(name, kind, blob, fields, blob)


def lrn(name, bottom, fields):
    return layer(name, "LRN", bottom, f"lrn_param {{ beta: 0.75 {fields} }}")


def global_pool(name, bottom):
    return layer(name, "Pooling", bottom, "pooling_param { pool: AVE global_pooling: true }")


def normed(name, bottom, outputs, kernel, stride):
    more = f"stride: {stride} pad: {kernel // 2} bias_term: false"
    return (
        conv(name, bottom, outputs, kernel, more, "")
        + over(name, f"bn_{name}", "BatchNorm", "batch_norm_param { eps: 0.001 }")
        + over(name, f"scale_{name}", "Scale", "scale_param { bias_term: true }")
    )


def block(name, bottom, outputs, stride):
    shortcut = f"{name}_branch1" if stride > 1 else bottom
    return (
        (normed(shortcut, bottom, outputs, 1, stride) if stride > 1 else "")
        + normed(f"{name}_a", bottom, outputs, 3, stride)
        + over(f"{name}_a", f"{name}_a_relu")
        + normed(f"{name}_b", f"{name}_a", outputs, 3, 1)
        + layer(name, "Eltwise", f"{shortcut} {name}_b")
        + over(name, f"{name}_relu")
    )


def fire(name, bottom, outputs):
    parts = [("squeeze", bottom, 4, 1), ("e1", f"{name}/squeeze", outputs, 1)]
    parts.append(("e3", f"{name}/squeeze", outputs, 3))
    return "".join(
        conv(f"{name}/{part}", source, count, kernel, f"pad: {kernel // 2}")
        + over(f"{name}/{part}", f"{name}/relu_{part}")
        for part, source, count, kernel in parts
    ) + layer(f"{name}/concat", "Concat", f"{name}/e1 {name}/e3")


# Each has its input's shape, its layers, and the blob of its ten scores.
NETS = {
    "lenet": (
        (1, 28, 28),
        conv("conv1", "data", 6, 5)
        + pool("pool1", "conv1", "MAX", 2, 2)
        + conv("conv2", "pool1", 16, 5)
        + pool("pool2", "conv2", "MAX", 2, 2)
        + dense("ip1", "pool2", 64)
        + over("ip1", "relu1")
        + dense("ip2", "ip1", 10),
        "ip2",
    ),
    "alexnet": (
        (3, 67, 67),
        conv("conv1", "data", 8, 7, "stride: 2")
        + over("conv1", "relu1")
        + lrn("norm1", "conv1", "local_size: 5 alpha: 0.0001")
        + pool("pool1", "norm1", "MAX", 3, 2)
        + conv("conv2", "pool1", 16, 5, "pad: 2 group: 2")
        + over("conv2", "relu2")
        + lrn("norm2", "conv2", "local_size: 5 alpha: 0.0001")
        + pool("pool2", "norm2", "MAX", 3, 2)
        + conv("conv3", "pool2", 16, 3, "pad: 1")
        + over("conv3", "relu3")
        + conv("conv4", "conv3", 16, 3, "pad: 1")
        + over("conv4", "relu4")
        + pool("pool5", "conv4", "MAX", 3, 2)
        + dense("fc6", "pool5", 48)
        + over("fc6", "relu6")
        + over("fc6", "drop6", "Dropout", "dropout_param { dropout_ratio: 0.5 }")
        + dense("fc7", "fc6", 48)
        + over("fc7", "relu7")
        + over("fc7", "drop7", "Dropout", "dropout_param { dropout_ratio: 0.3 }")
        + dense("fc8", "fc7", 10),
        "fc8",
    ),
    "cifar": (
        (3, 32, 32),
        conv("conv1", "data", 8, 5, "pad: 2")
        + pool("pool1", "conv1", "MAX", 3, 2)
        + over("pool1", "relu1")
        + lrn("norm1", "pool1", "local_size: 3 alpha: 0.05 norm_region: WITHIN_CHANNEL")
        + conv("conv2", "norm1", 8, 5, "pad: 2")
        + over("conv2", "relu2", fields="relu_param { negative_slope: 0.1 }")
        + pool("pool2", "conv2", "AVE", 3, 2)
        + conv("conv3", "pool2", 16, 5, "pad: 2")
        + over("conv3", "relu3")
        + pool("pool3", "conv3", "AVE", 3, 1, 1)
        + dense("ip1", "pool3", 10),
        "ip1",
    ),
    "resnet": (
        (3, 32, 32),
        normed("conv1", "data", 8, 3, 1)
        + over("conv1", "conv1_relu")
        + pool("pool1", "conv1", "MAX", 3, 2)
        + block("res2a", "pool1", 8, 1)
        + block("res2b", "res2a", 8, 1)
        + block("res3a", "res2b", 16, 2)
        + global_pool("pool5", "res3a")
        + dense("fc", "pool5", 10),
        "fc",
    ),
    "squeezenet": (
        (3, 33, 33),
        conv("conv1", "data", 8, 3, "stride: 2")
        + over("conv1", "relu_conv1")
        + pool("pool1", "conv1", "MAX", 3, 2)
        + fire("fire2", "pool1", 8)
        + fire("fire3", "fire2/concat", 8)
        + pool("pool3", "fire3/concat", "MAX", 3, 2)
        + fire("fire4", "pool3", 12)
        + over("fire4/concat", "drop9", "Dropout", "dropout_param { dropout_ratio: 0.5 }")
        + conv("conv10", "fire4/concat", 10, 1)
        + over("conv10", "relu_conv10")
        + global_pool("pool10", "conv10"),
        "pool10",
    ),
}

STEPS = 'base_lr: 0.01 lr_policy: "step" stepsize: 100 gamma: 0.1 max_iter: 300 momentum: 0.9'
SOLVERS = {
    "lenet": f"{STEPS} weight_decay: 0.0005",
    "alexnet": 'type: "Adam" base_lr: 0.001 lr_policy: "fixed" max_iter: 300 momentum: 0.9',
}


def dims(shape):
    return f"shape {{ {' '.join(f'dim: {dim}' for dim in shape)} }}"


def deploy(name):
    shape, layers, scores = NETS[name]
    data = layer("data", "Input", "", f"input_param {{ {dims((2, *shape))} }}")
    return data + layers + layer("prob", "Softmax", scores)


def train(name):
    shape, layers, scores = NETS[name]
    shapes = f"{dims((4, *shape))} {dims([4])}"
    data = layer("data", "Input", "", f"input_param {{ {shapes} }}", 'data" top: "label')
    return data + layers + layer("loss", "SoftmaxWithLoss", f"{scores} label")
