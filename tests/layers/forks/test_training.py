"""Training with label maps, text, margins and mining: resuming, bad input, DeepLab's old format."""

import struct

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import caffelike
from tests.layers.forks.recorded_cases import RECORDED_CASES, case, reading, write_label_maps
from tests.nets import XAVIER, conv, data, dense, dummy, given, layer, softmax_loss

SEG_DATA = (
    'image_data_param { source: "uneven_classes.txt" label_type: PIXEL batch_size: 2'
    " shuffle: true } transform_param { crop_size: 7 mirror: true scale: 0.01"
    " scale_factors: [0.8, 1.2] }"
)
SCORED = conv("scores", "data", 4, "kernel_size: 3 pad: 2 hole: 2")
DEEPLAB = (
    layer("ImageSegData", "data", "", "data label", SEG_DATA)
    + SCORED
    + softmax_loss(rest="loss_param { ignore_label: 255 }")
    + layer(
        "SegAccuracy",
        "accuracy",
        "scores label",
        rest="seg_accuracy_param { ignore_label: 255 reset: false }",
    )
)
DENSE = 'source: "even_classes.txt" batch_size: 2 mirror: true crop_height: 5 crop_width: 6'
SEGNET = layer("DenseImageData", "data", "", "data label", f"dense_image_data_param {{ {DENSE} }}")
ANNEALING = "label_specific_add_param { bias_base: 0 bias_gamma: -0.02 bias_min: -0.4 }"
FACES = (
    data()
    + dense("features", "data")
    + layer("Normalize", "unit", "features")
    + dense("cosines", "unit", 5, "normalize: true")
    + layer("LabelSpecificAdd", "scores", "cosines label", "scores margin", ANNEALING)
    + softmax_loss()
)
TEXT = (
    dummy("drawn", (6, 4, 3))
    + dummy("label", (4, 3), 'type: "uniform" min: 2 max: 4.9')
    + layer("Lstm", "read", "drawn", rest=f"lstm_param {{ num_output: 3 {XAVIER} }}")
    + dense("x", "read", 5, "axis: 2")
    + RECORDED_CASES["ctc"].layers
)
NETS = {"deeplab": DEEPLAB, "segnet": SEGNET + SCORED + softmax_loss(), "faces": FACES, "ctc": TEXT}
SOLVER = """net: "net.prototxt" base_lr: 1e-4 lr_policy: "fixed" momentum: 0.9 max_iter: 8
display: 1 snapshot: 3 snapshot_prefix: "run" random_seed: 1 solver_mode: CPU"""


@pytest.fixture
def pairs(project):
    write_label_maps(project.folder)


def load(project, text, phase="TRAIN"):
    project.write(text)
    return caffelike.load_net("net.prototxt", phase, seed=0)


def outputs(log):
    return [line.partition("]")[2] for line in log.splitlines() if "Train net output" in line]


@pytest.mark.parametrize("name", NETS)
def test_a_resumed_run_equals_an_unbroken_one(project, pairs, name):
    project.write(NETS[name], SOLVER)
    whole, model = outputs(project.train()), project.bytes_of("run_iter_8.caffemodel")
    resumed = outputs(project.train("--snapshot", "run_iter_3.solverstate"))
    assert resumed == whole[len(whole) * 3 // 8 :] != []
    assert project.bytes_of("run_iter_8.caffemodel") == model


@pytest.mark.parametrize("name", ["deeplab", "faces"])
def test_gradcheck_finds_nothing_wrong(project, pairs, name):
    project.write(NETS[name])
    assert project.command("gradcheck", "--model", "net.prototxt", "--samples", 3).code == 0


@pytest.mark.slow
def test_a_port_trains_with_an_annealed_margin(project):
    project.write(FACES, SOLVER)
    result = project.command("port", "--solver", "solver.prototxt", "-o", "port")
    assert result.code == 0, result.last_line


def test_deeplabs_first_format_means_the_same(project, pairs):
    old = DEEPLAB.replace("layer {", "layers {").replace("loss_param", "softmaxloss_param")
    for kind in ("ImageSegData IMAGE_SEG_DATA", "SegAccuracy SEG_ACCURACY"):
        old = old.replace(f'"{kind.split()[0]}"', kind.split()[1])
    old = old.replace('"Convolution"', "CONVOLUTION").replace('"SoftmaxWithLoss"', "SOFTMAX_LOSS")
    found, expected = (load(project, net)() for net in (old, DEEPLAB.replace("hole", "dilation")))
    assert found["loss"] == expected["loss"] > 0
    assert torch.equal(found["accuracy"], expected["accuracy"])


def test_seg_accuracy_can_count_all_passes(project):
    block = "seg_accuracy_param { reset: false }"
    net = load(
        project, given(x=(1, 2), label=(1,)) + layer("SegAccuracy", "y", "x label", rest=block)
    )
    for label in (0.0, 1, 1, 1):
        found = net(torch.tensor([[0.0, 1]]), torch.tensor([label]))["y"]
    assert found.flatten().tolist() == [3 / 4, (0 + 1) / 2, (0 + 3 / 4) / 2]


@pytest.mark.parametrize("resize", ["", "new_height: 32 new_width: 32"])
@pytest.mark.parametrize(
    ("photo", "orientation", "drawn", "warns"),
    [
        ("a.jpg", 1, "as stored", False),
        ("a.jpg", 6, "as stored", False),
        ("a.jpg", 8, "upright", False),
        ("a.jpg", 6, "with the tag", False),
        ("a.jpg", 3, "with the tag", False),
        ("a.jpg", 3, "upright", True),
        ("a.png", 6, "upright", False),
        ("a.png", 8, "as stored", False),
    ],
)
def test_labels_lie_on_a_photo_that_exif_turns(
    project, caplog, photo, orientation, drawn, warns, resize
):
    pixels, exif = np.zeros((32, 48), np.uint8), Image.Exif()
    pixels[:16, :24], exif[0x112] = 255, orientation
    Image.fromarray(pixels).save(photo, exif=exif)
    with Image.open(photo) as opened:
        shown = np.array(ImageOps.exif_transpose(opened) if drawn == "upright" else opened)
    tag = {"exif": exif} if drawn == "with the tag" else {}
    Image.fromarray(np.uint8(shown > 127)).save("labels.png", **tag)
    (project.folder / "list").write_text(f"{photo} labels.png")
    block = f'dense_image_data_param {{ source: "list" batch_size: 1 is_color: false {resize} }}'
    tops = load(project, layer("DenseImageData", "data", "", "data label", block))()
    assert tops["label"].mean() == 1 / 4
    assert torch.equal(tops["data"] > 127, tops["label"] == 1)
    assert caplog.text.count("an EXIF tag turns only one") == warns


def test_segnet_crops_and_mirrors_images_and_labels_alike(project, pairs):
    (project.folder / "even_classes.txt").write_text("even0_edges.png even0_edges.png")
    whole = torch.tensor(cv2.imread("even0_edges.png", 0)).float()
    windows = [
        plane[top : top + 5, left : left + 6].tolist()
        for plane in (whole, whole.flip(1))
        for top, left in np.ndindex(4, 7)
    ]
    net, seen = load(project, SEGNET), set()
    for _ in range(10):
        tops = net()
        assert torch.equal(tops["data"][:, :1], tops["label"])
        seen.add(windows.index(tops["label"][0, 0].tolist()))
    assert min(seen) < 28 <= max(seen)


def test_an_item_has_a_tensor_for_each_top(project, pairs):
    net = load(project, RECORDED_CASES["seg-data-test"].net, "TEST")
    item, batch = net.layers.y[0], net()
    assert all(map(torch.equal, item, (batch[name][0] for name in ("y", "label", "size"))))
    assert len(item) == 3


def test_each_stream_of_an_lstm_is_on_its_own(project):
    """CTPN's GPU code has this. Its CPU code gives every stream the first one's state."""
    net, x = load(project, RECORDED_CASES["lstm"].net), torch.randn(5, 3, 2, 2)
    torch.testing.assert_close(net(x)["y"][:, 2:], net(x[:, 2:])["y"])


def test_each_image_has_its_own_yolo_detections(project):
    one = RECORDED_CASES["yolo3"]
    net, inputs = load(project, one.net, "TEST"), one.inputs()
    alone = net(**inputs)["y"][0, 0]
    both = net(**{name: torch.cat([x, x]) for name, x in inputs.items()})["y"][0, 0]
    assert torch.equal(both[:, 0], torch.arange(2.0).repeat_interleave(len(alone)))
    torch.testing.assert_close(both[:, 1:], alone[:, 1:].repeat(2, 1))


def test_auto_crop_aligns_by_geometry(project):
    padded = conv("wide", "x", 1, "kernel_size: 1 pad: 3", fillers="weight_filler { value: 1 }")
    net = load(project, given(x=(1, 1, 4, 5)) + padded + layer("AutoCrop", "y", "wide x"))
    assert torch.equal(net(x := torch.randn(1, 1, 4, 5))["y"], x)


def test_mat_write_names_each_pass_and_reverses_the_axes(project):
    (project.folder / "names.txt").write_text("a.jpg 1\nb.jpg 2\n")
    block = 'mat_write_param { prefix: "out_" source: "names.txt" strip: 4 }'
    net = load(project, given(x=(1, 2, 3)) + layer("MatWrite", "m", "x", "", block))
    for shift in (0, 10):
        net(torch.arange(6.0).view(1, 2, 3) + shift)
    content = project.bytes_of("out_b_blob_0.mat")
    assert content[124:136] == struct.pack("<H2sII", 256, b"IM", 14, len(content) - 136)
    assert struct.unpack("<4i", content[160:176]) == (1, 3, 2, 1)
    assert content[184:188] == b"data"
    assert struct.unpack("<6f", content[200:]) == (10, 11, 12, 13, 14, 15)
    with pytest.raises(caffelike.InputError, match="names for only 2 passes"):
        net(torch.zeros(1, 2, 3))


def seg(source, settings="label_type: PIXEL", transform=""):
    return reading("", "ImageSegData", source, settings, transform).net


def single(kind, settings="", **bottoms):
    return case("", kind, settings, **bottoms).net


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (seg("alone"), "alone.txt:2: 'b.png' must have an image's file and its label map's"),
        (seg("misfit"), "uneven1_classes.png is 5 x 9, but even0_image.png needs labels of 8 x 12"),
        (seg("even_classes", ""), "label maps need label_type: PIXEL"),
        (
            seg("uneven_classes", "label_type: PIXEL batch_size: 2"),
            "uneven1_image.png: it is 3 x 5",
        ),
        (seg("even_classes", transform="crop_height: 3"), "both crop_height and crop_width"),
        (seg("even_classes", transform="img_rand_resize_lower: 3"), "not support img_rand_resize"),
        (data(transform="crop_height: 3 crop_width: 3"), "Data does not support crop_height"),
        (SEGNET.replace("crop_height: 5", "crop_height: 9"), "a crop of 9 x 6 exceeds its 8 x 12"),
        (
            reading("", "DenseImageData", "even_classes", "batch_size: 1", "mirror: true").net,
            "give mirror, crop_height and crop_width in dense_image_data_param",
        ),
        (DEEPLAB.replace("num_output: 4", "num_output: 3"), "label 3 is outside the 3 classes"),
        (TEXT.replace("max: 4.9", "max: 5.9"), "label 5 is outside the 5 classes of alphabet_size"),
        (FACES.replace('top: "loss"', "loss_param { normalization: PRE_FIXED }"), "PRE_FIXED"),
        (single("Upsample", x=(1, 1, 2, 2)), "upsample_param.scale"),
        (
            single(
                "Pooling3D",
                "pooling3d_param { kernel_size: 1 kernel_depth: 1 stride: 2 }",
                x=(1, 1, 2, 4, 4),
            ),
            "does not fit; the bottom is 1 x 1 x 2 x 4 x 4",
        ),
        (RECORDED_CASES["yolo3"].net.replace("num_classes: 3", ""), "is 50 channels"),
    ],
    ids=lambda text: text[:40] if "layer {" not in text else "",
)
def test_a_refusal_names_the_cause(project, pairs, net, message):
    (project.folder / "alone.txt").write_text("a.png a.png\nb.png\n")
    (project.folder / "misfit.txt").write_text("even0_image.png uneven1_classes.png\n")
    project.write(net, SOLVER)
    assert message in project.refusal()
