"""Weights go out to arrays, and come in from arrays and state dicts."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import caffelike
from caffelike.errors import InputError
from caffelike.formats import binary
from tests.export.running import refusal, succeed
from tests.nets import classify, conv, data, dense, in_place

MODEL = "run_iter_4.caffemodel"
NET = data() + conv("a/b.c", "data") + in_place("BatchNorm", "a/b.c")
NET += (
    dense("type", "a/b.c", 5) + dense("square", "type", 5, "transpose: true") + classify("square")
)


@pytest.fixture
def trained(project):
    project.write(NET)
    project.train()
    return caffelike.load_net("net.prototxt", weights=MODEL)


def arrays(path):
    return {
        f"{layer.name}.{index}": blob.values.reshape(blob.shape).tolist()
        for layer in binary.read_model(path)
        for index, blob in enumerate(layer.blobs)
    }


@pytest.mark.parametrize("net", [(), ("--model", "net.prototxt")], ids=["alone", "with a net"])
@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_arrays_go_out_and_back_unchanged(project, trained, name, net):
    succeed(project, "export", *net, "--weights", MODEL, "-o", name)
    stored = np.load(name) if name == "w.npz" else safetensors.torch.load_file(name)
    assert {key: array.tolist() for key, array in stored.items()} == arrays(MODEL)
    for back in ("back.caffemodel", "back.h5"):
        succeed(project, "export", *net, "--weights", name, "-o", back)
        assert arrays(back) == arrays(MODEL)
    fresh = caffelike.load_net("net.prototxt", weights=name)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({f"module.{key}": t for key, t in state.items()}, path),
        lambda state, path: torch.save(
            {"model": state, "best": np.float64(0.5), "args": Namespace(lr=1), "epoch": 3}, path
        ),
        lambda state, path: torch.save({"state_dict": state, "optimizer": {}}, path),
        safetensors.torch.save_file,
    ],
    ids=["plain", "old", "wrapped", "checkpoint", "state_dict", "safetensors"],
)
def test_a_nets_state_dict_serves_as_weights(project, trained, save):
    save(trained.state_dict(), "saved.tar")
    with_net = ("--model", "net.prototxt", "--weights", "saved.tar")
    succeed(project, "export", *with_net, "-o", "back.caffemodel")
    assert arrays("back.caffemodel") == arrays(MODEL)
    project.train("--weights", "saved.tar", max_iter=0, snapshot_prefix='"again"')
    assert arrays("again_iter_0.caffemodel") == arrays(MODEL)


def test_a_state_dict_that_does_not_fit_changes_nothing(trained):
    state = {key: tensor.clone() for key, tensor in trained.state_dict().items()}
    zeros = {key: 0 * tensor for key, tensor in state.items()}
    for content, words in [
        (zeros | {"layers.scores.bias": torch.ones(2)}, "its shape is 2, but the net needs 5"),
        (zeros | {"layers.scores.extra": torch.ones(2)}, "has the tensors"),
        ({"scores.bias": torch.ones(5)}, "if it is a port's"),
    ]:
        torch.save(content, "bad.pt")
        with pytest.raises(InputError, match=words):
            trained.load_weights("bad.pt")
    torch.testing.assert_close(trained.state_dict(), state, rtol=0, atol=0)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_reading_weights_runs_no_code(project):
    torch.save({"model": {}, "extra": MakesFolder()}, "w.pt")
    torch.save(MakesFolder(), "old.pt", _use_new_zipfile_serialization=False)
    np.savez("w.npz", **{"scores.0": np.array([MakesFolder()])})
    for name in ("w.pt", "old.pt", "w.npz"):
        for command in (["test"], ["export", "-o", "x.caffemodel"]):
            message = refusal(project, *command, "--model", "net.prototxt", "--weights", name)
            assert f"{name}: this is not a" in message
    assert not Path("ran").exists()


def test_arrays_that_lack_a_first_blob_are_counted_right(trained):
    trained.save_weights("all.npz")
    with np.load("all.npz") as saved:
        np.savez("less.npz", **{key: saved[key] for key in saved if key != "type.0"})
    with pytest.raises(InputError, match="'type' has 1 blobs, but needs 2"):
        trained.load_weights("less.npz")


def test_a_baked_mean_is_not_reported_as_lacking(project, trained):
    succeed(project, "export", "--weights", MODEL, "--bake-transform", "-o", "baked.prototxt")
    flags = "--model=baked.prototxt", f"--weights={MODEL}"
    assert "No weights" not in succeed(project, "predict", *flags, "data/images/even0.png").log
