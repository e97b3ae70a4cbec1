"""A net can be deep-copied and pickled, and the copy goes on where the original stood."""

import copy
import os
import shutil

import h5py
import pytest
import torch

import caffelike
from caffelike.data.feeds import ResidentFeed
from caffelike.layers import readers
from caffelike.randomness.generators import Randomness
from tests.copies import assert_copies_go_on_alike, loaded, passes, saved
from tests.nets import classify, data, given, layer
from tests.parity.cases import CASES, NAMES
from tests.parity.source_cases import hdf5, listed

RANDOM = "scale: 0.01 crop_size: 6 mirror: true"


def is_about_data(name):
    return name.startswith(("data-", "source-"))


@pytest.mark.parametrize("name", [name for name in NAMES if is_about_data(name.values[0])])
def test_the_parity_cases_sources(project, data_folder, name):
    CASES[name].write(project.folder, data_folder)
    net = caffelike.load_net("net.prototxt", "TRAIN", seed=1)
    assert_copies_go_on_alike(net)
    assert_copies_go_on_alike(net)  # Now it has read data.


@pytest.mark.parametrize(
    "text",
    [
        data(transform=RANDOM).replace("batch_size", "shuffle: true batch_size"),
        data(transform=f"{RANDOM} img_rand_resize_lower: 7 img_rand_resize_upper: 9"),
        data() + layer("Dropout", "drop", "data", "data"),
    ],
    ids=["shuffled", "resized", "dropout"],
)
def test_other_random_draws(project, text):
    project.write(text + classify("data"))
    passes(net := caffelike.load_net("net.prototxt", "TRAIN", seed=1))
    assert_copies_go_on_alike(net)


def test_a_resident_database_is_left_out(project, monkeypatch):
    monkeypatch.setattr(readers, "_BATCHES_BEFORE_RESIDING", 2)
    project.write(data("large", transform=RANDOM))
    passes(net := caffelike.load_net("net.prototxt", "TRAIN"))
    assert isinstance(net.layers.data.batches, ResidentFeed)
    assert len(saved(net)) < 19 * 3 * 44 * 40 / 2
    assert_copies_go_on_alike(net)


def test_the_nets_of_a_solver(project):
    solver = caffelike.load_solver("solver.prototxt", {"test_iter": 1, "test_interval": 2})
    solver.step(3)
    for net in (solver.net, *solver.test_nets):
        assert_copies_go_on_alike(net)


@pytest.mark.parametrize(
    "text", [data(), listed("batch_size: 4"), hdf5("one_file", "batch_size: 4")]
)
def test_a_saved_net_loads_without_its_data(project, text):
    project.write(text + classify("data"))
    net = caffelike.load_net("net.prototxt")
    content, expected = saved(net), net.inspect({}, ["data", "label"])
    os.remove("data")
    net = loaded(content)
    assert net(data=expected["data"], label=expected["label"]).loss == expected.loss
    with pytest.raises(caffelike.InputError, match="layer 'data': data/"):
        net()


def test_an_hdf5_file_whose_rows_have_changed_is_named(project):
    shutil.copy("data/rows0.h5", "rows.h5")
    (project.folder / "list.txt").write_text("rows.h5")
    project.write(hdf5("list", "batch_size: 4").replace("data/", ""))
    content = saved(caffelike.load_net("net.prototxt"))
    shutil.copy("data/rows1.h5", "rows.h5")
    with pytest.raises(caffelike.InputError, match=r"rows\.h5: its rows have changed"):
        loaded(content)()


def test_a_copy_of_hdf5_output_loses_no_rows(project):
    block = 'hdf5_output_param { file_name: "out.h5" }'
    project.write(given(x=(1, 1), y=(1,)) + layer("HDF5Output", "out", "x y", "", block))
    net = caffelike.load_net("net.prototxt")
    net(torch.ones(1, 1), torch.ones(1))
    loaded(saved(net))(torch.zeros(1, 1), torch.zeros(1))
    for name, value in {"out.h5": 0, "out.h5.bak1": 1}.items():
        with h5py.File(name, locking=False) as file:
            assert file["data"][:].flatten().tolist() == [value]


def test_torchs_generator_goes_on():
    randomness = Randomness(1)
    randomness.fill_normal(torch.empty(3))
    duplicate = loaded(saved(copy.deepcopy(randomness)))
    assert duplicate.state() == randomness.state()
    assert torch.equal(*(each.fill_normal(torch.empty(3)) for each in (duplicate, randomness)))
