"""What a model was trained with travels in its snapshots, and wins over whatever is made later."""

import json
import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import caffelike
from tests.export.running import refusal
from tests.export.test_preprocessing import (
    BODY,
    CHANNEL_MEANS,
    FILES,
    MEAN_IMAGE,
    NAMES,
    NET,
    RESIZED,
    WEIGHTS,
    assert_equal,
    forget_the_record,
    ported,
    predicted,
    reading,
    run,
    train,
)
from tests.nets import classify, conv, pool
from tests.workspace import ROOT, colour_images, png, run_caffe

HDF5 = "run_iter_4.caffemodel.h5"
REORDERED = NAMES[1:] + NAMES[:1]


def rebuild(project, names=REORDERED, flags=RESIZED):
    """The same photos, with their classes numbered in another way."""
    shutil.rmtree("db")
    Path("db.labels.txt").unlink()
    Path("order.txt").write_text("\n".join(names), encoding="utf-8")
    run(project, f"convert-imageset photos db --noshuffle --labels order.txt {flags}")


def recompute_the_mean(project):
    Path("dark/all").mkdir(parents=True)
    Path("dark/all/0.png").write_bytes(png(colour_images(1, 12, 11, seed=9)[0] // 4))
    Path("mean.binaryproto").unlink()
    run(project, "convert-imageset dark dark_db")
    run(project, "compute-image-mean dark_db mean.binaryproto")


def evaluated(project, line):
    return json.loads(run(project, f"evaluate --json {line}").printed)


@pytest.mark.parametrize("model", ["run_iter_4.caffemodel", HDF5])
def test_a_rebuilt_database_and_mean_change_no_result(project, model):
    expected = train(project, MEAN_IMAGE)
    project.train(snapshot_format="HDF5")
    net = f"--model net.prototxt --weights {model}"
    before = evaluated(project, net)
    rebuild(project)
    recompute_the_mean(project)
    assert_equal(predicted(project, net), expected)
    assert evaluated(project, net) == before
    run(project, f"export {net} -o a.onnx")
    assert_equal(predicted(project, "--model a.onnx"), expected)
    run(project, f"port {net} -o port")
    assert_equal(ported(), expected)


def test_a_database_of_another_size_and_colour_changes_no_prediction(project):
    body = conv("conv", "data") + pool("pool", "conv", "global_pooling: true") + classify("pool", 3)
    expected = train(project, net=reading("scale: 0.02") + body)
    assert "another size" not in run(project, f"evaluate {NET}").log
    rebuild(project, flags="--resize_height 7 --resize_width 9")
    assert "another size" in run(project, f"evaluate {NET}").log
    rebuild(project, flags="--gray --resize_height 7 --resize_width 9")
    for line in NET, WEIGHTS:
        assert_equal(predicted(project, line), expected)


def test_the_record_wins_over_comments_and_flags_win_over_the_record(project):
    expected = train(project)
    run(project, f"export {NET} -o a.prototxt")
    text = Path("a.prototxt").read_text()
    Path("a.prototxt").write_text(text.replace("0.02", "0.5").replace('"ant"', '"wasp"'))
    assert_equal(predicted(project, f"--model a.prototxt {WEIGHTS}"), expected)
    Path("names.txt").write_text("a\nb\nc\n")
    found = predicted(project, f"{WEIGHTS} --labels names.txt --scale 0.5", ["a", "b", "c"])
    assert np.abs(found - expected).max() > 0.1
    classes = evaluated(project, f"{NET} --labels names.txt")["classes"]
    assert [row["name"] for row in classes] == ["a", "b", "c"]


def test_evaluate_gives_each_model_its_own_record(project):
    train(project, MEAN_IMAGE)
    first = evaluated(project, NET)["models"]
    rebuild(project)
    recompute_the_mean(project)
    project.train(snapshot_prefix="new")
    new = "--weights new_iter_4.caffemodel"
    second = evaluated(project, f"--model net.prototxt {new}")["models"]
    assert evaluated(project, f"{NET} {new}")["models"] == first + second


def add_a_class(project):
    Path("photos/aphid").mkdir()
    shutil.copy(FILES[0], "photos/aphid")
    rebuild(project, ["aphid", *NAMES])


def test_evaluate_refuses_a_new_class_that_moves_the_others(project):
    train(project)
    add_a_class(project)
    assert "not trained on the data's class 'aphid'" in refusal(project, "evaluate", *NET.split())


def test_names_that_outnumber_the_scores_are_left_out(project):
    expected = train(project)
    forget_the_record()
    add_a_class(project)
    assert_equal(predicted(project, NET, ["0", "1", "2"]), expected)
    assert "names of 4 classes are left out" in run(project, f"export {NET} -o a.prototxt").log
    assert "aphid" not in Path("a.prototxt").read_text()


def test_resuming_needs_the_same_numbers_and_keeps_the_names(project):
    train(project)
    Path("db.labels.txt").rename("kept.txt")
    project.train("--snapshot", "run_iter_4.solverstate", max_iter=5)
    predicted(project, "--weights run_iter_5.caffemodel", NAMES)
    Path("kept.txt").rename("db.labels.txt")
    rebuild(project)
    message = project.refusal("--snapshot", "run_iter_4.solverstate", max_iter=6)
    assert "'bée' as class 1, but it is class 0 in the data now" in message


def test_fine_tuning_records_the_new_data(project):
    train(project)
    rebuild(project)
    project.write(reading(CHANNEL_MEANS.replace("0.02", "0.01")) + BODY)
    project.train(*WEIGHTS.split(), snapshot_prefix="new")
    predicted(project, "--weights new_iter_4.caffemodel", REORDERED)
    assert "times 0.01" in run(project, f"predict --weights new_iter_4.caffemodel {FILES[0]}").log


def test_a_net_with_a_new_head_takes_the_new_datas_names(project):
    train(project)
    rebuild(project)
    project.write(reading(CHANNEL_MEANS) + BODY.replace('name: "scores"', 'name: "head"'))
    run(project, f"export {NET} -o a.prototxt")
    assert json.dumps(REORDERED) in Path("a.prototxt").read_text()


def test_a_converted_model_keeps_the_record(project):
    expected = train(project, MEAN_IMAGE)
    project.train(snapshot_format="HDF5")
    run(project, f"export --weights {HDF5} -o a.caffemodel")
    rebuild(project)
    assert_equal(predicted(project, "--model net.prototxt --weights a.caffemodel"), expected)


@pytest.mark.caffe
@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_caffe_resumes_from_a_snapshot_with_a_record(project, kind):
    train(project, MEAN_IMAGE)
    project.train(snapshot_format=kind, max_iter=2)
    end = ".h5" if kind == "HDF5" else ""
    assert b"caffelike.labels" in project.bytes_of(f"run_iter_2.caffemodel{end}")
    line = ["train", "-solver=solver.prototxt", f"-snapshot=run_iter_2.solverstate{end}"]
    assert "Iteration 3" in run_caffe(".", line)


@pytest.mark.parametrize(
    "line",
    ["--weights net.caffemodel", "--model net.onnx", "--model net.prototxt --weights net.npz"],
)
def test_the_first_releases_exports_predict_what_they_did(project, line):
    """tests/stored/record-v1 holds what 0.1.0 exported, and these are the scores that it gave."""
    shutil.copytree(ROOT / "tests/stored/record-v1", ".", dirs_exist_ok=True)
    run(project, "export --weights net.caffemodel -o net.npz")
    cv2.imwrite("a.png", np.arange(60, dtype=np.uint8).reshape(5, 4, 3) * 4)
    found = json.loads(run(project, f"predict --json {line} a.png").printed)["predictions"]
    expected = {"ant": 0.5056616, "fly": 0.4836355, "bee": 0.0107029}
    assert {each["label"]: each["score"] for each in found} == pytest.approx(expected, abs=1e-6)


def test_scores_that_are_not_finite_are_null_in_json(project):
    train(project)
    result = run(project, f"predict --json {WEIGHTS} --scale 1e38 {FILES[0]}")
    found = json.loads(result.printed, parse_constant=pytest.fail)["predictions"]
    assert [each["score"] for each in found] == [None] * 3
    assert "the scores are not finite" in result.log


@pytest.mark.parametrize("keeps_file", [True, False])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_loaded_net_saves_and_exports_its_models_record(project, keeps_file, seed):
    expected = train(project, MEAN_IMAGE)
    run(project, "export --model net.prototxt -o deploy.prototxt")
    rebuild(project)
    recompute_the_mean(project)
    net = caffelike.load_net("net.prototxt", weights="run_iter_4.caffemodel", seed=seed)
    if not keeps_file:
        Path("run_iter_4.caffemodel").unlink()
    net.export("a.onnx")
    assert_equal(predicted(project, "--model a.onnx"), expected)
    net.save_weights("a.caffemodel")
    assert_equal(predicted(project, "--model net.prototxt --weights a.caffemodel"), expected)
    deploy = caffelike.load_net("deploy.prototxt", weights="a.caffemodel", seed=seed)
    pickle.loads(pickle.dumps(deploy)).export("b.onnx")
    assert_equal(predicted(project, "--model b.onnx"), expected)


def test_a_solvers_net_saves_its_data_layers_record(project):
    expected = train(project, MEAN_IMAGE)
    solver = caffelike.load_solver("solver.prototxt")
    solver.load_weights(["run_iter_4.caffemodel"])
    solver.net.export("a.onnx")
    solver.net.save_weights("a.caffemodel")
    rebuild(project)
    recompute_the_mean(project)
    assert_equal(predicted(project, "--model a.onnx"), expected)
    assert_equal(predicted(project, "--model net.prototxt --weights a.caffemodel"), expected)
