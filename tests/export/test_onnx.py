"""The ONNX export's graph, options, checks and refusals."""

import os

import numpy as np
import onnx
import pytest
import torch

import caffelike
from caffelike.data import datum
from caffelike.data.database import open_database
from caffelike.export.to_onnx import model
from caffelike.formats.schema import NetParameter
from caffelike.layers.base import LAYER_TYPES
from tests.export.cases import BEYOND_CAFFE, DIRECT, SEQUENCE, TIES, X, recurrent
from tests.export.running import (
    TRAINED,
    assert_close,
    operators,
    our_forward,
    prepare,
    refusal,
    run_onnx,
    succeed,
)
from tests.nets import XAVIER, classify, conv, data, dense, given, in_place, layer, pool
from tests.parity.model_cases import alexnet
from tests.parity.more_layer_cases import of

EXPORT = ("export", *TRAINED, "-o", "net.onnx")
BIASED = "scale_param { bias_term: true }"


def exported(project, net, *flags, **settings):
    project.write(net)
    inputs = prepare(**settings)
    succeed(project, *EXPORT, *flags)
    return inputs


def assert_same_as_ours(inputs):
    assert_close(run_onnx(inputs), our_forward(inputs, "net.prototxt"))


def axes(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


def test_alexnet_is_plain_operators_under_its_blob_names(project):
    exported(project, alexnet())
    graph = onnx.load("net.onnx").graph
    assert set(operators()) == {"Conv", "Relu", "LRN", "MaxPool", "Flatten", "Gemm", "Softmax"}
    assert axes(graph.input) == {"data": ["batch", 3, 35, 35]}
    assert axes(graph.output) == {"prob": ["batch", 5]}
    makers = {name: node.op_type for node in graph.node for name in node.output}
    expected = {
        "conv1": "Relu",
        "norm1": "LRN",
        "pool5": "MaxPool",
        "fc7": "Relu",
        "scores": "Gemm",
    }
    assert expected.items() <= makers.items()


def test_a_solver_and_a_snapshot_are_enough(project):
    project.train()
    arguments = ("--solver", "solver.prototxt", "--snapshot", "run_iter_4.solverstate")
    assert "largest error is" in succeed(project, "export", *arguments, "-o", "net.onnx").printed
    net = caffelike.load_net("net.prototxt", weights="run_iter_4.caffemodel")
    blobs = net.inspect({}, ["data", "scores"])
    expected = blobs["scores"].detach().softmax(1).numpy()
    assert_close(run_onnx([{"data": blobs["data"].numpy()}]), [[expected]])


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 21, 23])
def test_opsets(project, opset):
    branches = [
        of("MVN", "", "x", "a"),
        of("Reduction", "axis: 2 operation: SUMSQ", "x", "b"),
        of("ArgMax", "out_max_val: true", "x", "c"),
        of("Slice", "", "x", "d e"),
        of("Softmax", "", "x", "g"),
        pool("f", "x", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    ]
    inputs = exported(project, X + "".join(branches), "--opset", opset)
    assert onnx.load("net.onnx").opset_import[0].version == opset
    assert_same_as_ours(inputs)


def test_the_newest_opset_that_is_offered_can_be_written(project):
    inputs = exported(project, X + conv("y", "x"))
    newest = refusal(project, *EXPORT, "--overwrite", "--opset", "999").split()[-1]
    succeed(project, *EXPORT, "--overwrite", "--opset", newest)
    assert onnx.load("net.onnx").opset_import[0].version == int(newest) >= 22
    assert_same_as_ours(inputs)


def test_a_fixed_batch_leaves_no_free_axis(project):
    net = X + of("Slice", "axis: 0", "x", "a b") + of("Flatten", "axis: 0 end_axis: 1", "b")
    exported(project, net, "--batch", "6")
    graph = onnx.load("net.onnx").graph
    shapes = {"x": [6, 4, 8, 8], "a": [3, 4, 8, 8], "y": [12, 8, 8]}
    assert axes([*graph.input, *graph.output]) == shapes
    assert_same_as_ours([{"x": np.random.default_rng(0).random(shapes["x"], np.float32)}])
    line = refusal(project, *EXPORT, "--overwrite", "--batch", "3")
    assert "--batch 3" in line
    assert "do not divide 3" in line


def test_a_fixed_batch_keeps_the_record_of_preprocessing(project):
    exported(project, alexnet(), "--bake-transform")
    record = onnx.load("net.onnx").metadata_props
    succeed(project, *EXPORT, "--overwrite", "--bake-transform", "--batch", "1")
    fixed = onnx.load("net.onnx")
    assert axes(fixed.graph.input) == {"data": [1, 3, 35, 35]}
    assert fixed.metadata_props == record != []


def test_a_fixed_batch_of_a_recurrent_net_is_its_streams(project):
    exported(project, DIRECT["lstm-plain"], "--batch", "1")
    assert axes(onnx.load("net.onnx").graph.input) == {"x": [3, 1, 5], "cont": [3, 1]}


def test_a_net_of_one_batch_size_takes_no_other(project):
    exported(project, X + of("Reshape", "shape { dim: [2, 256] }"), "--batch", "2")
    assert "--batch 1: net.prototxt: layer 'y'" in refusal(project, *EXPORT, "--batch", "1")


def test_the_refusal_of_a_python_layer_names_the_blobs_before_it(project):
    net = X + conv("a", "x") + conv("b", "a")
    project.write(net + layer("Python", "y", "a b", rest="python_param { module: 'm' layer: 'L' }"))
    arguments = ("export", "--model", "net.prototxt", "--random-weights", "-o", "net.onnx")
    assert "--outputs a,b ends the net" in refusal(project, *arguments)
    succeed(project, *arguments, "--outputs", "a,b")


def normalised(blob):
    return in_place("BatchNorm", blob) + in_place("Scale", blob, BIASED)


def test_batch_norm_and_scale_are_one_operator_or_none(project):
    net = X + conv("a", "x", 6, "kernel_size: 3 group: 2 bias_term: false") + normalised("a")
    net += of("Deconvolution", f"num_output: 4 group: 2 kernel_size: 2 {XAVIER}", "a", "b")
    net += normalised("b") + dense("c", "b", 5, "transpose: true") + normalised("c")
    # This one's bottom has another reader, so it cannot be folded.
    net += dense("d", "c") + layer("BatchNorm", "e", "d") + of("Eltwise", "", "d e")
    assert_same_as_ours(exported(project, net))
    assert operators().count("BatchNormalization") == 4
    assert "Mul" not in operators()
    assert_same_as_ours(exported(project, net, "--fold-batch-norm"))
    expected = ["Conv", "ConvTranspose", "Flatten", "Gemm", "Gemm", "BatchNormalization", "Add"]
    assert operators() == expected


@pytest.mark.parametrize(
    "transform",
    [
        'mean_file: "data/colour.binaryproto" crop_size: 7 scale: 0.01',
        "mean_value: [90, 120, 150] scale: 0.02",
        "mean_value: 99",
    ],
)
def test_a_baked_transform_does_what_the_data_layer_does(project, transform):
    net = data(transform=transform) + conv("c", "data", 2, "kernel_size: 3 pad: 1")
    exported(project, net + layer("Silence", "hush", "label", ""), "--bake-transform")
    records = open_database("data/colour").read(b"", 4)[0]
    pixels = np.array([datum.decode(record, "")[0] for record in records], np.float32)
    pixels = pixels[:, :, 2:9, 1:8] if "crop" in transform else pixels
    expected = caffelike.load_net("net.prototxt", weights="net.caffemodel")()["c"]
    assert_close(run_onnx([{"data": pixels}]), [[expected.detach().numpy()]])


def test_a_mean_and_scale_can_be_given(project):
    exported(project, given(x=(1, 2, 1, 1)) + of("ReLU"), "--mean", "10,20", "--scale", "0.5")
    [[found]] = run_onnx([{"x": np.full((1, 2, 1, 1), 30, np.float32)}])
    assert found.ravel().tolist() == [10, 5]
    assert "has no data layer" in refusal(project, *EXPORT, "--bake-transform")
    assert "the mean is 3 x 1 x 1" in refusal(project, *EXPORT, "--mean", "1,2,3")


FREE = {
    "fcn": conv("c", "x", 3, "kernel_size: 3 pad: 4")
    + pool("p", "c", "kernel_size: 2 stride: 2")
    + of("Deconvolution", f"num_output: 2 kernel_size: 4 stride: 2 {XAVIER}", "p", "up")
    + of("Crop", "offset: 3", "up x"),
    "pools": "".join(
        pool(f"{kind}{k}{s}{p}", "x", f"pool: {kind} kernel_size: {k} stride: {s} pad: {p}")
        for kind in ("MAX", "AVE")
        for k, s, p in [(3, 2, 0), (3, 2, 1), (2, 3, 1), (1, 2, 0), (2, 4, 0), (4, 3, 3), (3, 1, 1)]
    ),
    "mask": pool("y", "x", "kernel_size: 2 stride: 3", "y where"),
    "spp": of("SPP", "pyramid_height: 2", "x", "a") + of("SPP", "pyramid_height: 2 pool: AVE"),
    "shapes": of("Flatten", "axis: 2", "x", "a")
    + of("Reshape", "axis: 1 num_axes: 1 shape { dim: [2, 2] }", "x", "b")
    + of("ArgMax", "top_k: 2", "x", "c")
    + conv("d", "b", 2, "kernel_size: 2 axis: 2"),
}


@pytest.mark.parametrize("name", FREE)
def test_a_free_size_holds_at_every_remainder(project, name):
    exported(project, X + FREE[name], "--free-size")
    assert axes(onnx.load("net.onnx").graph.input) == {"x": ["batch", 4, "height", "width"]}
    random = np.random.default_rng(0)
    shapes = [(1 + size % 2, 4, size, 19 - size) for size in range(6, 13)]
    assert_same_as_ours([{"x": random.standard_normal(shape, np.float32)} for shape in shapes])


def test_what_fixes_a_size_is_named(project):
    project.write(X + of("Reshape", "shape { dim: [2, 256] }", tops="r") + dense("y", "r"))
    prepare()
    assert (
        "stays fixed, since no other fits: net.prototxt: layer 'r'" in succeed(project, *EXPORT).log
    )
    assert axes(onnx.load("net.onnx").graph.input) == {"x": [2, 4, 8, 8]}
    assert "layer 'r'" in refusal(project, *EXPORT, "--free-size")


def test_a_filter_may_keep_any_number_of_items(project):
    exported(project, DIRECT["filter"])
    items = np.arange(12, dtype=np.float32).reshape(4, 3)
    for keep in ([0, 0, 0, 0], [0, 2, 0, -1]):
        [[found]] = run_onnx([{"x": items, "keep": np.float32(keep)[:, None]}])
        assert found.tolist() == np.tile(items[np.flatnonzero(keep)], 2).tolist()


def test_lstm_is_a_node_for_each_timestep_or_for_the_whole_sequence(project):
    net = given(**SEQUENCE) + recurrent("LSTM")
    exported(project, net)
    assert operators().count("LSTM") == 3
    exported(project, net, "--whole-sequences")
    assert operators().count("LSTM") == 1
    assert axes(onnx.load("net.onnx").graph.output) == {"y": ["time", "batch", 4]}
    cont = np.float32([[0] * 3] + [[1] * 3] * 6)
    x = np.random.default_rng(0).standard_normal((7, 3, 5), np.float32)
    assert_same_as_ours([{"x": x, "cont": cont}])


def test_a_large_model_keeps_its_weights_beside_it(project, monkeypatch):
    monkeypatch.setattr(model, "MOST_INLINE_BYTES", 10_000)
    inputs = exported(project, X + dense("h", "x", 50) + dense("y", "h", 300))
    assert os.path.getsize("net.onnx") < 2000 < os.path.getsize("net.onnx.data")
    os.mkdir("moved")
    for name in ("net.onnx", "net.onnx.data"):
        os.rename(name, f"moved/{name}")
    assert_close(run_onnx(inputs, "moved/net.onnx"), our_forward(inputs, "net.prototxt"))


@pytest.mark.slow
def test_a_model_past_two_gigabytes(project):
    """Every weight is 2**-14, so each layer gives the mean of its bottom."""
    layers = [dense(f"fc{i + 1}", f"fc{i}", 2**14, fillers="") for i in range(3)]
    project.write(given(fc0=(1, 2**14)) + "".join(layers))
    blobs = {"weight": torch.tensor(2**-14).expand(2**14, 2**14), "bias": torch.zeros(2**14)}
    state = {f"fc{i}.{name}": tensor for i in (1, 2, 3) for name, tensor in blobs.items()}
    torch.save(state, "weights.pt")
    succeed(
        project, "export", "--model", "net.prototxt", "--weights", "weights.pt", "-o", "net.onnx"
    )
    assert os.path.getsize("net.onnx.data") > 3 * 2**30
    [[found]] = run_onnx([{"fc0": np.full((1, 2**14), 3, np.float32)}])
    os.remove("net.onnx.data")
    assert found.tolist() == [[3] * 2**14]


def test_a_wrong_form_is_caught_and_named_and_leaves_the_old_file(project, monkeypatch):
    exported(project, data() + conv("c", "data") + layer("TanH", "bent", "c") + classify("bent"))
    before, files = project.bytes_of("net.onnx"), sorted(os.listdir())
    monkeypatch.setattr(LAYER_TYPES["TanH"], "onnx", lambda layer, g, x: g.op("Softsign", x))
    message = refusal(project, *EXPORT)
    assert "net.prototxt: layer 'bent': this TanH is the first layer that differs" in message
    monkeypatch.setattr(LAYER_TYPES["TanH"], "onnx", lambda layer, g, x: g.op("Tanh", x, x))
    assert "onnx.checker refuses the model" in refusal(project, *EXPORT)
    monkeypatch.setattr(LAYER_TYPES["TanH"], "onnx", None)
    assert "layer 'bent': type 'TanH' has no ONNX form" in refusal(project, *EXPORT)
    assert (project.bytes_of("net.onnx"), sorted(os.listdir())) == (before, files)


def test_a_near_tie_is_no_fault(project, monkeypatch):
    """The form is off by rounding, which turns the Threshold after it round."""
    project.write(TIES + of("Power", "", "ties", "same") + of("Threshold", "threshold: 1", "same"))
    prepare()
    monkeypatch.setattr(LAYER_TYPES["Power"], "onnx", lambda layer, g, x: g.op("Mul", x, 1 + 2e-7))
    assert "near ties" in succeed(project, *EXPORT).log
    monkeypatch.setattr(LAYER_TYPES["Power"], "onnx", lambda layer, g, x: g.op("Mul", x, 1.01))
    assert "layer 'same'" in refusal(project, *EXPORT)


def test_a_file_in_the_way_becomes_a_backup(project):
    (project.folder / "net.onnx").write_text("mine")
    exported(project, BEYOND_CAFFE["clip"])
    succeed(project, *EXPORT, "--overwrite")
    assert [path.read_text() for path in project.folder.glob("net.onnx.*")] == ["mine"]


def test_awkward_names_stay_distinct(project):
    net = NetParameter()
    net.layer.add(type="Input", top=["a/Relu"]).input_param.shape.add(dim=[1, 3])
    for bottom, top in [("a/Relu", ""), ("", "a"), ("a", "a"), ("a", 'b"\n')]:
        net.layer.add(name="a", type="ReLU", bottom=[bottom], top=[top])
    assert_same_as_ours(exported(project, str(net)))
    assert list(axes(onnx.load("net.onnx").graph.output)) == ['b"\n']


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("--model net.prototxt -o x.onnx", 1, "give --weights or --snapshot"),
        ("--model net.prototxt --weights absent -o x.onnx", 1, "'absent' is not found"),
        ("--model solver.prototxt -o x.onnx", 1, "give it as --solver"),
        (
            "--model net.prototxt --random-weights -o x.onnx --opset 10",
            1,
            "--opset must be from 11",
        ),
        ("--model net.prototxt --random-weights -o no/x.onnx", 4, "cannot write no/x.onnx"),
        ("--model net.prototxt --shape lable=4 -o x.prototxt", 1, "did you mean 'label'"),
        ("--model net.prototxt --weights net.prototxt -o x.onnx", 1, "not a caffemodel"),
        ("--model net.prototxt -o x.prototxt --fold-batch-norm", 2, "only for a .onnx"),
        ("--model net.prototxt -o x.txt", 2, "must end in .onnx"),
        ("-o x.onnx", 2, "either --model or --solver"),
    ],
)
def test_refusals(project, arguments, code, words):
    assert words in refusal(project, "export", *arguments.split(), code=code)
    assert not list(project.folder.glob("x.*"))


def test_a_model_that_lacks_a_layer_is_refused_unless_fillers_will_do(project):
    inputs = exported(project, X + dense("a", "x"))
    project.write(X + dense("a", "x") + dense("b", "a", fillers="weight_filler { value: 2 }"))
    assert "net.caffemodel has no weights for these layers: b" in refusal(project, *EXPORT)
    succeed(project, *EXPORT, "--keep-fillers")
    assert_same_as_ours(inputs)


def test_a_layer_that_stays_random_is_refused(project):
    project.write(X + in_place("Dropout", "x", "phase: TRAIN") + of("ReLU"))
    message = refusal(project, "export", "--model", "net.prototxt", "-o", "net.onnx")
    assert "layer 'x_dropout': with phase: TRAIN" in message
