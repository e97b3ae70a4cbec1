"""A caffemodel alone is a net."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from caffelike.formats import binary, prototxt, wire
from caffelike.formats.schema import LayerParameter, NetParameter
from tests.export.running import assert_close, refusal, run_onnx, run_port, succeed
from tests.export.test_preprocessing import forget_the_record
from tests.nets import (
    PERCEPTRON,
    TEST_ONLY,
    TRAIN_ONLY,
    classify,
    conv,
    data,
    dense,
    given,
    in_place,
    layer,
    pool,
    softmax_loss,
)

MODEL = "run_iter_4.caffemodel"
SHARING = 'param { name: "w" } param { name: "b" }'
BODY = (
    conv("conv", "data")
    + layer(
        "BatchNorm", "norm", "conv", "conv", "batch_norm_param { use_global_stats: false } "
        + TRAIN_ONLY,
    )
    + layer("BatchNorm", "norm", "conv", "conv", TEST_ONLY)
    + in_place("ReLU", "conv")
    + pool("pool", "conv", "kernel_size: 2 stride: 2")
    + dense("hidden", "pool", 6)
    + in_place("Dropout", "hidden")
    + dense("side", "hidden", 6, rest=SHARING)
    + softmax_loss("side", "loss_weight: 0.3", "side_loss")
    + dense("twin", "side", 6, rest=SHARING)
    + classify("twin")
)  # fmt: skip
SMALL = conv("conv", "data") + pool("pool", "conv", "kernel_size: 2 stride: 2") + classify("pool")


def images(*shape):
    return [{"data": np.random.RandomState(0).randn(*shape).astype(np.float32)}]


def trained_and_lost(project, net):
    """Leave only the model, and the ONNX file that the lost net gives."""
    project.write(net)
    project.train()
    succeed(project, "export", "--model", "net.prototxt", "--weights", MODEL, "-o", "whole.onnx")
    for name in ("net.prototxt", "solver.prototxt", "data"):
        Path(name).unlink()


def write_model(path, text, extra=(), blobs=None):
    """`extra` gives raw fields for some layers, as a fork would store them."""
    chunks = []
    for spec in prototxt.parse(text, NetParameter, "text").layer:
        for shape in (blobs or {}).get(spec.name, []):
            spec.blobs.add(shape={"dim": shape}, data=np.linspace(-1, 1, np.prod(shape)))
        content = [spec.SerializeToString(), dict(extra).get(spec.name, b"")]
        chunks += wire.delimited(NetParameter, "layer", content)
    Path(path).write_bytes(b"".join(chunks))


def block(number, payload):
    return wire.varint(number << 3 | 2) + wire.varint(len(payload)) + payload


def test_a_snapshot_predicts_as_the_test_net_of_its_lost_prototxt(project):
    trained_and_lost(project, data(transform="scale: 0.01 crop_size: 8 mirror: true") + BODY)
    inputs = images(3, 3, 8, 8)
    expected = run_onnx(inputs, "whole.onnx")
    assert len(expected[0]) == 2
    assert "taking" not in succeed(project, "export", "--weights", MODEL, "-o", "net.onnx").log
    assert_close(run_onnx(inputs), expected)
    succeed(project, "port", "--weights", MODEL, "-o", "port")
    assert_close(run_port(inputs), expected)
    with torch.no_grad():
        outputs = caffelike.load_net(MODEL)(torch.from_numpy(inputs[0]["data"]))
    assert_close([[top.numpy() for top in outputs.values()]], expected)
    report = json.loads(succeed(project, "check", MODEL, "--json").printed)
    assert report["blobs"]["data"] == [4, 3, 8, 8]
    assert "hidden" in succeed(project, "draw", MODEL).printed


def test_the_recovered_prototxt_trains_as_the_lost_one(project):
    project.write(data() + BODY)
    project.train()
    first = binary.read_model(MODEL)
    succeed(project, "upgrade", MODEL, "net.prototxt")
    assert "Split" not in Path("net.prototxt").read_text()
    project.train("--overwrite")
    for ours, theirs in zip(binary.read_model(MODEL), first, strict=True):
        assert ours.name == theirs.name
        assert [b.values.tolist() for b in ours.blobs] == [b.values.tolist() for b in theirs.blobs]


def test_a_size_that_the_weights_leave_open_is_stated_and_can_be_given(project):
    trained_and_lost(project, data(transform="scale: 0.01") + SMALL)
    forget_the_record()
    # Its 5 x 4 cells come from no square image.
    assert "--shape data=" in refusal(project, "export", "--weights", MODEL, "-o", "net.onnx")
    succeed(project, "export", "--weights", MODEL, "--shape", "3,12,10", "-o", "net.onnx")
    inputs = images(2, 3, 12, 10)
    assert_close(run_onnx(inputs), run_onnx(inputs, "whole.onnx"))


@pytest.mark.parametrize("kind", ["Python", "HDF5Data", "AForksData"])
def test_the_weights_tell_the_shape_for_any_data_layer(project, kind):
    settings = 'python_param { module: "absent" layer: "L" }' if kind == "Python" else ""
    settings += 'hdf5_data_param { source: "absent" batch_size: 1 }' * (kind == "HDF5Data")
    net = layer(kind, "feed", "", "label data", settings) + SMALL
    write_model("m", net, blobs={"conv": [(4, 2, 3, 3), (4,)], "scores": [(5, 36), (5,)]})
    for command in ("export", "-o", "net.onnx"), ("port", "-o", "port"), ("predict", "a.png"):
        message = refusal(project, *command, "--weights", "m")
        assert "square images of side 7 to 8" in message
        assert message.endswith("--shape data=1,2,8,8")
    succeed(project, "export", "--weights", "m", "-o", "net.onnx", "--shape", "data=1,2,8,8")
    assert run_onnx(images(1, 2, 8, 8))[0][0].shape == (1, 5)


def test_a_net_with_a_skip_connection_gets_a_small_size_that_fits(project):
    net = data("absent") + conv("conv", "data") + pool("pool", "conv", "kernel_size: 3 stride: 3")
    settings = "convolution_param { num_output: 4 kernel_size: 3 stride: 3 bias_term: false }"
    net += layer("Deconvolution", "up", "pool", rest=settings) + layer("Eltwise", "sum", "conv up")
    write_model("m", net, blobs={"conv": [(4, 3, 3, 3), (4,)], "up": [(4, 4, 3, 3)]})
    assert caffelike.load_net("m").graph.inputs[0].shape == (4, 3, 128, 128)


def test_a_python_layer_before_the_loss_is_named_with_the_way_round_it(project):
    code = 'python_param { module: "absent" layer: "L" }'
    net = data("absent") + conv("conv", "data") + layer("Python", "valid", "conv label", rest=code)
    write_model("m", net + softmax_loss("valid"), blobs={"conv": [(4, 3, 3, 3), (4,)]})
    export = ("export", "--weights", "m", "-o", "net.onnx")
    assert refusal(project, *export).endswith("--outputs conv")
    succeed(project, *export, "--outputs", "conv")


def test_a_mean_file_tells_the_size(project):
    net = data("absent", transform='mean_file: "data/colour.binaryproto"') + SMALL
    write_model("m", net, blobs={"conv": [(4, 3, 3, 3), (4,)], "scores": [(5, 80), (5,)]})
    assert caffelike.load_net("m").graph.inputs[0].shape == (4, 3, 12, 10)


def test_a_net_of_any_size_is_free_in_onnx_and_needs_a_shape_as_text(project):
    net = data("absent") + conv("scores", "data") + softmax_loss()
    write_model("m", net, blobs={"scores": [(4, 3, 3, 3), (4,)]})
    succeed(project, "export", "--weights", "m", "-o", "net.onnx")
    assert run_onnx(images(1, 3, 9, 20))[0][0].shape == (1, 4, 7, 18)
    assert "--shape data=" in refusal(project, "export", "--weights", "m", "-o", "d.prototxt")
    assert "--shape data=" in refusal(project, "port", "--weights", "m", "-o", "port")
    assert "records none" in refusal(project, "predict", "--model", "net.onnx", "a.png")


def test_a_size_that_the_weights_fix_is_taken(project):
    net = data("absent") + conv("conv", "data") + classify("conv")
    write_model("m", net, blobs={"conv": [(4, 3, 3, 3), (4,)], "scores": [(5, 100), (5,)]})
    log = succeed(project, "export", "--weights", "m", "-o", "net.onnx").log
    assert "Input 'data' is 4 x 3 x 7 x 7" in log


@pytest.mark.parametrize(
    "text",
    [
        'layers { layer { name: "fc" type: "innerproduct" num_output: 2 BLOBS } WIRES }',
        'layers { name: "fc" type: INNER_PRODUCT inner_product_param {num_output: 2} BLOBS WIRES }',
    ],
    ids=["V0", "V1"],
)
def test_old_models(project, text):
    blobs = "blobs { num: 1 channels: 1 height: 2 width: 3 data: [1, 2, 3, 4, 5, 6] } "
    blobs += "blobs { num: 1 channels: 1 height: 1 width: 2 data: [10, 20] }"
    text = text.replace("BLOBS", blobs).replace("WIRES", 'bottom: "data" top: "fc"')
    net = prototxt.parse(f'input: "data" force_backward: true {text}', NetParameter, "text")
    Path("old").write_bytes(net.SerializeToString())
    assert caffelike.load_net("old")(torch.ones(1, 3))["fc"].tolist() == [[16, 35]]
    succeed(project, "export", "--weights", "old", "-o", "old.npz")
    assert {key: a.shape for key, a in np.load("old.npz").items()} == {"fc.0": (2, 3), "fc.1": (2,)}


def test_a_known_forks_numbers_are_read(project):
    net = given(data=(1, 2, 3, 4)) + layer("Permute", "turned", "data")
    write_model("m", net, {"turned": block(202, b"\x08\x00\x08\x02\x08\x03\x08\x01")})
    assert caffelike.load_net("m").graph.outputs[0].shape == (1, 3, 4, 2)


@pytest.mark.parametrize(
    "raw",
    [
        block(999, b"\x08\x03"),
        block(wire.number_of(LayerParameter, "tile_param"), b"\x08\x03"),
        block(wire.number_of(LayerParameter, "input_param"), b"\x0a\x01\xff"),
    ],
    ids=["unknown", "colliding", "unparsable"],
)
def test_another_forks_settings_are_never_dropped_in_silence(project, raw):
    net = given(data=(1, 2, 3, 4)) + layer("ShuffleChannel", "mixed", "data")
    write_model("m", net, {"mixed": raw})
    message = refusal(project, "export", "--weights", "m", "-o", "net.onnx")
    assert "layer 'mixed': it has settings of a fork" in message
    assert "'mixed'" in succeed(project, "upgrade", "m", "found.prototxt").log


def test_a_rounding_that_has_two_readings_is_not_guessed(project):
    write_model(
        "m", given(data=(1, 1, 5, 5)) + pool("p", "data", "kernel_size: 2 round_mode: CEIL")
    )
    assert "layer 'p'" in refusal(project, "export", "--weights", "m", "-o", "net.onnx")


@pytest.mark.parametrize("stored", ["CEIL", "FLOOR"])
@pytest.mark.parametrize("side", [2, 3], ids=["rounded down", "rounded up"])
def test_the_weights_decide_the_rounding(project, stored, side):
    net = given(data=(1, 1, 5, 5))
    net += pool("p", "data", f"kernel_size: 2 stride: 2 round_mode: {stored}") + dense("y", "p", 2)
    write_model("m", net, blobs={"y": [(2, side**2), (2,)]})
    assert "taking" not in succeed(project, "export", "--weights", "m", "-o", "net.onnx").log
    assert caffelike.load_net("m").inspect({"data": torch.ones(1, 1, 5, 5)}, ["p"])["p"].shape == (
        1,
        1,
        side,
        side,
    )


def test_our_own_fork_fields_are_kept(project):
    net = given(data=(1, 1, 5, 5)) + layer("ReLU", "r", "data", rest="forward_type: FLOAT")
    write_model("m", net + pool("p", "r", "kernel_size: 2 stride: 2 ceil_mode: false"))
    assert caffelike.load_net("m").graph.outputs[0].shape == (1, 1, 2, 2)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bare.caffemodel", "no definitions of layers"),
        ("w.h5", "no definitions of layers"),
        ("w.npz", "no definitions of layers"),
        ("cut.caffemodel", "not a caffemodel, or it is cut short"),
        ("pointer.caffemodel", "not a caffemodel"),
        ("empty.caffemodel", "empty"),
        ("run_iter_4.solverstate", "not a caffemodel"),
        ("data/colour.binaryproto", "not a caffemodel"),
        ("data/images/even0.png", "not a caffemodel"),
    ],
)
def test_what_is_no_net_gets_one_message(project, name, words):
    project.train()
    for target in ("w.h5", "w.npz"):
        caffelike.load_net(MODEL).save_weights(target)
    succeed(project, "export", "--weights", "w.npz", "-o", "bare.caffemodel")
    Path("cut.caffemodel").write_bytes(Path(MODEL).read_bytes()[:-900])
    Path("pointer.caffemodel").write_text("version 1\noid sha256:00\nsize 12\n")
    Path("empty.caffemodel").touch()
    result = project.command("export", "--weights", name, "-o", "net.onnx")
    assert (result.code, len(result.log.splitlines())) == (1, 1)
    assert words in result.log
    assert Path(name).name in result.log


def test_a_misfit_shows_the_models_own_definition(project):
    project.train()
    project.write(PERCEPTRON.replace("num_output: 6", "num_output: 7"))
    difference = "layer 'hidden' has num_output 7 in the net and 6 in the model"
    for command in (["export", "-o", "net.onnx"], ["test"]):
        assert difference in refusal(project, *command, "--model=net.prototxt", "--weights", MODEL)
    result = project.command("check", "net.prototxt", "--weights", MODEL)
    assert result.code == 1
    assert difference in result.printed


def test_check_finds_the_differences_that_caffe_would_load_in_silence(project):
    project.write(data() + SMALL)
    project.train()
    succeed(project, "export", "--weights", MODEL, "-o", "deploy.prototxt")
    check = ("check", "deploy.prototxt", "--weights", MODEL, "--json")
    assert json.loads(succeed(project, *check).printed)["traps"] == []
    project.write(data() + SMALL.replace("stride: 2", "stride: 2 pool: AVE"))
    report = json.loads(succeed(project, "check", "net.prototxt", *check[2:]).printed)
    assert report["traps"] == [
        f"{MODEL}: layer 'pool' has pool AVE in the net and MAX in the model"
    ]
