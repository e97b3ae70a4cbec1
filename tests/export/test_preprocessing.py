"""However a net is deployed, it prepares image files as its test net did, with no flag typed."""

import base64
import json
import runpy
import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

import caffelike
from caffelike.formats.schema import NetParameter
from tests.export.running import assert_tidy, load_port, refusal, run_onnx, succeed
from tests.nets import TEST_ONLY, TRAIN_ONLY, classify, conv, dense, given, layer
from tests.workspace import colour_images, png, run_caffe

NAMES = ["ant", "bée", 'fly "x"']
FILES = [f"photos/{name}/{at}.png" for name in NAMES for at in range(2)]
WEIGHTS = "--weights run_iter_4.caffemodel"
NET = f"--model net.prototxt {WEIGHTS}"
MEAN_IMAGE = 'scale: 0.02 crop_size: 8 mean_file: "mean.binaryproto"'
CHANNEL_MEANS = "scale: 0.02 crop_size: 8 mean_value: [100, 120, 140]"
RESIZED = "--resize_height 12 --resize_width 11"
BODY = conv("conv", "data") + classify("conv", 3)
slow = partial(pytest.param, marks=pytest.mark.slow)


def reading(transform):
    block = 'data_param { source: "db" backend: LMDB batch_size: 6 }'
    return "".join(
        layer("Data", "data", "", "data label", f"{block} transform_param {{ {own} }} {phase}")
        for own, phase in [(f"{transform} mirror: true", TRAIN_ONLY), (transform, TEST_ONLY)]
    )


def train(project, transform=CHANNEL_MEANS, flags=RESIZED, sizes=((20, 17), (15, 23)), net=None):
    """Return the test net's probabilities for FILES."""
    for at, file in enumerate(FILES):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_bytes(png(colour_images(1, *sizes[at % 2], seed=at)[0]))
    run(project, f"convert-imageset photos db --noshuffle {flags}")
    if "mean_file" in transform:
        run(project, "compute-image-mean db mean.binaryproto")
    project.write(net or reading(transform) + BODY)
    project.train()
    return of_test_net()


def of_test_net(net="net.prototxt", weights="run_iter_4.caffemodel"):
    with torch.no_grad():
        scores = caffelike.load_net(net, weights=weights).inspect({}, ["scores"])["scores"]
    return scores.softmax(1).numpy()


def run(project, line):
    return succeed(project, *line.split())


def lose_the_data():
    shutil.rmtree("db")
    for name in "db.labels.txt", "mean.binaryproto", "net.prototxt":
        Path(name).unlink(missing_ok=True)


def forget_the_record(path="run_iter_4.caffemodel"):
    """Leave the model as Caffe would have written it."""
    model = NetParameter.FromString(Path(path).read_bytes())
    model.DiscardUnknownFields()
    Path(path).write_bytes(model.SerializeToString())


def predicted(project, line, names=NAMES):
    printed = succeed(project, "predict", "--json", *line.split(), *FILES).printed
    images = [json.loads(each)["predictions"] for each in printed.splitlines()]
    images = [sorted(image, key=lambda entry: entry["index"]) for image in images]
    assert [entry["label"] for entry in images[0]] == names
    return np.array([[entry["score"] for entry in image] for image in images])


def assert_equal(found, expected):
    assert expected.std(0).min() > 0.01  # The images matter.
    np.testing.assert_allclose(found, expected, atol=1e-5)


def ported(folder="port"):
    script = runpy.run_path(f"{folder}/preprocess.py")
    assert script["LABELS"] == NAMES
    with torch.no_grad():
        return load_port(folder)(script["preprocess"](*FILES)).numpy()


@pytest.mark.parametrize(
    ("transform", "flags", "sizes"),
    [
        (MEAN_IMAGE, RESIZED, [(20, 17), (15, 23)]),
        slow(CHANNEL_MEANS, RESIZED, [(20, 17), (15, 23)]),
        slow("scale: 0.01", f"--gray {RESIZED}", [(20, 17), (15, 23)]),
        (CHANNEL_MEANS, "--encoded", [(20, 17), (15, 23)]),
        slow(CHANNEL_MEANS, "", [(10, 17), (15, 10)]),
    ],
    ids=["mean image", "channel means", "grey", "own sizes", "one shorter side"],
)
def test_predict_takes_the_data_layer_from_any_file(project, transform, flags, sizes):
    expected = train(project, transform, flags, sizes)
    deploy = given(data=(1, 1, 12, 11) if "gray" in flags else (1, 3, 8, 8))
    deploy += conv("conv", "data") + dense("scores", "conv", 3) + layer("Softmax", "p", "scores")
    Path("old.prototxt").write_text(deploy)
    for net in "--solver solver.prototxt", "--model net.prototxt", "--model old.prototxt", "":
        assert_equal(predicted(project, f"{net} {WEIGHTS}"), expected)
    forget_the_record()
    for net in "--model net.prototxt", "--model old.prototxt", "":
        assert_equal(predicted(project, f"{net} {WEIGHTS}"), expected)
    run(project, f"export {NET} -o deploy.prototxt")
    lose_the_data()
    assert_equal(predicted(project, f"--model deploy.prototxt {WEIGHTS}"), expected)


def test_the_test_images_size_overrules_that_of_the_training_images(project):
    train(project)
    run(project, "convert-imageset photos small --noshuffle --resize_height 8 --resize_width 8")
    head, _, tail = Path("net.prototxt").read_text().rpartition('"db"')
    project.write(f'{head}"small"{tail}')
    project.train("--overwrite")
    assert_equal(predicted(project, WEIGHTS), of_test_net())
    forget_the_record()
    run(project, f"export {NET} -o a.prototxt")
    assert_equal(predicted(project, f"--model a.prototxt {WEIGHTS}"), of_test_net())


def test_a_list_gives_its_size(project):
    Path("list.txt").write_text("".join(f"{file} {at // 2}\n" for at, file in enumerate(FILES)))
    block = 'image_data_param { source: "list.txt" batch_size: 6 new_height: 9 new_width: 14 }'
    block += f" transform_param {{ {CHANNEL_MEANS} }}"
    expected = train(project, net=layer("ImageData", "data", "", "data label", block) + BODY)
    Path("list.txt").unlink()
    assert_equal(predicted(project, WEIGHTS, ["0", "1", "2"]), expected)


@pytest.mark.parametrize(
    ("exports", "line"),
    [
        ([f"{NET} -o a.onnx"], "--model a.onnx"),
        slow([f"{WEIGHTS} -o a.onnx"], "--model a.onnx"),
        slow([f"--solver solver.prototxt {WEIGHTS} -o a.onnx --bake-transform"], "--model a.onnx"),
        slow([f"{NET} -o a.onnx --scale 0.02"], "--model a.onnx"),
        ([f"{NET} -o a.caffemodel"], "--weights a.caffemodel"),
        ([f"{WEIGHTS} -o a.prototxt"], f"--model a.prototxt {WEIGHTS}"),
        ([f"{NET} -o a.prototxt --bake-transform"], f"--model a.prototxt {WEIGHTS}"),
        (
            [f"{NET} -o a.prototxt", f"--model a.prototxt {WEIGHTS} -o a.onnx --bake-transform"],
            "--model a.onnx",
        ),
    ],
)
def test_an_export_needs_nothing_beside_it(project, exports, line):
    expected = train(project, MEAN_IMAGE)
    for export in exports:
        assert "Input 'data' is 6 x 3 x 8 x 8: BGR" in run(project, f"export {export}").log
    lose_the_data()
    assert_equal(predicted(project, line), expected)


@pytest.mark.parametrize("name", ["a.prototxt", "a.onnx"])
def test_the_librarys_export_records_it_too(project, name):
    expected = train(project)
    caffelike.load_net("net.prototxt", weights="run_iter_4.caffemodel").export(name)
    lose_the_data()
    line = f"--model {name} {'' if 'onnx' in name else WEIGHTS}"
    assert_equal(predicted(project, line), expected)


def test_the_onnx_metadata_is_enough_for_another_program(project):
    expected = train(project, MEAN_IMAGE)
    run(project, f"export {NET} -o net.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("net.onnx").metadata_props}
    settings = json.loads(metadata["caffelike.preprocessing"])
    assert json.loads(metadata["caffelike.labels"]) == NAMES
    mean = np.frombuffer(base64.b64decode(metadata["caffelike.mean_image"]), "<f4")
    image = cv2.resize(cv2.imread(FILES[0]), settings["resize"][::-1]).transpose(2, 0, 1)
    image = (image - mean.reshape(settings["mean_shape"])) * np.float32(settings["scale"])
    [[found]] = run_onnx([{"data": image[None, :, 2:10, 1:9]}])
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "line"),
    [
        (MEAN_IMAGE, NET),
        slow(CHANNEL_MEANS, WEIGHTS),
        slow(MEAN_IMAGE, f"--solver solver.prototxt {WEIGHTS}"),
    ],
)
def test_a_port_has_a_preprocess_function(project, transform, line):
    expected = train(project, transform)
    run(project, f"port {line} -o port")
    lose_the_data()
    assert "caffelike" not in Path("port/preprocess.py").read_text()
    assert_equal(ported(), expected)
    assert_tidy("port")
    assert "not known" not in Path("port/README.md").read_text()


def test_a_ports_readme_states_no_preprocessing_that_is_not_known(project):
    project.write(given(data=(1, 1, 8, 8)) + conv("conv", "data"))
    run(project, "port --model net.prototxt -o port")
    text = Path("port/README.md").read_text()
    assert "The preprocessing of `data` is not known" in text
    assert "255" not in text


@pytest.mark.parametrize("data_first", [True, slow(False)])
def test_zoos_deploy_net_has_it(project, data_first):
    zoo = "zoo resnet-8 --train db --test db -o m --set max_iter=4 --set snapshot_prefix=zoo "
    zoo += "--width-scale 0.25 --batch-size 6 --test-batch-size 6 --set test_iter=1 "
    if not data_first:
        run(project, zoo + "--classes 3 --input-size 10")
    train(project)
    if data_first:
        run(project, zoo + "--input-size 10")
    edited = Path("m/train_val.prototxt")
    if not data_first:
        edited.write_text(edited.read_text().replace("scale: 0.015625", "scale: 0.03"))
    run(project, "train --solver m/solver.prototxt --set random_seed=1")
    forget_the_record("zoo_iter_4.caffemodel")
    expected = of_test_net("m/train_val.prototxt", "zoo_iter_4.caffemodel")
    if data_first:
        lose_the_data()
    found = predicted(project, "--model m/deploy.prototxt --weights zoo_iter_4.caffemodel")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.caffe
def test_caffe_passes_over_the_record(project):
    train(project, MEAN_IMAGE)
    for name in "a.prototxt", "a.caffemodel":
        run(project, f"export {NET} -o {name}")
    log = run_caffe(".", ["test", "-model=a.prototxt", "-weights=a.caffemodel", "-iterations=1"])
    assert "prob = " in log


def test_a_net_with_its_preprocessing_as_layers_gets_none_from_the_weights(project):
    expected = train(project)
    run(project, f"export {NET} -o a.prototxt --bake-transform")
    lines = Path("a.prototxt").read_text().splitlines()
    Path("a.prototxt").write_text("\n".join(line for line in lines if line[0] != "#"))
    line = f"--model a.prototxt {WEIGHTS} --resize 12,11"
    assert_equal(predicted(project, line), expected)
    assert "No preprocessing is known" in run(project, f"predict {line} {FILES[0]}").log


def test_flags_replace_one_setting_each(project):
    expected = train(project, MEAN_IMAGE)
    forget_the_record()
    Path("mean.binaryproto").rename("moved.binaryproto")
    assert "mean.binaryproto, which is not found" in refusal(
        project, "predict", *WEIGHTS.split(), FILES[0]
    )
    assert_equal(predicted(project, f"{WEIGHTS} --mean moved.binaryproto"), expected)
    log = run(project, f"predict {WEIGHTS} --mean 1,2,3 --scale 1 {FILES[0]}").log
    assert "resized to 12 x 11, less 1,2,3, cropped to the central 8 x 8." in log


def test_absent_data_leaves_the_size_to_the_weights_and_says_so(project):
    train(project)
    forget_the_record()
    shutil.rmtree("db")
    assert "before the crop is not known" in run(project, f"predict {NET} {FILES[0]}").log
    project.write(reading("scale: 0.02") + BODY)
    assert "resized to 8 x 8, times 0.02." in run(project, f"predict {NET} {FILES[0]}").log


@pytest.mark.parametrize(
    "edit", [("0.02", "NaN"), ('"resize": [12', '"resize": [-12'), ('{"', "{"), ('["ant"', "[1")]
)
def test_a_damaged_record_is_refused(project, edit):
    train(project)
    run(project, f"export {NET} -o a.prototxt")
    Path("a.prototxt").write_text(Path("a.prototxt").read_text().replace(*edit))
    line = f"predict --model a.prototxt {WEIGHTS} {FILES[0]}"
    assert "a.prototxt: its caffelike.* lines are damaged" in refusal(project, *line.split())


def test_upgrade_keeps_what_an_export_recorded(project):
    expected = train(project)
    run(project, f"export {NET} -o deploy.prototxt")
    lose_the_data()
    run(project, "upgrade deploy.prototxt new.prototxt")
    assert "# caffelike." in Path("new.prototxt").read_text()
    found = predicted(project, f"--model new.prototxt {WEIGHTS}")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("path", ["caf\udce9.onnx", "caf\udce9/net.onnx"])
def test_the_path_of_an_onnx_file_need_not_be_utf8(project, path):
    project.train()
    Path("caf\udce9").mkdir()
    assert project.command("export", "--weights=run_iter_4.caffemodel", "-o", path).code == 0
    ours, expected = (
        project.command("predict", net, "data/images/even0.png").printed.split()[-15:]
        for net in (f"--model={path}", "--weights=run_iter_4.caffemodel")
    )
    assert ours == expected != []
