"""What projects ask of pycaffe beyond Caffe 1.0's: early calls, forks' names, their own folders."""

import logging

import numpy as np
import pytest

from caffelike import glog
from caffelike import pycaffe as caffe
from caffelike.data.database import write_database
from tests import nets
from tests.projects.files import write

IMAGE = np.random.RandomState(0).rand(4, 4, 3).astype(np.float32)
MEAN = np.random.RandomState(1).rand(3, 4, 4) * 100
BGR = IMAGE.transpose(2, 0, 1)[::-1]
DROPOUT = 'layer { name: "drop" type: "Dropout" bottom: "x" top: "y" }'


def printed(project, files):
    write(files)
    result = project.command("run", next(iter(files)))
    assert result.code == 0, result.log
    return result.printed


@pytest.fixture
def early_net(project):
    project.write(nets.given(x=[1, 3, 4, 4]) + DROPOUT)
    net = caffe.Net("net.prototxt")
    net.save("model")
    return net


def test_a_net_without_a_phase_follows_that_of_the_process(early_net):
    fixed, ones = caffe.Net("net.prototxt", "model", caffe.TEST), np.ones((1, 3, 4, 4))
    early_net.set_phase_train()
    assert set(early_net.forward(x=ones)["y"].flat) == {0, 2}
    assert set(fixed.forward(x=ones)["y"].flat) == {1}
    caffe.set_phase_test()
    assert set(early_net.forward(x=ones)["y"].flat) == {1}


def test_a_net_preprocesses_as_in_2014(early_net):
    early_net.set_mode_cpu()
    early_net.set_mean("x", MEAN, mode="channel")
    early_net.set_raw_scale("x", 255)
    early_net.set_input_scale("x", 0.5)
    early_net.set_channel_swap("x", (2, 1, 0))
    found = early_net.preprocess("x", IMAGE)
    np.testing.assert_allclose(found, (BGR * 255 - MEAN.mean((1, 2), keepdims=True)) / 2, atol=1e-4)
    np.testing.assert_allclose(early_net.deprocess("x", found), IMAGE, atol=1e-6)
    assert early_net.raw_scale == {"x": 255}


def test_beside_a_mean_file_input_scale_acts_first(early_net):
    np.save("mean.npy", MEAN)
    settings = {"mean_file": "mean.npy", "input_scale": 255, "channel_swap": (2, 1, 0)}
    classifier = caffe.Classifier("net.prototxt", "model", gpu=False, **settings)
    np.testing.assert_allclose(classifier.predict([IMAGE], False)[0], BGR * 255 - MEAN, atol=1e-4)


def test_mirrored_flow_changes_its_direction():
    crops = caffe.io.oversample([IMAGE], (4, 4), flow=True)
    np.testing.assert_array_equal(crops[0], IMAGE)
    np.testing.assert_allclose(crops[5], IMAGE[:, ::-1] * [-1, 1, 1] + [1, 0, 0], atol=1e-7)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("self.phase, self.param_str", "1 text"),
        ("self.param_str_, self.phase", "text TEST"),
        ("self.param_str_, str(self.phase), self.phase == caffe.TEST", "text TEST True"),
        ("str(self.phase) == '1'", "True"),
    ],
)
def test_the_phase_has_a_name_for_fast_rcnns_layers(project, expression, expected):
    settings = 'python_param { module: "telling" layer: "L" param_str: "text" }'
    project.write(f'layer {{ name: "l" type: "Python" {settings} }}')
    files = {
        "main.py": "import caffe\ncaffe.Net('net.prototxt', caffe.TEST)",
        "telling.py": "import caffe\nclass L(caffe.Layer):\n"
        f" def setup(self, *_): print({expression})",
    }
    assert printed(project, files) == f"{expected}\n"


def test_a_script_opens_the_lmdb_that_its_net_reads(project):
    lmdb = pytest.importorskip("lmdb")
    datum = caffe.io.array_to_datum(np.full((1, 1, 1), 7, np.uint8))
    write_database("db", [(b"0", datum.SerializeToString())])
    source = 'data_param { source: "db" backend: LMDB batch_size: 1 }'
    project.write(f'layer {{ name: "d" type: "Data" top: "x" {source} }}')
    with lmdb.open("db", readonly=True):
        net = caffe.Net("net.prototxt", caffe.TEST)
    with lmdb.open("db", readonly=True) as after:
        assert (after.stat()["entries"], net.forward()["x"].item()) == (1, 7)
    script = "import lmdb\nfirst = lmdb.open('db')\nprint(lmdb.open('db').stat()['entries'])"
    assert printed(project, {"main.py": script}) == "1\n"


def test_the_library_prints_its_log_unless_logging_is_set_up(project, monkeypatch):
    monkeypatch.setattr(glog.logger, "handlers", [])
    caffe.get_solver("solver.prototxt").step(1)
    assert project.capsys.readouterr().err == ""
    monkeypatch.setattr(logging.root, "handlers", [])
    caffe.get_solver("solver.prototxt").step(1)
    assert "Iteration 0" in project.capsys.readouterr().err


@pytest.mark.parametrize("folder", ["python", "caffe-fork/python"])
def test_a_projects_own_folder_supplies_what_we_lack(project, folder):
    files = {
        "main.py": "import caffe\nfrom caffe.model_libs import *\nfrom caffe import extra\n"
        "print(WORD, extra.L is caffe.layers, caffe.Segmenter.__base__, hasattr(caffe, 'other'))",
        f"{folder}/caffe/__init__.py": "from ._caffe import other\nfrom .seg import Segmenter",
        f"{folder}/caffe/io.py": "raise SystemExit('ours is used')",
        f"{folder}/caffe/model_libs.py": "import caffe.io\nWORD = 'theirs'",
        f"{folder}/caffe/extra.py": "from . import layers as L",
        f"{folder}/caffe/seg.py": "import caffe\nclass Segmenter(caffe.Net): pass",
    }
    assert printed(project, files) == f"theirs True {caffe.Net} False\n"


@pytest.mark.parametrize(("loss_weight", "shown"), [(1, 1), (3, 4)])
def test_many_steps_in_one_call_keep_only_the_last_blobs(project, loss_weight, shown):
    project.write(solver=project.SOLVER + " momentum: 0.9 iter_size: 2")
    singly, together = solvers = [caffe.get_solver("solver.prototxt") for _ in range(2)]
    for solver in solvers:
        solver.net.blobs["loss"].diff[...] = loss_weight
    passes = together.net.passes
    learn, calls = passes.learn, []
    passes.learn = lambda: calls.append(1) or learn()
    held = together.net.params["hidden"][0].data
    together.step(4)
    for _ in range(4):
        singly.step(1)
    assert len(calls) == 2 * shown
    np.testing.assert_allclose(held, singly.net.params["hidden"][0].data, atol=1e-6)
    for name, blob in singly.net.blobs.items():
        np.testing.assert_allclose(together.net.blobs[name].data, blob.data, atol=1e-5)
        np.testing.assert_allclose(together.net.blobs[name].diff, blob.diff, atol=1e-5)
