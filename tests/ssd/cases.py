"""Small detectors that SSD's fork, or the one that a case's name begins with, has trained too."""

from tests.nets import TEST_ONLY, TRAIN_ONLY, conv, in_place, layer
from tests.parity.case import Case

MEAN = "scale: 0.02 mean_value: [104, 117, 123]"
WARP = "resize_param { height: 32 width: 32 }"
ALL_MODES = "interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4]"
DISTORT = """distort_param {
  brightness_prob: 0.5 brightness_delta: 32 hue_prob: 0.5 hue_delta: 18 random_order_prob: 0.3
  contrast_prob: 0.5 contrast_lower: 0.5 contrast_upper: 1.5
  saturation_prob: 0.5 saturation_lower: 0.5 saturation_upper: 1.5 }"""
EXPAND = "expand_param { prob: 0.5 max_expand_ratio: 3 }"
CENTRE = "emit_constraint { emit_type: CENTER }"
AUGMENT = f"mirror: true resize_param {{ height: 32 width: 32 {ALL_MODES} }} {CENTRE}"
CODING = "code_type: CENTER_SIZE"
SIZES = 'name_size_file: "data/sizes.txt"'
FROZEN = "propagate_down: [true, true, false, false]"


def sampler(constraint, most=1):
    shape = "min_scale: 0.3 max_scale: 1 min_aspect_ratio: 0.5 max_aspect_ratio: 2"
    return (
        f"batch_sampler {{ sampler {{ {shape} }} sample_constraint {{ {constraint} }} "
        f"max_sample: {most} max_trials: 20 }}"
    )


SAMPLERS = "batch_sampler { max_sample: 1 max_trials: 1 }" + "".join(
    map(sampler, ["min_jaccard_overlap: 0.1", "min_jaccard_overlap: 0.7", "max_jaccard_overlap: 1"])
)


def annotated(source, transform=WARP, samplers="", batch=3, rest="", mean=MEAN):
    settings = f'data_param {{ source: "data/{source}" backend: LMDB batch_size: {batch} }}'
    blocks = f"transform_param {{ {mean} {transform} }} annotated_data_param {{ {samplers} }}"
    return layer("AnnotatedData", "data", "", "data label", f"{settings} {blocks} {rest}")


def head(name, width):
    """So many values for each prior, from both scales."""
    text = ""
    for scale in ("fine", "coarse"):
        text += conv(f"{name}_{scale}", scale, 4 * width, "kernel_size: 3 pad: 1")
        order = "permute_param { order: [0, 2, 3, 1] }"
        text += layer("Permute", f"{name}_{scale}_last", f"{name}_{scale}", rest=order)
        text += layer("Flatten", f"{name}_{scale}_flat", f"{name}_{scale}_last")
    return text + layer("Concat", name, f"{name}_fine_flat {name}_coarse_flat")


def body(prior="", heads=(("loc", 4), ("conf", 4))):
    text = conv("fine", "data", 6, "kernel_size: 5 stride: 6 pad: 2") + in_place("ReLU", "fine")
    text += conv("coarse", "fine", 6, "kernel_size: 3 stride: 2 pad: 1")
    for scale, size in (("fine", 9), ("coarse", 17)):
        fields = f"min_size: {size} max_size: {size + 7} aspect_ratio: 2 {prior}"
        block = f"prior_box_param {{ {fields} variance: [0.1, 0.1, 0.2, 0.2] }}"
        text += layer("PriorBox", f"{scale}_priors", f"{scale} data", rest=block)
    text += layer("Concat", "priors", "fine_priors coarse_priors", rest="concat_param { axis: 2 }")
    return text + "".join(head(*each) for each in heads)


def softmax(scores, classes=4, rest=""):
    shape = f"reshape_param {{ shape {{ dim: [0, -1, {classes}] }} }} {rest}"
    return (
        layer("Reshape", f"{scores}_rows", scores, rest=shape)
        + layer(
            "Softmax",
            f"{scores}_prob",
            f"{scores}_rows",
            rest=f"softmax_param {{ axis: 2 }} {rest}",
        )
        + layer("Flatten", f"{scores}_flat", f"{scores}_prob", rest=rest)
    )


def loss(fields=CODING, rest=FROZEN, name="loss", bottoms="loc conf priors label", classes=4):
    block = f"multibox_loss_param {{ num_classes: {classes} {fields} }} {rest} {TRAIN_ONLY}"
    return layer("MultiBoxLoss", name, bottoms, rest=block)


def scoring(output=CODING, evaluate="", bottoms="loc conf_flat priors"):
    limits = "nms_param { nms_threshold: 0.45 top_k: 60 } keep_top_k: 40 confidence_threshold: 0.1"
    found = f"detection_output_param {{ num_classes: 4 {limits} {output} }} {TEST_ONLY}"
    judged = f"detection_evaluate_param {{ num_classes: 4 overlap_threshold: 0.3 {evaluate} }}"
    return (
        softmax("conf", rest=TEST_ONLY)
        + layer("DetectionOutput", "found", bottoms, rest=found)
        + layer("DetectionEvaluate", "detection_eval", "found label", rest=f"{judged} {TEST_ONLY}")
    )


def saving(kind, rest=""):
    files = f'output_directory: "results" label_map_file: "data/labels.prototxt" {SIZES}'
    form = f'output_name_prefix: "found_" output_format: "{kind}"'
    return f"{CODING} save_output_param {{ {files} {form} {rest} }}"


def case(train=None, test=None, layers=None, losses=None, scores=None, solver=""):
    net = annotated(**{"source": "train", "rest": TRAIN_ONLY, **(train or {})})
    net += annotated(**{"source": "test", "rest": TEST_ONLY, **(test or {})})
    net += (layers or body()) + (losses or loss()) + (scores or scoring())
    common = 'base_lr: 0.005 test_iter: 3 eval_type: "detection" solver_mode: CPU'
    return Case(net, f"{common} {solver}")


def transformed(transform, **others):
    return case({"transform": transform, **others})


def with_loss(fields, **others):
    return case(losses=loss(f"{CODING} {fields}"), **others)


def coded(name):
    return case(losses=loss(f"code_type: {name}"), scores=scoring(f"code_type: {name}"))


def per_class(fields):
    unshared = f"{CODING} share_location: false"
    return case(
        layers=body(heads=[("loc", 16), ("conf", 4)]),
        losses=loss(f"{unshared} mining_type: NONE {fields}", f"{FROZEN} loss_weight: 0.1"),
        scores=scoring(unshared),
    )


def padded(fields):
    return f"resize_param {{ height: 32 width: 32 resize_mode: FIT_LARGE_SIZE_AND_PAD {fields} }}"


def noisy(fields):
    return transformed(f"{WARP} noise_param {{ {fields} }}")


def refined(fields=""):
    objectness = f"{CODING} objectness_score: 0.45"
    second = "loc conf priors label first_conf_flat first_loc"
    return case(
        {"transform": AUGMENT, "samplers": SAMPLERS},
        layers=body(heads=[("first_loc", 4), ("first_conf", 2), ("loc", 4), ("conf", 4)])
        + softmax("first_conf", 2),
        losses=loss(objectness, FROZEN, "first_loss", "first_loc first_conf priors label", 2)
        + loss(
            f"{objectness} {fields}", f"{FROZEN} propagate_down: [false, false]", bottoms=second
        ),
        scores=scoring(objectness, SIZES, "loc conf_flat priors first_conf_flat first_loc"),
    )


SMALL_SIDE = "resize_param { height: 32 width: 32 resize_mode: FIT_SMALL_SIZE %s }"
OWN_SCALE = SMALL_SIDE % "height_scale: 30 width_scale: 30"
NMS = "nms_param { nms_threshold: 0.3 top_k: 50 }"
CASES = {
    "plain": case(),
    "augmented": case(
        {"transform": f"{AUGMENT} {DISTORT} {EXPAND}", "samplers": SAMPLERS},
        scores=scoring(saving("VOC"), f"{SIZES} evaluate_difficult_gt: false"),
        solver='ap_version: "11point" show_per_class_result: true',
    ),
    "resized": transformed(AUGMENT),
    "distorted": transformed(f"{WARP} {DISTORT}"),
    "expanded": transformed(f"{WARP} {EXPAND}"),
    "coverage": transformed(
        f"{WARP} emit_constraint {{ emit_type: MIN_OVERLAP emit_overlap: 0.4 }}",
        samplers=sampler("min_object_coverage: 1", 2)
        + sampler("min_sample_coverage: 0.5 min_object_coverage: 0.9"),
    ),
    "cropped": transformed("mirror: true crop_h: 30 crop_w: 36 " + CENTRE),
    "raw": transformed(f"mirror: true crop_size: 32 {EXPAND} {DISTORT}", source="raw"),
    "mean-file": transformed(AUGMENT, mean='scale: 0.02 mean_file: "data/mean.binaryproto"'),
    "padded": case(
        {"transform": padded("pad_value: [10, 100, 200]")},
        {"transform": padded("pad_mode: MIRRORED")},
        scores=scoring(saving("COCO", padded("")), f"{SIZES} {padded('')}"),
        solver='ap_version: "MaxIntegral"',
    ),
    "small-side": case(
        {"transform": SMALL_SIDE % "", "batch": 1},
        {"transform": OWN_SCALE, "batch": 1},
        scores=scoring(saving("ILSVRC", OWN_SCALE), f"{SIZES} {OWN_SCALE}"),
    ),
    "noise": noisy(
        "gauss_blur: true hist_eq: true erode: true inverse: true convert_to_hsv: true "
        "saltpepper: true saltpepper_param { fraction: 0.05 value: [0, 90, 255] }"
    ),
    "more-noise": noisy("decolorize: true clahe: true jpeg: 60 posterize: true"),
    "corner": coded("CORNER"),
    "corner-size": coded("CORNER_SIZE"),
    "l2": with_loss("loc_loss_type: L2 loc_weight: 0.3 use_difficult_gt: false"),
    "logistic": with_loss("conf_loss_type: LOGISTIC neg_pos_ratio: 1.5 neg_overlap: 0.2"),
    "bipartite": with_loss("match_type: BIPARTITE ignore_cross_boundary_bbox: true"),
    "inside": with_loss("bp_inside: true use_prior_for_matching: false overlap_threshold: 0.4"),
    "variance": case(
        losses=loss(f"{CODING} encode_variance_in_target: true loc_weight: 0.1"),
        scores=scoring(f"{CODING} variance_encoded_in_target: true"),
    ),
    "hard-examples": with_loss("mining_type: HARD_EXAMPLE sample_size: 9"),
    "mining-nms": with_loss(NMS),
    "mining-nms-priors": with_loss(f"mining_type: HARD_EXAMPLE use_prior_for_nms: true {NMS}"),
    "per-class": per_class(""),
    "per-class-matching": per_class("use_prior_for_matching: false"),
    "full": case(losses=loss(rest=f"{FROZEN} loss_param {{ normalization: FULL }}")),
    "scores-only": case(
        losses=loss(rest="propagate_down: [false, true, false, false] loss_param { normalize: 0 }")
    ),
    "refinedet": refined(),
    "textboxes": case(
        {"transform": AUGMENT, "samplers": SAMPLERS},
        layers=body("clip: true", [("loc", 8), ("conf", 8)]),
        losses=loss(f"{CODING} do_neg_mining: true"),
        scores=scoring(evaluate=SIZES),
    ),
}
