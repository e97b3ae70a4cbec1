import copy
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffelike
from caffelike.forks.boxes import suppress
from caffelike.forks.ssd.nn import pair_off
from caffelike.formats.schema import AnnotatedDatum
from tests.nets import layer
from tests.runs import results_from, weights_in
from tests.ssd import cases, outcome, pictures
from tests.ssd.cases import CASES, annotated, body, case, loss, scoring
from tests.workspace import write_records

IMAGE = pictures.picture(0)[0]


def write(project, chosen):
    project.write(chosen.net, chosen.contents["solver.prototxt"])


def train_on(project, records, transform=cases.WARP):
    write_records("own", records)
    net = annotated("SOURCE", transform, batch=2).replace("data/SOURCE", "own") + body() + loss()
    project.write(net)


def with_object(*fields):
    return pictures.record(IMAGE, [(*fields, False)])


def test_a_run_resumes_exactly_in_the_middle_of_the_test_set(project):
    write(project, CASES["augmented"])
    unbroken = project.train(test_iter=2, test_interval=2, snapshot=3)
    saved = outcome.collect(project.folder, "")["files"]
    shutil.rmtree("results")
    resumed = project.train("-snapshot", "run_iter_3.solverstate", test_iter=2, test_interval=2)
    assert "starts again" not in resumed
    assert results_from(resumed, 3) == results_from(unbroken, 3)
    assert weights_in("run_iter_6.caffemodel") == weights_in("run_iter_6.caffemodel.bak1")
    assert outcome.collect(project.folder, "")["files"] == saved != {}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_object(4, 1, 1, 20, 20), "label 4, but layer 'loss' has num_classes: 4"),
        (with_object(-2, 1, 1, 20, 20), "label -2, but layer 'loss' has num_classes: 4"),
        (with_object(0, 1, 1, 20, 20), "label 0, the background_label_id of layer 'loss'"),
        (with_object(1, np.nan, 1, 20, 20), "not a finite number"),
        (with_object(1, 1, 1, 20, 20)[:-9], "not an AnnotatedDatum, or it is cut short"),
        (b"\x08\x03\x10\x02", "not an AnnotatedDatum; convert-annoset makes those"),
        (pictures.record(IMAGE[:, :, :1], []), "set force_color: true in transform_param"),
    ],
    ids=["high", "negative", "background", "nan", "cut", "datum", "grey"],
)
def test_a_bad_record_is_named_by_its_key(project, record, message):
    train_on(project, [with_object(1, 1, 1, 20, 20), record])
    refusal = project.refusal()
    assert "own, record '00000001': " in refusal
    assert message in refusal


@pytest.mark.parametrize("kind", ["Data", "AnnotatedData"])
def test_the_advice_on_a_grey_record_works(project, kind):
    records = [pictures.record(image, []) for image in (IMAGE, IMAGE[:, :, :1])]
    if kind == "Data":
        records = [AnnotatedDatum.FromString(each).datum.SerializeToString() for each in records]
    write_records("own", records)
    source = 'data_param { source: "own" batch_size: 2 backend: LMDB }'
    net = layer(kind, "data", "", "data label", source + " transform_param { mean_value: [1,2,3] }")
    project.write(net)
    assert "set force_color: true in transform_param" in project.refusal()
    project.write(net.replace("mean_value", "force_color: true mean_value"))
    assert caffelike.load_net("net.prototxt")()["data"].shape[:2] == (2, 3)


def test_boxes_that_are_left_out_are_named_once(project):
    train_on(project, [with_object(1, 30, 1, 20, 20), with_object(1, 900, 900, 2000, 2000)])
    log = project.train()
    assert len(re.findall(r"record '00000000': the box .* has no area", log)) == 1
    assert len(re.findall(r"record '00000001': the box .* lies outside the image", log)) == 1
    assert "Iteration 3, loss = 0\n" in re.sub(r" \(.*iters\)", "", log)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (case({"transform": "resize_param { height: 32 }"}), "needs a height and a width"),
        (case({"transform": "crop_h: 3"}), "both crop_h and crop_w"),
        (case({"transform": "expand_param { prob: 1 }"}), "max_expand_ratio must be above 1"),
        (case({"transform": "img_rand_resize_lower: 3"}), "does not go with img_rand_resize_lower"),
        (case({"samplers": "batch_sampler { sampler { max_scale: 2 } }"}), "max_scale <= 1"),
        (cases.noisy("convert_to_lab: true"), "convert_to_lab is not supported"),
        (cases.with_loss("share_location: false"), "mining_type must be NONE"),
        (case(losses=loss(classes=5)), "do not fit num_classes"),
        (case(scores=scoring(cases.saving("XML"))), "output_format 'XML' is not one of"),
        (case(scores=scoring(cases.saving("VOC", "num_test_image: 10"))), "has 9 images"),
        (case(scores=" "), 'eval_type "detection" needs a DetectionEvaluate'),
        (case(solver='ap_version: "11Point"'), "did you mean '11point'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(project, chosen, message):
    write(project, chosen)
    assert message in project.refusal()


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (
            'item { name: "a" label: 1 } item { name: "b" label: 1 }',
            "'a' and 'b' both have label 1",
        ),
        ('item { name: "a" label: 1 }', "lacks label 2, found in image '1'"),
        ('item { name: "a" id: 1 }', "LabelMapItem has no field 'id'"),
        ('item { name: "../a" label: 1 }', "'../a' cannot name a file"),
    ],
)
def test_a_bad_label_map_is_named(project, items, message):
    Path("own.prototxt").write_text(items)
    write(project, case(scores=scoring(cases.saving("VOC").replace("data/labels", "own"))))
    refusal = project.refusal()
    assert "own.prototxt" in refusal
    assert message in refusal


def test_the_test_command_gives_the_solvers_map(project):
    write(project, CASES["plain"])
    project.train()
    expected = float(outcome.load("plain")["log"][-1].split()[-1])
    flags = "--model net.prototxt --weights run_iter_6.caffemodel --iterations 3"
    log = project.command("test", *flags.split()).log
    assert float(re.findall(r"\] detection_eval = (\S+)", log)[-1]) == pytest.approx(expected, 2e-4)


@pytest.mark.slow
def test_a_test_net_exports_its_detections_and_saves_none(project):
    write(project, case(scores=scoring(cases.saving("VOC", "num_test_image: 1"))))
    project.train(max_iter=1, test_initialization=False)
    flags = "--model net.prototxt --weights run_iter_1.caffemodel -o net.onnx"
    result = project.command("export", *flags.split())
    assert result.code == 0, result.last_line
    assert not Path("results").exists()


def test_check_knows_the_shapes_without_the_data(project):
    project.write(CASES["augmented"].net.replace("data/", "elsewhere/"))
    result = project.command("check", "net.prototxt")
    assert result.code == 0, result.printed
    assert "3x3x32x32, 1x1x1x8" in result.printed


def test_the_data_layer_is_a_dataset_and_a_copy_goes_on_alike(project):
    project.write(annotated("train", f"{cases.AUGMENT} {cases.DISTORT}", cases.SAMPLERS))
    net = caffelike.load_net("net.prototxt", phase="TRAIN", seed=1)
    net()
    twin, (image, objects) = copy.deepcopy(net), net.layers["data"][3]
    assert (len(net.layers["data"]), image.shape, objects.shape[1]) == (17, (3, 32, 32), 8)
    torch.testing.assert_close(dict(twin()), dict(net()), rtol=0, atol=0)


def test_image_data_resizes_as_annotated_data_does(project):
    cv2.imwrite("a.png", pictures.picture(1)[0])
    Path("list.txt").write_text("a.png 0\n")
    transform = (
        cases.padded("pad_value: 9") + " noise_param { inverse: true } crop_h: 20 crop_w: 24"
    )
    block = (
        f'image_data_param {{ source: "list.txt" }} transform_param {{ {cases.MEAN} {transform} }}'
    )
    listed = layer("ImageData", "listed", "", "listed class", block)
    project.write(annotated("train", transform, batch=1) + listed)
    outputs = caffelike.load_net("net.prototxt")()
    assert outputs["data"].shape == (1, 3, 20, 24)
    assert torch.equal(outputs["listed"], outputs["data"])


@pytest.mark.parametrize("seed", range(20))
def test_pairing_all_at_once_equals_taking_the_best_pair_each_time(seed):
    generator = torch.Generator().manual_seed(seed)
    overlaps = torch.randint(0, 4, (7, 5), generator=generator).float()  # With many ties.
    left, expected = overlaps.T.clone(), set()
    while left.any():
        box, found = divmod(int(left.argmax()), 7)
        expected.add((found, box))
        left[box], left[:, found] = 0, 0
    objects, boxes = pair_off(overlaps, torch.zeros(7, dtype=torch.long))
    assert set(zip(objects.tolist(), boxes.tolist(), strict=True)) == expected


@pytest.mark.parametrize("eta", [1, 0.99])
def test_suppression_in_blocks_equals_going_box_by_box(eta):
    corners = torch.rand(450, 2, generator=torch.Generator().manual_seed(0))
    boxes, kept, limit = torch.cat([corners, corners + 0.2], 1), [], 0.7
    common = (0.2 - (corners[:, None] - corners).abs()).clamp(min=0).prod(2).numpy()
    for index, shared in enumerate(common):
        if (shared[kept] / (0.08 - shared[kept]) <= limit).all():
            kept.append(index)
            limit *= eta if limit > 0.5 else 1
    assert suppress(boxes, 0.7, eta) == kept
    assert suppress(boxes, 0.7, eta, most=len(kept) - 3) == kept[:-3]


def test_saving_keeps_the_results_of_another_run(project):
    write(project, case(scores=scoring(cases.saving("COCO"))))
    project.train()
    [saved] = Path("results").iterdir()
    saved.write_text("the paper's")
    project.train(max_iter=0)
    assert Path(f"{saved}.bak1").read_text() == "the paper's" != saved.read_text()
