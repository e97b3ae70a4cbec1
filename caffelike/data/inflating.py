"""Reading a gzip dataset on all cores. HDF5 itself inflates one chunk after another."""

import zlib

import h5py
import numpy as np

from caffelike.data.batches import in_parallel
from caffelike.formats.blobs import Array

# Threads lose more on a smaller chunk than they gain.
_LEAST_CHUNK_BYTES = 1 << 15


def read_floats(dataset: h5py.Dataset) -> Array:
    if not _is_plain_gzip(dataset):
        return np.asarray(dataset, np.float32)
    values, kind, shape = np.empty(dataset.shape, np.float32), dataset.dtype, dataset.chunks

    def inflate(place: tuple[slice, ...]) -> None:
        is_stored, content = dataset.id.read_direct_chunk([axis.start for axis in place])
        chunk = np.frombuffer(content if is_stored else zlib.decompress(content), kind)
        values[place] = chunk.reshape(shape)[tuple(slice(x.stop - x.start) for x in place)]

    try:
        in_parallel(inflate, list(dataset.iter_chunks()))
    except (zlib.error, OSError, RuntimeError, ValueError):
        return np.asarray(dataset, np.float32)  # It fills unwritten chunks, and words the errors.
    return values


def _is_plain_gzip(dataset: h5py.Dataset) -> bool:
    return bool(
        dataset.compression == "gzip"
        and dataset.id.get_create_plist().get_nfilters() == 1
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        and np.prod(dataset.chunks) * dataset.dtype.itemsize >= _LEAST_CHUNK_BYTES
    )
