"""A project's own Caffe. The sources and their table are made up, since we ship none of Caffe's."""

import math
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from google.protobuf import message_factory, text_format

import caffelike
from caffelike.formats import cpp, wire
from caffelike.formats.own_caffe import own_caffes
from caffelike.formats.recognition import recognise
from caffelike.formats.schema import LayerParameter
from tests.nets import dense, dummy, given, layer
from tools import digest_sources

NET = dummy("x", (2, 3)) + dense("p", "x", 3) + layer("EuclideanLoss", "loss", "p x")
LOSS = "src/caffe/layers/sigmoid_cross_entropy_loss_layer.cpp"
PROTO = "src/caffe/proto/caffe.proto"


def method(owner, name, body="a = 1;"):
    return f"template <typename Dtype>\nvoid {owner}<Dtype>::{name}(int a) {{\n  {body}\n}}\n"


def layer_source(kind, body="a = 1;"):
    passes = method(f"{kind}Layer", "Forward_cpu", body) + method(
        f"{kind}Layer", "Backward_cpu", "b;"
    )
    return f"namespace caffe {{\n{passes}INSTANTIATE_CLASS({kind}Layer);\n}}\n"


BVLC = {
    "src/caffe/blob.cpp": method("Blob", "FromProto") + method("Blob", "ToProto", "c;"),
    "src/caffe/layer.cpp": "INSTANTIATE_CLASS(Layer);",
    "src/caffe/solvers/sgd_solver.cpp": method("SGDSolver", "ApplyUpdate")
    + method("SGDSolver", "GetLearningRate", 'if (lr_policy == "fixed") { r = 1; } else { d; }'),
    "src/caffe/solvers/adam_solver.cpp": method("AdamSolver", "ComputeUpdateValue"),
    "src/caffe/layers/ip.cpp": layer_source("InnerProduct"),
    "src/caffe/layers/relu_layer.cpp": layer_source("ReLU"),
    "src/caffe/layers/loss_layer.cpp": layer_source("Loss"),
    "include/caffe/losses.hpp": "class EuclideanLossLayer : public LossLayer<Dtype> {};",
    LOSS: layer_source("SigmoidCrossEntropyLoss"),
    PROTO: """message LayerParameter { optional InnerProductParameter inner_product_param = 1; }
        message InnerProductParameter {
          enum E { A = 0; }
          optional uint32 num_output = 1 [default = 7];
          optional int32 axis = 5 [default = 1];
        }
        message ParamSpec { optional float lr_mult = 3 [default = 3]; }""",
}
# Another fork, without a dialect, has taken over HED's file.
FORKS = {"bvlc": "bvlc HEAD", "ctpn": "hed HEAD", "hed": "hed HEAD"}
HED = {LOSS: layer_source("SigmoidCrossEntropyLoss", "balance();")}


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text.encode())


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clones")
    for fork, files in {"bvlc": BVLC, "hed": BVLC | HED}.items():
        write(folder / fork, files)
        for command in ("init", "add .", "-c user.name=a -c user.email=a commit -m a"):
            subprocess.check_output(["git", "-C", folder / fork, *command.split()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digest_sources, "FORKS", FORKS)
        patch.setattr(cpp, "TABLE", folder / "table")
        digest_sources.write_table(folder)
        return cpp.known_digests.__wrapped__()


@pytest.fixture
def own(project, table, monkeypatch):
    monkeypatch.setattr(cpp, "known_digests", lambda: table)
    project.write(NET)
    write("caffe-own", BVLC)
    return project


def change(name, old, new):
    assert old in BVLC[name]
    write("caffe-own", {name: BVLC[name].replace(old, new)})


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("src/caffe/blob.cpp", "a = 1", "a = 2", True),
        ("src/caffe/solvers/sgd_solver.cpp", "a = 1", "a = 2", True),
        ("src/caffe/layers/ip.cpp", "b;", "-b;", True),
        ("src/caffe/layers/loss_layer.cpp", "a = 1", "a = 2", True),
        (PROTO, "default = 3", "default = 2", True),
        (PROTO, "default = 7", "default = 2", False),
        ("src/caffe/blob.cpp", "\n", " // }\r\n\t/* { */", False),
        ("src/caffe/blob.cpp", "a = 1;", 'a=1; LOG(INFO) << "}; //" << a;', False),
        ("src/caffe/blob.cpp", "c;", "d;", False),
        ("src/caffe/solvers/sgd_solver.cpp", "a = 1;", "net_->set_iter(iter_); a = 1;", False),
        ("src/caffe/solvers/sgd_solver.cpp", "a = 1;", "net_->Prune(iter_); a = 1;", True),
        ("src/caffe/blob.cpp", "a = 1;", 'a = 1; if (isnan(f(a))) { LOG(FATAL) << "x"; }', False),
        ("src/caffe/blob.cpp", "a = 1;", "a = 1; if (isnan(f(a))) { a = 0; }", True),
        ("src/caffe/solvers/sgd_solver.cpp", "r = 1", "r = 2", True),
        (
            "src/caffe/solvers/sgd_solver.cpp",
            "else",
            'else if (lr_policy == "a") { r; } else',
            False,
        ),
        ("src/caffe/solvers/sgd_solver.cpp", "else", 'else if (name == "a") { r; } else', True),
        (
            "src/caffe/solvers/sgd_solver.cpp",
            "else",
            'else if (lr_policy == "multifixed") { r; } else',
            True,
        ),
        ("src/caffe/blob.cpp", "c;\n}", "c;}" + method("Blob", "Added"), False),
        ("src/caffe/solvers/adam_solver.cpp", "a = 1", "a = 2", False),
        ("src/caffe/layers/relu_layer.cpp", "a = 1", "a = 2", False),
    ],
)
def test_only_a_change_that_the_run_uses_is_named(own, name, old, new, counts):
    change(name, old, new)
    log = own.train(test_iter=1, test_interval=2)
    assert log.count("own Caffe") == log.count(f"unknown changes in caffe-own/{name}.") == counts
    checked = own.command("check", "solver.prototxt")
    assert (name in checked.log + checked.printed) == counts


def test_a_rate_that_is_worked_out_in_a_new_file_is_a_change(own):
    rate = method("SGDSolver", "GetLearningRate", 'if (lr_policy == "fixed") { r = 2; }')
    write("caffe-own", {"src/caffe/solvers/rates.cpp": rate})
    assert "changes in caffe-own/src/caffe/solvers/rates.cpp" in own.command("check", ".").printed


def test_the_table_has_the_name_of_each_policy():
    assert digest_sources.policy_names() <= cpp.known_digests()["bvlc"]


def test_a_changed_project_is_not_ready(own):
    Path("go.py").write_text("import caffe\ncaffe.set_mode_cpu()\n")
    change("src/caffe/blob.cpp", "a = 1", "a = 2")
    said = own.command("check", ".").printed
    assert "Of 2 solvers, nets and scripts: 0 ready" in said
    assert "blob.cpp" in said


def test_a_script_without_nets_is_not_ready_either(own):
    Path("go.py").write_text("import caffe\ncaffe.set_mode_cpu()\n")
    Path("net.prototxt").unlink()
    Path("solver.prototxt").unlink()
    change("src/caffe/blob.cpp", "a = 1", "a = 2")
    assert "Of 1 solvers, nets and scripts: 0 ready" in own.command("check", ".").printed


def test_a_script_is_warned(own):
    Path("go.py").write_text("import caffe\ncaffe.Net('net.prototxt', caffe.TEST)\n")
    change("src/caffe/blob.cpp", "a = 1", "a = 2")
    assert own.command("run", "go.py").log.count("unknown changes") == 1


def test_a_deploy_net_uses_no_solver_and_no_backward_pass(own):
    change("src/caffe/layers/ip.cpp", "b;", "-b;")
    change("src/caffe/solvers/sgd_solver.cpp", "a = 1", "a = 2")
    own.write(given(x=(2, 3)) + dense("p", "x"))
    checked = own.command("check", "net.prototxt")
    assert checked.code == 0
    assert "own Caffe" not in checked.log + checked.printed


@pytest.mark.parametrize(
    ("files", "dialect", "weight"), [({}, None, 4), (HED, None, 1.5), (HED, "bvlc", 4)]
)
def test_a_known_source_decides_the_loss(own, files, dialect, weight):
    write("caffe-own", files)
    own.write(given(x=(1, 4), y=(1, 4)) + layer("SigmoidCrossEntropyLoss", "loss", "x y"))
    net = caffelike.load_net("net.prototxt", dialect=dialect)
    loss = net(torch.zeros(1, 4), torch.tensor([[1.0, 0, 0, 0]])).loss
    assert loss.item() == pytest.approx(weight * math.log(2))


def label_maps(project, field):
    cv2.imwrite("a.png", np.zeros((2, 2), "u1"))
    cv2.imwrite("m.png", np.array([[255, 100], [0, 0]], "u1"))
    Path("list.txt").write_text("a.png m.png")
    block = f'image_data_param {{ source: "list.txt" is_color: false {field} }}'
    text = layer("ImageLabelmapData", "in", tops="x y", rest=block)
    project.write(text + layer("SigmoidCrossEntropyLoss", "loss", "x y"))


def test_a_known_source_overrules_a_guess(own):
    write("caffe-own", {"src/caffe/layers/maps.cpp": layer_source("ImageLabelmapData")})
    label_maps(own, "")
    log = own.train()
    assert "loss = 2.77259" in log
    assert "the dialect" not in log


def test_a_caffe_that_lacks_a_type_decides_nothing(own):
    label_maps(own, "")
    assert "loss = 1.03972" in own.train()


@pytest.mark.parametrize(("value", "labels"), [("true", [1, 0, 0, 0]), ("false", [255, 100, 0, 0])])
def test_dss_has_bvlcs_loss(project, value, labels):
    label_maps(project, f"normalize: {value}")
    assert "loss = 2.77259" in project.train()
    project.write(Path("net.prototxt").read_text().rpartition("layer {")[0])
    assert caffelike.load_net("net.prototxt")()["y"].flatten().tolist() == labels


def test_a_model_of_dss_is_not_heds():
    stored = LayerParameter(type="ImageLabelmapData")
    stored.image_data_param.MergeFromString(wire.varint(17 << 3) + b"\1")
    assert list(recognise([stored])) == ["dss"]


def test_other_layers_refuse_normalize(project):
    project.write(layer("ImageData", "in", tops="x y", rest="image_data_param { normalize: true }"))
    assert "ImageData does not support normalize" in project.refusal()


@pytest.mark.parametrize(
    ("caffe", "clone", "is_found"),
    [
        ("", "examples/a", True),
        ("examples/a/external/fork", "examples/a", True),
        ("examples/fork", "examples", True),
        ("examples/caffe", "examples/a", False),
        ("examples/caffe", "elsewhere", False),
    ],
)
def test_a_neighbours_caffe_is_not_the_projects(tmp_path, caffe, clone, is_found):
    write(tmp_path, {Path(caffe, PROTO): "", f"{clone}/.git": "", "examples/a/nets/net": ""})
    assert bool(own_caffes(str(tmp_path / "examples/a/nets"))) == is_found


def test_a_home_folder_is_not_searched(tmp_path, monkeypatch):
    write(tmp_path / "caffe", BVLC)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert not own_caffes(str(tmp_path))


def test_a_plug_in_gets_the_forks_defaults(own):
    proto = """message LayerParameter { optional GainParameter gain_param = 200; }
        message GainParameter {
          optional float by = 1; // optional float gone = 9;
          optional float lambda = 2 [default = 1e-1]; repeated int32 axes = 3;
        }"""
    write("caffe-own", {PROTO: proto, "src/caffe/layers/gain.cpp": layer_source("Gain")})
    own.write(given(x=(1,)) + layer("Gain", "y", "x", rest="gain_param { by: 2 }"))
    own.command("check", "net.prototxt", "--stubs", "stubs.py")
    stubs = Path("stubs.py").read_text()
    compile(stubs, "stubs.py", "exec")
    assert all(x in stubs for x in ("layers/gain.cpp", "lambda_=0.1,", "axes: list = [],"))
    assert "gone" not in stubs

    @caffelike.register_layer
    class Gain(torch.nn.Module):
        def __init__(self, by, lambda_):
            super().__init__()
            assert isinstance(by, float)
            self.factor = by * lambda_

        def forward(self, x):
            return x * self.factor

    assert caffelike.load_net("net.prototxt")(torch.ones(1))["y"].item() == pytest.approx(0.2)


def test_a_built_in_layer_gets_the_forks_default(own):
    change(PROTO, "default = 1", "default = 2")
    own.write(given(x=(1, 2, 3)) + dense("y", "x", 4) + dense("z", "x", "4 axis: 1"))
    tops = caffelike.load_net("net.prototxt")(torch.ones(1, 2, 3))
    assert (tops["y"].shape, tops["z"].shape) == ((1, 2, 4), (1, 4))


# Its block has the number of BVLC's power_param, and its Power has that of relu_param.
RENUMBERED = """message NetParameter { repeated LayerParameter layer = 100; }
    message LayerParameter {
      optional string name = 1; optional string type = 2;
      repeated string bottom = 3; repeated string top = 4;
      optional InputParameter input_param = 143;
      optional GainParameter gain_param = 122; optional PowerParameter power_param = 123;
    }
    message InputParameter { repeated BlobShape shape = 1; }
    message BlobShape { repeated int64 dim = 1 [packed = true]; }
    message GainParameter { enum Way { UP = 0; DOWN = 1; } optional Way way = 1; }
    message PowerParameter { optional float scale = 1 [default = 1]; optional bool odd = 2; }"""


def save_in_fork(text):
    write("caffe-own", {PROTO: RENUMBERED})
    net = message_factory.GetMessageClass(cpp.messages(RENUMBERED.encode())["NetParameter"])()
    Path("w.caffemodel").write_bytes(text_format.Parse(text, net).SerializeToString())


def test_a_model_is_read_by_the_forks_numbers(own):
    power = layer("Power", "y", "x", rest="power_param { scale: 3 }")
    save_in_fork(given(x=(1,)) + power + layer("Gain", "z", "y", rest="gain_param { way: DOWN }"))
    own.command("upgrade", "w.caffemodel", "w.prototxt")
    assert "gain_param { way: DOWN }" in Path("w.prototxt").read_text()

    @caffelike.register_layer
    class Gain(torch.nn.Module):
        def __init__(self, way):
            super().__init__()
            self.factor = {"UP": 2, "DOWN": 0.5}[way]

        def forward(self, x):
            return x * self.factor

    assert caffelike.load_net("w.caffemodel")(torch.ones(1))["z"].item() == 1.5


def test_a_models_field_that_we_lack_is_not_passed_over(own):
    save_in_fork(given(x=(1,)) + layer("Power", "y", "x", rest="power_param { odd: true }"))
    assert "layer 'y': it has settings of a fork" in own.command("check", "w.caffemodel").printed


def test_another_caffes_model_keeps_its_numbers(own):
    own.train()
    write("caffe-two/caffe", {PROTO: RENUMBERED})
    Path("run_iter_4.caffemodel").rename("caffe-two/w.caffemodel")
    assert own.command("check", "caffe-two/w.caffemodel").code == 0


def test_the_shipped_table_has_each_fork_of_the_tool():
    assert list(cpp.known_digests()) == list(digest_sources.FORKS)
