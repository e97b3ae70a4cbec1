import csv
import json
import re
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import datum
from caffelike.experiments.evaluation import scorer
from caffelike.experiments.evaluation.confusion import Counts
from tests import nets
from tests.nets import classify, conv, data, dense, layer, softmax_loss
from tests.workspace import colour_images, png, run_caffe, write_records

TOP5 = layer("Accuracy", "top5", "scores label", rest="accuracy_param { top_k: 5 }")
FASHION = data("sample/test_lmdb", 20, "scale: 0.004") + classify("data", 10) + TOP5
MODEL = "--model net.prototxt --weights run_iter_4.caffemodel"


def evaluate(project, line=MODEL):
    result = project.command("evaluate", "--json", *line.split())
    assert result.code == 0, result.last_line
    return json.loads(result.printed)


def refusal(project, line):
    result = project.command("evaluate", *line.split())
    assert result.code == 1
    return result.last_line


def trained(project, net=FASHION, **fields):
    project.write(net)
    project.train(**fields)


def rows(name):
    return list(csv.reader(Path("out", name).read_text().splitlines()))


def scores_and_labels(count):
    """One record at a time, by the library."""
    net = caffelike.load_net("net.prototxt", weights="run_iter_4.caffemodel")
    items = [net.layers.data[index] for index in range(count)]
    images, labels = map(torch.stack, zip(*items, strict=True))
    with torch.no_grad():
        return net.inspect({"data": images, "label": labels}, ["scores"])["scores"], labels.long()


@pytest.mark.parametrize("tester", ["ours", pytest.param("caffe", marks=pytest.mark.caffe)])
def test_it_equals_caffe_test_where_the_batches_cover_the_set(project, tester):
    trained(project)
    line = f"test {MODEL} --iterations 15".split()
    log = run_caffe(".", line) if tester == "caffe" else project.command(*line).log
    expected = {name: float(x) for name, x in re.findall(r"cpp:330\] (\w+) = (\S+)", log)}
    [found] = evaluate(project)["models"]
    assert found["outputs"] == pytest.approx(expected, abs=1e-5)
    assert [found["top1"], found["top5"]] == pytest.approx(
        [expected["accuracy"], expected["top5"]], abs=1e-6
    )


@pytest.mark.parametrize("batch", [7, 299, 512])
def test_each_record_counts_once_whatever_the_batch(project, batch, monkeypatch):
    monkeypatch.setattr(scorer, "_SCORES_AT_ONCE", 500)
    trained(project)
    scores, labels = scores_and_labels(300)
    found = evaluate(project, f"{MODEL} --batch-size {batch}")
    right = labels[scores.argmax(1) == labels]
    assert [row["total"] for row in found["classes"]] == labels.bincount().tolist()
    assert [row["right"] for row in found["classes"]] == right.bincount(minlength=10).tolist()
    loss = torch.nn.functional.cross_entropy(scores, labels).item()
    assert found["models"][0]["outputs"]["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_files_hold_the_matrix_and_the_most_confident_mistakes(project):
    trained(project)
    names = ["=1+1", "$a_$", "a,b", *"defghij"]
    Path("names.txt").write_text("\n".join(names))
    printed = project.command("evaluate", *MODEL.split(), "--labels=names.txt", "-o=out").printed
    scores, labels = scores_and_labels(300)
    confidence, predicted = scores.softmax(1).max(1)
    matrix = (labels * 10 + predicted).bincount(minlength=100).reshape(10, 10)
    heading, *body = rows("confusion.csv")
    assert heading[1:] == ["'=1+1", *names[1:]]
    assert [list(map(int, row[1:])) for row in body] == matrix.tolist()
    assert re.search(rf"\na,b +{matrix[2, 2]} +{matrix[2].sum()} ", printed)
    worst = (confidence * (predicted != labels)).argsort(descending=True)[:40]
    assert [row[0] for row in rows("mistakes.csv")[1:]] == [f"{at:08}" for at in worst]
    assert [float(row[3]) for row in rows("mistakes.csv")[1:]] == pytest.approx(
        confidence[worst].tolist(), abs=1e-5
    )
    assert all(cv2.imread(f"out/{name}.png").std() > 10 for name in ("confusion", "mistakes"))


def test_a_prefix_scores_every_snapshot_and_names_the_best(project):
    trained(project, max_iter=12, snapshot=4, base_lr=0.3)
    each = [
        evaluate(project, f"--model net.prototxt --weights run_iter_{at}.caffemodel --batch-size 7")
        for at in (4, 8, 12)
    ]
    best = max(each, key=lambda found: found["models"][0]["top1"])
    for line in "--model net.prototxt --weights run", "--solver solver.prototxt":
        found = evaluate(project, f"{line} --batch-size 7")
        assert found["models"] == [one["models"][0] for one in each]
        assert (found["best"], found["classes"]) == (best["best"], best["classes"])
    Path("run_iter_8.caffemodel").write_bytes(Path("run_iter_4.caffemodel").read_bytes()[:999])
    result = project.command("evaluate", "--model=net.prototxt", "--weights=.")
    assert (result.code, result.printed.count("caffemodel  ")) == (1, 2)
    assert result.last_line.endswith(" ./run_iter_8.caffemodel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "block", "count"),
    [
        ("ImageData", 'image_data_param { source: "data/from_root.txt" rand_skip: 5', 7),
        ("HDF5Data", 'hdf5_data_param { source: "data/three_files.txt"', 20),
    ],
)
def test_shuffled_lists_and_hdf5_rows_count_once(project, kind, block, count):
    source = layer(kind, "data", "", "data label", f"{block} shuffle: true batch_size: 3 }}")
    trained(project, source + classify("data"), base_lr=0)
    scores, labels = scores_and_labels(count)
    found = evaluate(project, f"{MODEL} -o out")
    assert [row["total"] for row in found["classes"]] == labels.bincount(minlength=5).tolist()
    wrong = (scores.argmax(1) != labels).nonzero()[:, 0].tolist()
    assert sorted(int(re.findall(r"\d+", row[0])[-1]) for row in rows("mistakes.csv")[1:]) == wrong


def test_pixels_are_counted_without_the_ignored_ones(project):
    masks = np.random.RandomState(0).choice([0, 1, 2, 255], (11, 1, 12, 10)).astype(np.uint8)
    write_records("masks", map(datum.encode, masks))
    reader = layer("Data", "label", rest='data_param { source: "masks" batch_size: 4 backend: 1 }')
    loss = softmax_loss(rest="loss_param { ignore_label: 255 }")
    trained(
        project, data(tops="data") + reader + conv("scores", "data", 3, "kernel_size: 1") + loss
    )
    totals = [row["total"] for row in evaluate(project)["classes"]]
    assert totals == [(masks == label).sum() for label in range(3)]


def test_ties_and_nan_count_against_the_label():
    counts = Counts(3, are_probabilities=False)
    scores = [[1, 1, 0], [torch.nan] * 3, [-torch.inf] * 3, [2, 1, 0]]
    counts.add(torch.tensor(scores), torch.zeros(4, dtype=torch.long), torch.arange(4))
    assert counts.confusion == {(0, 1): 3, (0, 0): 1}


def test_the_last_accuracy_is_scored_unless_a_blob_is_named(project):
    side = dense("side", "data", 7) + softmax_loss("side", name="side_loss")
    trained(project, nets.PERCEPTRON + side)
    assert len(evaluate(project)["classes"]) == 5
    assert len(evaluate(project, f"{MODEL} --blob side")["classes"]) == 7
    assert "did you mean 'side'" in refusal(project, f"{MODEL} --blob sides")


def test_a_model_alone_is_scored_on_the_source_that_is_given(project):
    project.train()
    assert "only its training data" in refusal(project, "--weights run")
    assert evaluate(project, "--weights run --source data/colour_test")["records"] == 7


def test_data_without_an_end_gives_each_model_the_batches_of_a_test(project):
    Path("0.png").write_bytes(png(colour_images(1, 9, 9, seed=1)[0]))
    Path("windows.txt").write_text(
        "# 0\n0.png\n3\n9\n9\n3\n1 1 0 0 4 4\n1 1 2 2 8 8\n0 0 1 1 5 5\n"
    )
    block = (
        'window_data_param { source: "windows.txt" batch_size: 4 } transform_param { crop_size: 3 }'
    )
    net = layer("WindowData", "data", "", "data label", block) + classify("data", 2)
    trained(project, net, base_lr=0, snapshot=2)
    Path("solver.prototxt").write_text(project.SOLVER + " test_iter: 3 test_interval: 9")
    found = evaluate(project, "--solver solver.prototxt")
    first, second = (model["outputs"] for model in found["models"])
    assert (found["records"], first) == (12, second)
    log = project.command("test", *MODEL.split(), "--seed", 1).log
    [loss] = re.findall(r"cpp:330\] loss = (\S+)", log)
    assert evaluate(project)["models"][0]["outputs"]["loss"] == pytest.approx(float(loss), 1e-4)


def test_what_cannot_be_scored_is_refused(project):
    project.train()
    assert "or a snapshot prefix" in refusal(project, "--model net.prototxt --weights walk")
    project.write(nets.given(data=(1, 3)) + dense("scores", "data"))
    assert "give a train/val net" in refusal(project, MODEL)
    project.write(data() + dense("hidden", "data", 6))
    assert "no Accuracy layer" in refusal(project, MODEL)


def test_memory_is_flat_over_ten_times_the_records(project):
    trained(project, data(batch=10) + classify("data"))
    record, peaks = datum.encode(colour_images(1, 12, 10, seed=0)[0], 1), []
    for count in 300, 300, 3000:  # The first run imports modules.
        write_records(source := f"db{len(peaks)}", [record] * count)
        tracemalloc.start()
        assert evaluate(project, f"{MODEL} --source {source}")["records"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2700 * len(record) / 4
