"""Records that are decoded many at a time give what they give one by one."""

import numpy as np
import pytest

from caffelike.data import datum
from caffelike.data.database import open_database, write_database
from caffelike.data.groups import decoded_groups, mean_image
from caffelike.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(600, 2, 3, 4), dtype="u1")
LABELS = [None, 0, -1, 127, 128, 70000] * 100


def groups_of(folder, values):
    write_database(str(folder / "db"), ((b"%05d" % at, value) for at, value in enumerate(values)))
    return list(decoded_groups(open_database(str(folder / "db"))))


@pytest.mark.parametrize("count", [1, 2, 257, 600])
def test_each_record_comes_once_however_it_is_written(tmp_path, count):
    values = list(map(datum.encode, IMAGES, LABELS))
    values[300] = datum.encode(IMAGES[300].astype("f4"))
    values[550] = values[0] + values[550]  # In protobuf, the last value of a field counts.
    groups = groups_of(tmp_path, values[:count])
    assert np.array_equal(np.concatenate([group.images for group in groups]), IMAGES[:count])
    assert [x for group in groups for x in group.labels] == [x or 0 for x in LABELS[:count]]


@pytest.mark.parametrize("odd", [datum.encode(IMAGES[0])[:-1], datum.encode(IMAGES[0].T)])
def test_an_odd_record_is_named(tmp_path, odd):
    with pytest.raises(InputError, match="record '00009'"):
        groups_of(tmp_path, [*map(datum.encode, IMAGES[:9]), odd])


def test_a_sum_past_24_bits_is_rounded_image_by_image():
    images = np.random.default_rng(0).integers(250, 256, size=(70_000, 1, 1, 4), dtype="u1")
    expected = images.cumsum(0, np.float32)[-1] / np.float32(len(images))
    assert np.array_equal(mean_image(np.split(images, 280)), expected)
