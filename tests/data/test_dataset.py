"""A data layer as a torch.utils.data.Dataset."""

import os
import threading

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

import caffelike
from caffelike.data import datum, hdf5_rows, images
from tests.nets import data, given, layer
from tests.parity.source_cases import PLAIN, hdf5, leveldb, listed, windows
from tests.workspace import colour_images, write_records

RANDOM = f"{PLAIN} crop_size: 6 mirror: true"
IN_ORDER = {
    "lmdb": (data(transform='scale: 0.5 crop_size: 7 mean_file: "data/colour.binaryproto"'), 11),
    "floats": (data("floats"), 9),
    "encoded": (data("encoded", transform="crop_size: 6 force_gray: true"), 9),
    "unlabelled": (data(tops="data"), 11),
    "leveldb": (leveldb("level_train", ""), 7),
    "images": (listed("batch_size: 4 new_height: 7 new_width: 15", name="uneven"), 9),
    "hdf5": (hdf5("three_files", "batch_size: 6"), 20),
}
NAMES = [pytest.param(n, marks=[pytest.mark.leveldb] if n == "leveldb" else []) for n in IN_ORDER]


def load(project, text, phase="TEST"):
    project.write(text)
    return caffelike.load_net("net.prototxt", phase, seed=1)


def stacked(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", NAMES)
def test_items_are_what_the_net_reads(project, name, workers):
    text, count = IN_ORDER[name]
    net = load(project, text)
    dataset, first = net.layers.data, net()
    assert isinstance(dataset, Dataset)
    assert len(dataset) == count
    assert_equal(dataset[-1], dataset[np.int64(count - 1)])
    found = stacked(DataLoader(dataset, batch_size=3, num_workers=workers))
    expected = stacked(outputs.values() for outputs in [first, net(), net(), net()])
    assert_equal(found, [top[:count] for top in expected])
    assert len(list(dataset)) == count  # Iteration ends with an IndexError.


def test_rows_of_large_files_come_from_the_disk(project, monkeypatch):
    monkeypatch.setattr(hdf5_rows, "MOST_HELD_FOR_ITEMS", 0)
    dataset = load(project, hdf5("three_files", "batch_size: 2 shuffle: true")).layers.data
    with h5py.File("data/rows2.h5") as file:
        expected = [file[name][1].tolist() for name in ("data", "label")]
    assert [part.tolist() for part in dataset[14]] == expected


@pytest.mark.parametrize(
    "text",
    [
        data(transform=RANDOM),
        data(transform=f"{RANDOM} img_rand_resize_lower: 7 img_rand_resize_upper: 9"),
        listed("batch_size: 4 shuffle: true", RANDOM, "uneven"),
        hdf5("three_files", "batch_size: 5 shuffle: true"),
        windows("fg_fraction: 0.5", "crop_size: 6 mirror: true"),
    ],
    ids=["lmdb", "resized", "images", "hdf5", "windows"],
)
def test_reading_items_leaves_the_nets_batches_as_they_are(project, text):
    read, untouched = load(project, text, "TRAIN"), load(project, text, "TRAIN")
    for _ in range(4):
        for item in read.layers.data:
            item[0].zero_()
        assert_equal(dict(read()), dict(untouched()))


@pytest.fixture
def alike(project):
    """The same image, sixteen times."""
    write_records("alike", [datum.encode(colour_images(1, 40, 40, seed=0)[0], 3)] * 16)
    return load(project, data("alike", transform=RANDOM).replace("data/", ""), "TRAIN").layers.data


def test_an_item_is_a_crop_of_the_image(alike):
    image = (torch.tensor(colour_images(1, 40, 40, seed=0)[0]) - 120.0) * 0.01
    crops = image.unfold(1, 6, 1).unfold(2, 6, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)
    torch.manual_seed(0)
    mirrored = []
    for item, label in alike:
        plain, flipped = (bool((crops == x).flatten(1).all(1).any()) for x in (item, item.flip(2)))
        assert plain != flipped
        assert label == 3
        mirrored.append(flipped)
    assert len(set(mirrored)) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_crops_follow_torchs_seed_and_differ_between_workers_and_epochs(alike, workers):
    loader = DataLoader(alike, batch_size=4, shuffle=True, num_workers=workers)

    def two_epochs(seed):
        torch.manual_seed(seed)
        return torch.stack([batch for _ in range(2) for batch, _ in loader])

    batches = two_epochs(1)
    assert len(batches.unique(dim=0)) == 8
    assert torch.equal(batches, two_epochs(1))
    assert not torch.equal(batches, two_epochs(2))


@pytest.mark.leveldb
def test_spawned_workers_give_what_forked_ones_do(project):
    pytest.importorskip("lmdb")
    texts = [
        data(transform=RANDOM),
        leveldb("level_train", ""),
        listed("batch_size: 4 shuffle: true", RANDOM),
        hdf5("three_files", "batch_size: 2"),
    ]
    nets = [load(project, text, "TRAIN") for text in texts]
    for net in nets:
        net()
    dataset = ConcatDataset(net.layers.data for net in nets)

    def epoch(context):
        torch.manual_seed(0)
        return list(DataLoader(dataset, None, True, num_workers=1, multiprocessing_context=context))

    assert_equal(epoch("spawn"), epoch("fork"))


def test_a_fork_waits_until_no_thread_is_decoding(project, monkeypatch):
    decode, lock, main = images.decode, threading.Lock(), os.getpid()

    def slowly(*arguments):
        assert os.getpid() == main or not lock.locked()
        with lock:
            threading.Event().wait(0.03)
            return decode(*arguments)

    monkeypatch.setattr(images, "decode", slowly)
    dataset = load(project, listed("batch_size: 2")).layers.data
    assert len(list(DataLoader(dataset, sampler=[0], num_workers=1))) == 1


def test_windows_are_those_that_the_net_draws_from(project):
    net = load(project, windows("fg_fraction: 0.5", "crop_size: 6 mean_value: 99"))
    pixels, labels = stacked(DataLoader(net.layers.data))
    assert len(pixels) == 9 * 4
    for window, label in zip(*net().values(), strict=True):
        assert label in labels[(pixels == window).flatten(1).all(1)]


def test_memory_data_is_true_while_it_is_empty(project):
    block = "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 3 }"
    dataset = load(project, layer("MemoryData", "data", "", "data label", block)).layers.data
    assert dataset
    assert len(dataset) == 0
    dataset.feed(pixels := torch.rand(4, 1, 1, 3), torch.arange(4))
    image, label = dataset[3]
    assert torch.equal(image, pixels[3])
    assert label.item() == 3


def test_an_input_layer_is_no_dataset(project):
    assert not isinstance(load(project, given(x=(1,))).layers.input, Dataset)


def test_a_bad_record_is_named(project):
    write_records("bad", [datum.encode(colour_images(1, size, 8, 0)[0], 0) for size in (8, 4)])
    dataset = load(project, data("bad", transform=RANDOM).replace("data/", "")).layers.data
    with pytest.raises(caffelike.InputError, match=r"'data': bad, record '00000001': .*crop_size"):
        dataset[1]
