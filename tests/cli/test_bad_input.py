"""Each fault ends the run with one message that names the file, the place and the field."""

import os
import shutil

import numpy as np
import pytest

from caffelike.data import datum
from tests.nets import (
    PERCEPTRON,
    classify,
    conv,
    data,
    dense,
    dummy,
    in_place,
    layer,
    pool,
    softmax_loss,
)
from tests.nets import given as inputs
from tests.workspace import colour_images, write_records


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lr_policy": ""}, "lr_policy is missing"),
        ({"lr_policy": "multi_step"}, "did you mean 'multistep'?"),
        ({"lr_policy": "step", "gamma": 0.1}, "needs a positive stepsize"),
        ({"lr_policy": "step", "stepsize": 2}, "needs gamma"),
        ({"type": "adam"}, "did you mean 'Adam'?"),
        ({"type": "AdaGrad", "momentum": 0.9}, "momentum cannot be used with AdaGrad"),
        ({"type": "RMSProp", "rms_decay": 1}, "rms_decay must be"),
        ({"type": "Adam", "solver_type": "ADAM"}, "either type or solver_type"),
        ({"regularization_type": "L3", "weight_decay": 1}, "regularization_type 'L3'"),
        ({"iter_size": 0}, "iter_size"),
        ({"average_loss": 0}, "average_loss"),
        ({"max_iter": ""}, "max_iter is missing"),
        ({"net": ""}, "exactly one of net"),
        ({"train_net": "net.prototxt"}, "exactly one of net"),
        ({"net": "absent.prototxt"}, "net: 'absent.prototxt' is not found"),
        ({"weights": "absent"}, "weights: 'absent' is not found"),
        ({"test_iter": 1}, "test_interval"),
        ({"test_net": "net.prototxt"}, "1 test nets, but 0 test_iter"),
        ({"test_state": "{}"}, "one test_state"),
        ({"test_iter": -1, "test_interval": 1}, "test_iter must not be negative"),
    ],
)
def test_solver_faults(project, fields, message):
    refusal = project.refusal(**fields)
    assert refusal.startswith("solver.prototxt: ")
    assert message in refusal


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_itr": 1}, "did you mean 'max_iter'?"),
        ({"max_iter": "1e4"}, "cannot set max_iter=1e4"),
        ({"max_iter": "1 display: 2 x"}, "cannot set max_iter"),
        ({"max_iter.x": 1}, "max_iter is not one block"),
    ],
)
def test_set_faults(project, fields, message):
    assert message in project.refusal(**fields)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\nlayer { trt_param { } }", ":3: trt_param is not supported; it comes from NVCaffe"),
        (
            b"layer {\n botom: 'a' }",
            ":2: LayerParameter has no field 'botom'; did you mean 'bottom'",
        ),
        (b"layer {\n loss_weight: heavy }", ":2: loss_weight takes a number, not heavy"),
        ("name: \u201cnet\u201d".encode(), ":1: curly quotes"),
        (PERCEPTRON.encode("utf-16"), "UTF-16"),
        (b"layer { name: 'a'", ":1: "),
        (b"", "the net has no layers"),
        (rb'layer { data_param { source: "C:\train\new" } }', ":1: a backslash in"),
        (rb'layer { data_param { source: "D:\data" } }', "write a Windows path with /"),
        (rb'layer { data_param { source: "x\2017" } }', "write a Windows path with /"),
        pytest.param(b"layer {" * 100_000, "nested past the limit of 32", id="deep"),
        pytest.param(b"layer {}" * 200_000, "limit of 50000 layers", id="long"),
        (b"layers { type: RELU } layer { }", "both 'layer' and 'layers'"),
        (b"layers { layer { type: 'convolution' } }", "type 'convolution' is not one of"),
    ],
)
def test_text_faults(project, content, message):
    (project.folder / "net.prototxt").write_bytes(content)
    refusal = project.refusal()
    assert refusal.startswith("net.prototxt")
    assert message in refusal


def filler(settings):
    return dense("x", "data", fillers=f"weight_filler {{ {settings} }}")


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (layer("Relu", "x", "data"), "type 'Relu' is not supported; did you mean 'ReLU'?"),
        (layer("ReLU", "x", "dta"), "bottom 'dta' is not a top of an earlier layer; did you mean"),
        (layer("ReLU", "x", "data label"), "2 bottom blobs, but ReLU takes 1"),
        (layer("ReLU", "x", "data", "label"), "top 'label' is already taken"),
        (layer("TanH", "y", "data") + layer("ReLU", "x", "data", "data"), "already taken"),
        (layer("ReLU", "x", "data", rest="loss_weight: [1, 2]"), "loss_weight"),
        (layer("ReLU", "x", "data", rest="propagate_down: [true, true]"), "propagate_down"),
        (layer("ReLU", "x", "data", rest="param { }"), "1 param blocks for 0 blobs"),
        (layer("ReLU", "x", "data", rest="include { } exclude { }"), "include or exclude"),
        (layer("BatchNorm", "x", "data", rest="param { }"), "lr_mult: 0"),
        (layer("Dropout", "x", "data", rest="dropout_param { dropout_ratio: 1 }"), "dropout_ratio"),
        (layer("LRN", "x", "data", rest="lrn_param { local_size: 4 }"), "local_size must be odd"),
        (layer("Eltwise", "x", "data label"), "differ; the bottoms are 4 x 3 x 12 x 10, 4"),
        (layer("Concat", "x", "data label"), "differ beyond axis 1"),
        (layer("Scale", "x", "data label"), "scale_param.axis"),
        (layer("Softmax", "x", "data", rest="softmax_param { axis: 4 }"), "softmax_param.axis 4"),
        (layer("SoftmaxWithLoss", "x", "data label"), "need 480 labels"),
        (layer("EuclideanLoss", "x", "data label"), "equal batches"),
        (conv("x", "data", 0), "convolution_param.num_output"),
        (conv("x", "data", options=""), "convolution_param.kernel_size"),
        (conv("x", "data", options="kernel_size: 13"), "too large; the bottom is 4 x 3 x"),
        (
            conv("x", "data", options="kernel_size: 3 group: 2"),
            "group 2 must divide the bottom's 3",
        ),
        (conv("x", "data", options="kernel_size: 3 stride_h: 2"), "stride_h and stride_w"),
        (conv("x", "data", 3, "kernel_size: 1", tops="data"), "cannot run in place"),
        (pool("x", "data", "kernel_size: 2 pad: 2"), "pooling_param.pad"),
        (pool("x", "data", "kernel_size: 2 global_pooling: true"), "global_pooling"),
        (pool("x", "label", "kernel_size: 2"), "four axes"),
        (layer("LRN", "x", "data", "data"), "cannot run in place"),
        (layer("Flatten", "x", "data", "data"), "cannot run in place"),
        (layer("PReLU", "x", "label"), "needs a channel axis"),
        (layer("Clip", "x", "data", rest="clip_param { min: 0 }"), "both min and max"),
        (layer("Log", "x", "data", rest="log_param { base: 1 }"), "base cannot be 1"),
        (layer("Exp", "x", "data", rest="exp_param { base: -2 }"), "base must be positive"),
        (layer("Slice", "x", "data", "a b"), "2 tops do not divide 3"),
        (layer("Slice", "x", "data", "a b", "slice_param { slice_point: 4 }"), "at most 3"),
        (layer("Reshape", "x", "data", rest="reshape_param { shape { dim: [7, -1] } }"), "not fit"),
        (layer("Reshape", "x", "label", rest="reshape_param { shape { dim: [0, 0] } }"), "to copy"),
        (layer("Crop", "x", "data data", rest="crop_param { offset: 1 }"), "reaches outside"),
        (layer("Tile", "x", "data"), "tile_param.tiles"),
        (layer("ArgMax", "x", "data", rest="argmax_param { axis: 1 top_k: 4 }"), "from 1 to 3"),
        (layer("SPP", "x", "data", rest="spp_param { pyramid_height: 40 }"), "too great"),
        (layer("Filter", "x", "label data"), "one value per item"),
        (layer("InfogainLoss", "x", "data label"), "give the matrix"),
        (layer("LSTM", "x", "data label", rest="recurrent_param { num_output: 2 }"), "cont as"),
        (
            layer("Embed", "x", "label", rest="embed_param { num_output: 2 input_dim: 3 }"),
            "is outside the 3 rows",
        ),
        (pool("x", "data", "pool: STOCHASTIC kernel_size: 2 pad: 1"), "cannot be padded"),
        (dense("x", "data", 2_000_000_000), "past the limit"),
        (filler('type: "gausian"'), "weight_filler: type 'gausian'"),
        (filler('type: "gaussian" std: 0'), "weight_filler: std"),
        (filler('type: "xavier" sparse: 2'), "sparse"),
        (filler('type: "uniform" min: 2'), "min"),
        (filler('type: "bilinear"'), "square kernel"),
        (
            dense("y", "data", 2, rest='param { name: "w" }')
            + dense("x", "data", 3, rest='param { name: "w" }'),
            "param 'w' is 3 x 360 here, but 2 x 360 in layer 'y'",
        ),
        (
            dense("y", "data", rest='param { name: "w" lr_mult: 1 }')
            + dense("x", "data", rest='param { name: "w" lr_mult: 2 }'),
            "lr_mult 2 here, but 1 earlier",
        ),
        (
            dense("a", "data") + dense("b", "data", 1) + layer("SoftmaxWithLoss", "x", "a b"),
            "no gradient for bottom 'b'",
        ),
    ],
)
def test_layer_faults(project, faulty, message):
    project.write(data() + faulty)
    refusal = project.refusal()
    assert refusal.startswith("net.prototxt: layer 'x': ")
    assert message in refusal


def test_a_recurrent_layer_whose_input_is_overwritten_later_is_refused(project):
    net = dummy("x", (2, 2, 3)) + dummy("cont", (2, 2))
    net += layer("LSTM", "h", "x cont", rest="loss_weight: 1 recurrent_param { num_output: 2 }")
    project.write(net + layer("Flatten", "flat", "x") + in_place("ReLU", "flat"))
    assert "layer 'flat_relu' later writes over a bottom of this LSTM" in project.refusal()


class TestData:
    GOOD = datum.encode(colour_images(1, 4, 4, seed=0)[0], 1)

    def refusal(self, project, source="db", **settings):
        project.write(data("x", **settings).replace("data/x", source) + classify("data"))
        refusal = project.refusal()
        assert refusal.startswith("net.prototxt: layer 'data': ")
        return refusal

    def test_missing(self, project):
        assert "data_param.source: 'db' is not found" in self.refusal(project)

    def test_not_a_database(self, project):
        os.mkdir("db")
        assert "db is not a database" in self.refusal(project)
        (project.folder / "db/data.mdb").write_bytes(b"junk" * 9000)
        assert "MDB_INVALID" in self.refusal(project)

    def test_empty(self, project):
        pytest.importorskip("lmdb").open("db").close()
        assert "db holds no records" in self.refusal(project)

    def test_truncated(self, project, data_folder):
        shutil.copytree(data_folder / "large", "db")
        os.truncate("db/data.mdb", 20000)
        assert "db/data.mdb is cut short" in self.refusal(project)

    @pytest.mark.parametrize(
        ("record", "message"),
        [
            (GOOD[:-9], "not a Datum, or it is cut short"),
            (GOOD.replace(b"\x10\x04", b"\x10\x05", 1), "3 x 5 x 4, but it holds 48 values"),
            (datum.encode(np.zeros((3, 2, 4), np.uint8), 0), "but its batch is 3 x 4 x 4"),
        ],
    )
    def test_bad_record(self, project, record, message):
        write_records("db", [self.GOOD] * 6 + [record])
        refusal = self.refusal(project)
        assert "db, record '00000006'" in refusal
        assert message in refusal

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"batch": 0}, "data_param.batch_size"),
            ({"transform": "crop_size: 11"}, "transform_param.crop_size 11"),
            ({"transform": "mean_value: [1, 2]"}, "transform_param.mean_value"),
            ({"transform": 'mean_file: "data/large.binaryproto"'}, "mean_file is 3 x 44 x 40"),
            ({"transform": 'mean_file: "net.prototxt"'}, "not a binaryproto"),
        ],
    )
    def test_settings(self, project, settings, message):
        assert message in self.refusal(project, "data/colour", **settings)

    @pytest.mark.parametrize("label", [5, -1, 100_000_000])
    def test_label_out_of_range(self, project, label):
        write_records("db", [self.GOOD] * 6 + [datum.encode(np.ones((3, 4, 4), np.uint8), label)])
        project.write(PERCEPTRON.replace("data/colour", "db"))
        refusal = project.refusal(display=0)
        assert f"layer 'loss': label {label} is outside the 5 classes" in refusal
        assert not os.path.exists("run_iter_4.caffemodel")

    def test_reading_leaves_no_trace(self, project, data_folder):
        os.mkdir("db")
        shutil.copy(data_folder / "colour/data.mdb", "db")
        project.write(PERCEPTRON.replace("data/colour", "db"))
        project.train()
        assert os.listdir("db") == ["data.mdb"]
        assert project.bytes_of("db/data.mdb") == project.bytes_of("data/colour/data.mdb")


def test_test_net_whose_blobs_differ(project):
    (project.folder / "test.prototxt").write_text(
        PERCEPTRON.replace("num_output: 6", "num_output: 7")
    )
    refusal = project.refusal(test_net="test.prototxt", test_iter=1, test_interval=1)
    assert refusal.startswith("test.prototxt: layer 'hidden': its blobs (7 x 360, 7) differ")


def test_divergence_stops_the_run_and_saves_nothing(project):
    project.write(data() + dense("y", "data", 1) + layer("EuclideanLoss", "loss", "y label"))
    refusal = project.refusal(code=3, base_lr=1e4, max_iter=50, display=0)
    assert "the loss is inf at iteration" in refusal
    assert not list(project.folder.glob("run_*"))


def test_weights_that_overflow_in_the_last_update_are_not_saved(project):
    project.write(inputs(data=(1, 2), label=(1,)) + dense("scores", "data") + softmax_loss())
    assert "not finite" in project.refusal(code=3, base_lr=1e38, weight_decay=1e9, max_iter=1)
    assert not list(project.folder.glob("run_*"))


def test_fields_without_effect_are_pointed_out(project):
    project.write(
        PERCEPTRON.replace("backend", "scale: 2 backend").replace('"TanH"', '"TanH" relu_param {}')
    )
    log = project.train()
    assert "layer 'data': data_param.scale has no effect" in log
    assert "layer 'hidden_tanh': relu_param has no effect" in log
