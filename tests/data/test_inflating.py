"""A gzip dataset that threads inflate has the values that HDF5 reads."""

import h5py
import numpy as np
import pytest

from caffelike.data.hdf5_rows import read_floats

VALUES = np.random.default_rng(0).normal(0, 1000, (70, 50, 30))


@pytest.mark.parametrize("kind", ["f4", ">f8", "i2"])
@pytest.mark.parametrize("case", ["plain", "shuffled", "unwritten", "stored"])
def test_any_layout_gives_its_values(tmp_path, kind, case):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        layout = {"chunks": (32, 32, 20), "shuffle": case == "shuffled", "fillvalue": 7}
        dataset = file.create_dataset("x", VALUES.shape, kind, compression="gzip", **layout)
        rows = slice(32 if case == "unwritten" else None)
        dataset[rows] = VALUES[rows]
        if case == "stored":
            dataset.id.write_direct_chunk((0, 0, 0), np.ones((32, 32, 20), kind).tobytes(), 1)
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(read_floats(file["x"]), np.asarray(file["x"], np.float32))
