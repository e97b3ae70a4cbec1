"""The quick ways from a record to a batch give what the plain ones give."""

from threading import Event

import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import batches, datum, feeds
from caffelike.data.database import write_database
from caffelike.devices import PROFILES
from caffelike.errors import InputError
from caffelike.formats.schema import Datum
from caffelike.layers import readers

IMAGES = np.random.default_rng(0).integers(256, size=(23, 3, 110, 120), dtype="u1")
WHOLE = datum.encode(IMAGES[0], 300)
CPU_PROFILE = PROFILES["cpu"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def outcome(content):
    try:
        image, label = datum.decode((b"key", content), "db")
    except InputError as error:
        return str(error)
    return image.shape, image.tobytes(), label


@pytest.mark.parametrize(
    "content",
    [
        WHOLE,
        WHOLE[:-1],
        WHOLE[:-100],
        datum.encode(IMAGES[0]),
        WHOLE + datum.encode(IMAGES[1], -1),
        WHOLE + Datum(height=120, width=110).SerializeToString(),
        WHOLE + Datum(height=5).SerializeToString(),
        WHOLE + Datum(data=b"").SerializeToString(),
        WHOLE + Datum(encoded=True).SerializeToString(),
        WHOLE + Datum(float_data=[1]).SerializeToString(),
    ],
    ids=range(10),
)
def test_a_large_record_is_read_as_protobuf_reads_it(monkeypatch, content):
    viewed = outcome(memoryview(content))
    monkeypatch.setattr(datum, "_LEAST_VIEWED_BYTES", 1 << 30)
    assert viewed == outcome(content)


def test_the_pixels_of_a_large_record_are_not_copied():
    assert np.shares_memory(datum.decode((b"", WHOLE), "db")[0], np.frombuffer(WHOLE, "u1"))


def test_no_task_outlives_an_error():
    started, released, ended = Event(), Event(), []

    def work(index):
        if index == 0:
            started.wait(5)
            raise InputError("the first")
        started.set()
        released.wait(0.05)
        ended.append(index)

    with pytest.raises(InputError, match="the first"):
        batches.in_parallel(work, [0, 1])
    assert ended == [1] or not started.is_set()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
@pytest.mark.parametrize("case", ["alike", "sizes differ", "one of floats"])
@pytest.mark.parametrize("mirror", ["true", "false"])
def test_batches_stay_the_same_while_a_database_is_loaded(
    tmp_path, monkeypatch, device, backend, case, mirror
):
    images = list(IMAGES)
    odd = {"sizes differ": images[17][:, 3:, 5:], "one of floats": images[17] / np.float32(3)}
    images[17] = odd.get(case, images[17])
    records = ((b"%02d" % at, datum.encode(image, at)) for at, image in enumerate(images))
    write_database(str(tmp_path / "db"), records, backend)
    (tmp_path / "net.prototxt").write_text(
        f'layer {{ name: "data" type: "Data" top: "data" top: "label" data_param {{ '
        f'source: "{tmp_path / "db"}" backend: {backend.upper()} batch_size: 5 }} '
        f"transform_param {{ crop_size: 100 mirror: {mirror} mean_value: 99.5 scale: 0.3 }} }}"
    )

    def run(place):
        net = caffelike.load_net(tmp_path / "net.prototxt", "TRAIN", seed=3, device=place)
        return [{name: top.cpu() for name, top in net().items()} for _ in range(20)], net

    with monkeypatch.context() as plain:  # The simulated GPU takes the CPU's place.
        plain.setitem(PROFILES, "cpu", CPU_PROFILE)
        expected, _ = run("cpu")
    monkeypatch.setattr(readers, "_BATCHES_BEFORE_RESIDING", 2)
    monkeypatch.setattr(feeds, "_BYTES_PER_PIECE", 200_000)
    monkeypatch.setattr(batches, "_BYTES_PER_COPY", 40_000)
    found, net = run(device)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert isinstance(net.layers.data.batches, feeds.ResidentFeed) == (case == "alike")


@pytest.mark.parametrize("device", DEVICES)
def test_a_fork_reads_large_records_in_its_own_order(tmp_path, monkeypatch, device):
    """The file is mapped anew between batches, but never under the records of one."""
    monkeypatch.setattr(pytest.importorskip("caffelike.data.lmdb"), "_MOST_MAPPED", 1)
    pose = Datum(float_data=[1, 2]).SerializeToString()
    records = [(b"%02d" % at, datum.encode(image, at) + pose) for at, image in enumerate(IMAGES)]
    write_database(str(tmp_path / "db"), records)

    def second_batch(settings, shuffle):
        (tmp_path / "net.prototxt").write_text(
            f'layer {{ name: "data" type: "Data" top: "data" top: "label" {settings} data_param {{ '
            f'source: "{tmp_path / "db"}" backend: LMDB batch_size: 5 {shuffle} }} }}'
        )
        net = caffelike.load_net(tmp_path / "net.prototxt", "TRAIN", seed=3, device=device)
        return [top.cpu().numpy() for top in [net(), net()][1].values()]

    images, labels = second_batch("", "shuffle: true")
    assert np.array_equal(images, IMAGES[labels.astype(int)])
    images, labels = second_batch('dialect: "posenet"', "")
    assert np.array_equal(images, IMAGES[5:10])
    assert labels.reshape(5, 2).tolist() == [[1, 2]] * 5
