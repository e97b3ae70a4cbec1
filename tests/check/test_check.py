"""`check` and `draw`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import caffelike
from tests.nets import PERCEPTRON, classify, conv, data, dense, given, in_place, layer, pool
from tests.parity.cases import CASES

ABSENT = data("gone") + conv("c", "data") + classify("c")


def check(project, *flags, file="net.prototxt"):
    result = project.command("check", file, "--json", *flags)
    report = json.loads(result.printed)
    assert result.code == (not report["ok"]) == bool(report["problems"])
    assert not result.log
    return report


def assert_each_once(found, expected):
    for text in expected:
        assert len([entry for entry in found if text in entry]) == 1, (text, found)
    assert len(found) == len(expected), found


def test_shapes_parameters_and_flops_need_no_memory(project):
    net = given(x=(2, 4, 9, 9)) + conv("c", "x", 6, "kernel_size: 3 group: 2")
    project.write(net + dense("a", "c", 40_000) + dense("b", "a", 50_000))
    report = check(project)
    assert report["blobs"] == {
        "x": [2, 4, 9, 9],
        "c": [2, 6, 7, 7],
        "a": [2, 40_000],
        "b": [2, 50_000],
    }
    assert report["parameters"] == 6 * 19 + 40_000 * 295 + 50_000 * 40_001
    assert report["layers"][1]["flops"] == 2 * (2 * 3 * 3) * (2 * 6 * 7 * 7)
    assert "2,000,050,000" in project.command("check", "net.prototxt").printed


def test_absent_data_is_no_error_and_a_shape_stands_in(project):
    project.write(ABSENT.replace("mean_value: 120", "crop_size: 5"))
    report = check(project)
    assert (report["ok"], report["blobs"], report["flops"]) == (True, {}, None)
    assert "'data/gone' is not found" in report["notes"][0]
    for flag, shape in {
        "3,8,8": [4, 4, 3, 3],
        "2x1x9x9": [2, 4, 7, 7],
        "data=1,1,3,3": [1, 4, 1, 1],
    }.items():
        report = check(project, "--shape", flag)
        assert (report["blobs"]["c"], report["blobs"]["label"]) == (shape, shape[:1])
    assert "did you mean 'data'" in check(project, "--shape", "dta=1")["problems"][0]


def test_a_shape_replaces_an_inputs(project):
    project.write(given(x=(1, 3, 5, 5)) + conv("c", "x"))
    assert check(project, "--shape", "2,3,7,9")["blobs"]["c"] == [2, 4, 5, 7]


def test_a_net_is_read_in_test_unless_told(project):
    assert "accuracy" in check(project)["blobs"]
    assert "accuracy" not in check(project, "--phase", "TRAIN")["blobs"]


def test_a_finding_has_its_facts_whatever_the_names_say(project):
    path = "it's is a template that is not filled in"
    project.write(ABSENT.replace("data/gone", path) + conv("d", "c", "${N}"))
    template, *_ = findings = check(project)["findings"]
    assert (template["severity"], template["kind"]) == ("error", "template")
    missing = [(x["severity"], x["path"]) for x in findings if x["kind"] == "missing file"]
    assert missing == [("note", path)]


def test_all_errors_at_once(project):
    net = (
        data()
        + layer("Frob", "a", "data", rest="frob_param { deep { x: [1, 2] } }")
        + conv("b", "a", options="", fillers="")
        + dense("c", "a", fillers='weight_filler { type: "xaver" }')
        + pool("d", "data", "kernel_size: 2 pool: MEDIAN")
        + pool("wide", "data", "kernel_size: 99")
        + layer("ReLU", "e", "dta")
        + layer("ReLU", "f", "e", rest="include { } exclude { }")
        + layer("Eltwise", "g", "data label")
    )
    project.write(net, 'net: "net.prototxt" typ: "Adam" lr_policy: "step" iter_size: 0')
    expected = [
        "net.prototxt:2: LayerParameter has no field 'frob_param'",
        "type 'Frob'",
        "'xaver'",
    ]
    expected += ["'b': convolution_param.kernel_size", ":5: pool has no value MEDIAN", "too large"]
    expected += ["bottom 'dta'", "include or exclude", "shapes differ"]
    assert_each_once(check(project)["problems"], expected)
    expected += ["no field 'typ'", "positive stepsize", "needs gamma", "iter_size"]
    assert_each_once(check(project, file="solver.prototxt")["problems"], expected)


def test_warnings(project):
    net = data().replace("backend", "mirror: true backend") + dense("h", "data", fillers="")
    net += in_place("Sigmoid", "h") + in_place("Dropout", "h") + classify("h")
    solver = (
        project.SOLVER + ' type: "Adam" gamma: 0.1 rms_decay: 0.5 test_iter: 2 test_interval: 1'
    )
    project.write(net, solver)
    report = check(project, file="solver.prototxt")
    assert report["ok"]
    expected = ["weights of 'h' start at zero", "Adam runs with momentum 0", "gamma has no effect"]
    expected += [
        "rms_decay has no",
        "data_param.mirror has no",
        "layer 'h_sigmoid' (Sigmoid)'s gradient",
    ]
    assert_each_once(report["traps"], [*expected, "= 8 does not cover the 11 test records"])


def test_in_place_warnings_need_no_data(project):
    chain = in_place("ReLU", "c") + in_place("BatchNorm", "c")
    project.write(data("gone") + conv("c", "data") + chain + classify("c"))
    assert_each_once(check(project)["traps"], ["layer 'c_batchnorm': this BatchNorm runs in place"])


@pytest.mark.parametrize(
    "name",
    [
        "model-lenet",
        "model-alexnet",
        "model-wrn-sgd-msra",
        "net-harmless-in-place",
        "in-place-tanh-relu",
    ],
)
def test_ordinary_nets_pay_nothing_for_in_place_gradients(project, data_folder, name):
    CASES[name].write(project.folder, data_folder)
    assert not caffelike.load_solver("solver.prototxt").net.graph.overwrites


def test_a_test_net_that_does_not_fit(project):
    Path("test.prototxt").write_text(PERCEPTRON.replace("num_output: 6", "num_output: 7"))
    project.write(
        solver=project.SOLVER + ' test_net: "test.prototxt" test_iter: 11 test_interval: 1'
    )
    assert_each_once(check(project, file="solver.prototxt")["problems"], ["differ from the train"])


HOSTILE = r"a\"]; evil -> x [label=\"\\N&amp;\n<b>`#quot;|"


def test_names_stay_text_in_drawings(project):
    project.write(given(x=(1, 2)) + layer("ReLU", "r", "x").replace('"r"', f'"{HOSTILE}"'))
    lines = project.command("draw", "net.prototxt", "--format", "mermaid").printed.splitlines()
    label = lines[2].partition('["')[2].partition('"]')[0].replace("<br>", "")
    assert label.endswith("ReLU")
    assert not set(label) & set('"<>`|[]\\&')
    assert len(project.command("check", "net.prototxt").printed.splitlines()) == 7


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_sees_each_layer_with_its_shapes(project):
    project.write(PERCEPTRON.replace('name: "hidden"', f'name: "{HOSTILE}"'))
    text = project.command("draw", "net.prototxt").printed
    laid_out = json.loads(subprocess.check_output(["dot", "-Tjson"], input=text, text=True))
    drawn = [
        [part["text"] for part in item["_ldraw_"] if part["op"] == "T"]
        for item in laid_out["objects"] + laid_out["edges"]
    ]
    assert len(laid_out["objects"]) == 6 + 2
    assert ['a"]; evil -> x [label="\\N&amp;\\n<b>`#quot;|', "InnerProduct"] in drawn
    assert ["4x3x12x10"] in drawn
    assert project.command("draw", "net.prototxt", "-o", "net.png").code == 0
    assert project.bytes_of("net.png").startswith(b"\x89PNG")
