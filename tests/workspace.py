"""The data that tests train on, and a way to run real Caffe on it."""

import os
import subprocess
from importlib import import_module
from pathlib import Path

import cv2
import h5py
import numpy as np

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.formats import binary, idx
from caffelike.formats.schema import BlobProto, Datum

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "prototxt" / "fashion-mnist-sample"
SHARED = ROOT.parent / "shared"
CAFFE_PREFIX = os.environ.get("CAFFE_PREFIX")
OPENCV4_PYTHON = os.environ.get("OPENCV4_PYTHON")


def is_installed(name):
    try:
        import_module(name)
    except ImportError:
        return False
    return True


HAS_LEVELDB = is_installed("cramjam") and is_installed("google_crc32c")


def write_records(path, records, backend="lmdb"):
    keyed = ((b"%08d" % index, record) for index, record in enumerate(records))
    write_database(str(path), keyed, backend)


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
    make_other_sources(folder)


def png(image):
    return cv2.imencode(".png", image.transpose(1, 2, 0))[1].tobytes()


def make_other_sources(folder):
    random = np.random.RandomState(1)
    even = list(colour_images(7, 12, 10, seed=5))
    uneven = [colour_images(1, 9 + i % 3, 14 - i % 4, seed=i)[0] for i in range(9)]
    for name in ("level_train", "level_test"):
        records = [datum.encode(image, random.randint(5)) for image in even]
        if HAS_LEVELDB:
            write_records(folder / name, records, "leveldb")
    for name, images in {"encoded": uneven, "encoded_grey": [image[:1] for image in even]}.items():
        records = [Datum(data=png(i), label=random.randint(5), encoded=True) for i in images]
        write_records(folder / name, [record.SerializeToString() for record in records])

    (folder / "images").mkdir()
    for name, images in {"even": even, "uneven": uneven}.items():
        for index, image in enumerate(images):
            (folder / "images" / f"{name}{index}.png").write_bytes(png(image))
        lines = [f"{name}{index}.png {random.randint(5)}\n" for index in range(len(images))]
        (folder / f"{name}.txt").write_text("".join(lines))
    lines = (folder / "even.txt").read_text().splitlines(keepends=True)
    (folder / "from_root.txt").write_text("".join(f"data/images/{line}" for line in lines))

    entries = []
    for index, image in enumerate(uneven):
        _, height, width = image.shape
        entries += [f"# {index}", f"uneven{index}.png", 3, height, width, 4]
        for _ in range(4):
            (left, right), (top, bottom) = (
                sorted(random.randint(n, size=2)) for n in (width, height)
            )
            entries.append(
                f"{random.randint(1, 5)} {random.rand():.2f} {left} {top} {right} {bottom}"
            )
    (folder / "windows.txt").write_text("".join(f"{entry}\n" for entry in entries))

    for index, (rows, kind) in enumerate([(9, "f4"), (4, "f8"), (7, "i2")]):
        with h5py.File(folder / f"rows{index}.h5", "w") as file:
            file["data"] = random.uniform(-3, 3, (rows, 2, 3)).astype(kind)
            file["label"] = random.randint(5, size=rows).astype(kind)
    (folder / "one_file.txt").write_text("data/rows0.h5")
    (folder / "three_files.txt").write_text("data/rows0.h5 data/rows1.h5\ndata/rows2.h5\n")
    gains = BlobProto(num=1, channels=1, height=5, width=5, data=random.rand(25).tolist())
    (folder / "gains.binaryproto").write_bytes(gains.SerializeToString())


def run_caffe(folder, arguments, program="caffe"):
    """Return the log."""
    command = [str(Path(CAFFE_PREFIX, "bin", program)), *map(str, arguments)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr
