"""The benchmark's nets that `caffelike zoo` lacks, after their papers."""

from dataclasses import replace

from caffelike.experiments.zoo.design import CIFAR, IMAGENET, Design, ZooModel
from caffelike.experiments.zoo.stack import Stack
from tools.plain_loops import FIRES, INCEPTIONS, SEPARABLES, VGG_STAGES

VOC_CLASSES = 21


def _rectified(net: Stack, name: str, bottom: str, *shape: int) -> str:
    return net.in_place("ReLU", net.convolution(name, bottom, *shape))


def _normalised(net: Stack, name: str, bottom: str, *shape: int, **settings: int) -> str:
    blob = net.convolution(name, bottom, *shape, bias_term=False, **settings)
    return net.in_place("ReLU", net.normalise(blob))


def _hidden(net: Stack, name: str, bottom: str, width: int, dropout: float) -> str:
    return net.dropout(net.in_place("ReLU", net.dense(name, bottom, width)), dropout)


def _pool(net: Stack, name: str, bottom: str, kind: str, kernel: int, stride: int, pad=0) -> str:
    block = {"pool": kind, "kernel_size": kernel, "stride": stride, "pad": pad}
    return net.add("Pooling", name, [bottom], pooling_param=block)


def _cifar10_quick(net: Stack, design: Design) -> str:
    blob = net.in_place("ReLU", net.max_pool("pool1", net.convolution("conv1", "data", 32, 5), 3))
    for number, width in (2, 32), (3, 64):
        blob = _rectified(net, f"conv{number}", blob, width, 5)
        blob = _pool(net, f"pool{number}", blob, "AVE", 3, 2)
    return net.dense("scores", net.dense("hidden", blob, 64), design.classes)


def _vgg_stages(net: Stack, first_pad: int = 1) -> str:
    blob = "data"
    for stage, (width, depth) in enumerate(VGG_STAGES, 1):
        for number in range(1, depth + 1):
            pad = first_pad if blob == "data" else 1
            blob = _rectified(net, f"conv{stage}_{number}", blob, width, 3, 1, pad)
        blob = net.max_pool(f"pool{stage}", blob, 2)
    return blob


def _vgg(net: Stack, design: Design) -> str:
    blob = _hidden(net, "fc6", _vgg_stages(net), 4096, 0.5)
    return net.dense("scores", _hidden(net, "fc7", blob, 4096, 0.5), design.classes)


def _inception(net: Stack, name: str, blob: str, widths: tuple[int, ...]) -> str:
    direct, before_3, after_3, before_5, after_5, pooled = widths
    branches = [_rectified(net, f"{name}_1x1", blob, direct, 1)]
    for kernel, before, after in (3, before_3, after_3), (5, before_5, after_5):
        reduced = _rectified(net, f"{name}_reduce{kernel}", blob, before, 1)
        branches.append(_rectified(net, f"{name}_conv{kernel}", reduced, after, kernel))
    pool = _pool(net, f"{name}_pool", blob, "MAX", 3, 1, 1)
    return net.add("Concat", name, [*branches, _rectified(net, f"{name}_proj", pool, pooled, 1)])


def _googlenet(net: Stack, design: Design) -> str:
    is_deployed, lrn = net.layers[0].type == "Input", {"alpha": 0.0001}
    blob = net.max_pool("pool1", _rectified(net, "conv1", "data", 64, 7, 2), 3)
    blob = _rectified(net, "reduce2", net.add("LRN", "norm1", [blob], lrn_param=lrn), 64, 1)
    blob = net.add("LRN", "norm2", [_rectified(net, "conv2", blob, 192, 3)], lrn_param=lrn)
    for name, widths in INCEPTIONS.items():
        if name.endswith("a"):
            blob = net.max_pool(f"pool_{name}", blob, 3)
        blob = _inception(net, f"inception_{name}", blob, widths)
        if name in ("4a", "4d") and not is_deployed:
            side = _pool(net, f"side_{name}", blob, "AVE", 5, 3)
            side = _rectified(net, f"{side}_1x1", side, 128, 1)
            side = _hidden(net, f"{side}_fc", side, 1024, 0.7)
            scores = net.dense(f"scores_{name}", side, design.classes)
            net.add("SoftmaxWithLoss", f"loss_{name}", [scores, "label"], loss_weight=[0.3])
    return net.dense("scores", net.dropout(net.global_average("pool", blob), 0.4), design.classes)


def _squeezenet(net: Stack, design: Design) -> str:
    blob = _rectified(net, "conv1", "data", 64, 3, 2, 0)
    for number, (width, pools_first) in enumerate(FIRES, 2):
        if pools_first:
            blob = net.max_pool(f"pool{number - 1}", blob, 3)
        blob = _rectified(net, f"squeeze{number}", blob, width, 1)
        halves = [_rectified(net, f"expand{number}_{k}", blob, 4 * width, k) for k in (1, 3)]
        blob = net.add("Concat", f"fire{number}", halves)
    blob = _rectified(net, "conv10", net.dropout(blob, 0.5), design.classes, 1)
    return net.global_average("scores", blob)


def _separables(net: Stack) -> str:
    blob, inputs = _normalised(net, "conv0", "data", 32, 3, 2), 32
    for number, (width, stride) in enumerate(SEPARABLES, 1):
        blob = _normalised(net, f"conv{number}_dw", blob, inputs, 3, stride, group=inputs)
        blob, inputs = _normalised(net, f"conv{number}", blob, width, 1), width
    return blob


def _mobilenet(net: Stack, design: Design) -> str:
    return net.convolution(
        "scores", net.global_average("pool", _separables(net)), design.classes, 1
    )


def mobilenet_ssd(net: Stack) -> None:
    """From `data` and `label` to the loss."""
    scales = ["conv11", _separables(net)]
    for number, width in enumerate([256, 128, 128, 64], 14):
        blob = _normalised(net, f"conv{number}_1", scales[-1], width, 1)
        scales.append(_normalised(net, f"conv{number}_2", blob, 2 * width, 3, 2))
    sizes = 60, 105, 150, 195, 240, 285, 300
    for index, scale in enumerate(scales):
        boxes = {"min_size": [sizes[index]], "aspect_ratio": [2], "variance": [0.1, 0.1, 0.2, 0.2]}
        if index:
            boxes |= {"max_size": [sizes[index + 1]], "aspect_ratio": [2, 3]}
        net.add("PriorBox", f"{scale}_priors", [scale, "data"], prior_box_param=boxes)
        for head, values in ("loc", 4), ("conf", VOC_CLASSES):
            blob = net.convolution(f"{scale}_{head}_maps", scale, values * (6 if index else 3), 1)
            blob = net.add("Permute", f"{blob}_last", [blob], permute_param={"order": [0, 2, 3, 1]})
            net.add("Flatten", f"{scale}_{head}", [blob])
    heads = [
        net.add("Concat", head, [f"{x}_{head}" for x in scales], concat_param={"axis": axis})
        for head, axis in (("loc", 1), ("conf", 1), ("priors", 2))
    ]
    net.add(
        "MultiBoxLoss",
        "loss",
        [*heads, "label"],
        propagate_down=[True, True, False, False],
        multibox_loss_param={"num_classes": VOC_CLASSES, "code_type": "CENTER_SIZE"},
    )


def fcn_8s(net: Stack) -> None:
    """From `data` and `label` to the loss."""

    def enlarge(blob: str, factor: int) -> str:
        block = {"num_output": VOC_CLASSES, "kernel_size": [2 * factor], "stride": [factor]}
        block |= {"bias_term": False, "weight_filler": net.filler}
        frozen = [{"lr_mult": 0}]
        return net.add("Deconvolution", f"{blob}_up", [blob], param=frozen, convolution_param=block)

    def crop(blob: str, like: str, offset: int) -> str:
        return net.add("Crop", f"{blob}_crop", [blob, like], crop_param={"offset": [offset]})

    blob = _vgg_stages(net, first_pad=100)
    for name, kernel in ("fc6", 7), ("fc7", 1):
        blob = net.dropout(_rectified(net, name, blob, 4096, kernel, 1, 0), 0.5)
    blob = net.convolution("scores5", blob, VOC_CLASSES, 1)
    for stage, offset in (4, 5), (3, 9):
        coarse = enlarge(blob, 2)
        fine = net.convolution(f"scores{stage}", f"pool{stage}", VOC_CLASSES, 1)
        blob = net.add("Eltwise", f"fused{stage}", [coarse, crop(fine, coarse, offset)])
    net.add("SoftmaxWithLoss", "loss", [crop(enlarge(blob, 8), "data", 31), "label"])


# Without BatchNorm, these nets stay finite only if their inputs are of about unit size.
_SMALL = Design(**CIFAR, filler="xavier", batch_size=100)
_LARGE = Design(**IMAGENET, input_size=(3, 224, 224), filler="xavier", batch_size=32, scale=1 / 64)
MODELS = {
    "cifar10-quick": ZooModel("CIFAR-10 quick", replace(_SMALL, mirror=False), _cifar10_quick, {}),
    "googlenet": ZooModel("GoogLeNet", _LARGE, _googlenet, {}),
    "vgg-16": ZooModel("VGG-16", _LARGE, _vgg, {}),
    "squeezenet": ZooModel(
        "SqueezeNet", replace(_LARGE, input_size=(3, 227, 227)), _squeezenet, {}
    ),
    "mobilenet": ZooModel("MobileNet", _LARGE, _mobilenet, {}),
}
