"""The data that tests train on, and a way to run real Caffe on it."""

import os
import subprocess
from pathlib import Path

import numpy as np

from caffelike.data import datum
from caffelike.data.lmdb import write_database
from caffelike.formats import binary, idx
from caffelike.formats.schema import BlobProto, Datum

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "prototxt" / "fashion-mnist-sample"
SHARED = ROOT.parent / "shared"
CAFFE_PREFIX = os.environ.get("CAFFE_PREFIX")


def write_records(path, records):
    write_database(str(path), ((b"%08d" % index, record) for index, record in enumerate(records)))


def colour_images(count, height, width, seed):
    return np.random.RandomState(seed).randint(0, 256, (count, 3, height, width)).astype(np.uint8)


def make_data(folder):
    """Databases of sizes that no batch divides, so that batches wrap round."""
    random = np.random.RandomState(0)

    def labelled(name, images):
        write_records(folder / name, [datum.encode(image, random.randint(5)) for image in images])

    def mean_file(name, images):
        blob = BlobProto(num=1, channels=3, height=images.shape[2], width=images.shape[3])
        blob.data.extend(images.mean(0).flatten().tolist())
        (folder / name).write_bytes(blob.SerializeToString())

    for name, images in {
        "colour": colour_images(11, 12, 10, seed=1),
        "colour_test": colour_images(7, 12, 10, seed=2),
        "large": colour_images(19, 44, 40, seed=3),
    }.items():
        labelled(name, images)
        mean_file(f"{name}.binaryproto", images)
    labelled("mixed", [colour_images(1, 7 + i % 3, 11 - i % 4, seed=i)[0] for i in range(9)])
    floats = random.uniform(-2, 2, (9, 2 * 5 * 4)).tolist()
    records = [
        Datum(channels=2, height=5, width=4, float_data=values, label=index % 5)
        for index, values in enumerate(floats)
    ]
    write_records(folder / "floats", [record.SerializeToString() for record in records])
    modern = binary.blob_chunks(colour_images(1, 12, 10, seed=4).astype(np.float32))
    (folder / "modern.binaryproto").write_bytes(b"".join(modern))

    for part in ("train", "test"):
        images = idx.read(str(SAMPLE / f"{part}-images-idx3-ubyte.gz"), 3)[:300, None]
        labels = idx.read(str(SAMPLE / f"{part}-labels-idx1-ubyte.gz"), 1)[:300].tolist()
        write_records(folder / "sample" / f"{part}_lmdb", map(datum.encode, images, labels))


def run_caffe(folder, arguments, program="caffe"):
    """Return the log."""
    command = [str(Path(CAFFE_PREFIX, "bin", program)), *map(str, arguments)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr
