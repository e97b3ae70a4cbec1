"""Time the readers without a net, as they work for a GPU: python -m tools.benchmark_data

The serial time is the reading thread's, and bounds the rate on any number of cores. The parallel
time is that of all other threads. Both are CPU times. Nothing is pinned or copied to a device.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from tools import measuring, workloads

_CROP = "transform_param { crop_size: 227 mirror: true mean_value: 128 }"
_DATABASE = "Data", "data_param", "backend: LMDB"
_LAYERS = {
    "lmdb": _DATABASE,
    "encoded-lmdb": _DATABASE,
    "leveldb": ("Data", "data_param", "backend: LEVELDB"),
    "images": ("ImageData", "image_data_param", "new_height: 256 new_width: 256"),
    "hdf5": ("HDF5Data", "hdf5_data_param", ""),
}
_WRITERS = {
    "lmdb": workloads.write_raw,
    "encoded-lmdb": workloads.write_encoded,
    "leveldb": partial(workloads.write_raw, backend="leveldb"),
    "images": partial(workloads.write_jpegs, repeats=2000),
}
# Images a second, from 16 cores.
_TARGETS = {"lmdb": 20_000, "encoded-lmdb": 6000, "images": 6000}


def _write(kind: str, folder: Path, batch: int) -> None:
    """Raw images are 256 x 256, and JPEG files are 500 x 375."""
    shape = workloads.PHOTOGRAPH if kind in ("encoded-lmdb", "images") else workloads.IMAGENET
    images = workloads.random_images(shape, batch * int(np.prod(shape)))
    if kind == "hdf5":
        workloads.write_rows(folder, data=images[:, :, :227, :227], label=np.zeros(len(images)))
    else:
        _WRITERS[kind](folder, images)
    layer, block, fields = _LAYERS[kind]
    (folder / "net.prototxt").write_text(
        f'layer {{ name: "data" type: "{layer}" top: "data" top: "label" '
        f'{block} {{ source: "source" batch_size: {batch} {fields} }} '
        f"{'' if kind == 'hdf5' else _CROP} }}"
    )


def _reader() -> Callable[[], object]:
    import caffelike
    from caffelike.devices import PROFILES

    PROFILES["cpu"] = replace(PROFILES["cuda"], streams=False)
    layer = caffelike.load_net("net.prototxt", "TRAIN", seed=1, device="cpu").layers.data
    if not hasattr(layer, "reader"):
        return layer.forward
    layer.batches.seek(layer.batches.position)  # The prefetch thread comes to rest.
    return layer.reader.read


def measure(batches: int) -> None:
    """Print the seconds for a batch of this folder's net: by the clock, serial and parallel."""
    read, clocks = _reader(), (time.perf_counter, time.thread_time, time.process_time)
    read()
    readings = [[clock() for clock in clocks]]
    for _ in range(batches):
        read()
        readings.append([clock() for clock in clocks])
    elapsed, serial, total = np.median(np.diff(readings, axis=0), axis=0)
    print("Seconds:", elapsed, serial, max(0, total - serial))


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(_LAYERS)))
@click.option("--batch", default=256, show_default=True)
@click.option("--batches", default=10, show_default=True, help="How many batches to time.")
@click.option("--cores", "counts", multiple=True, type=int, help="By default 1, 2, 4... and all.")
@measuring.Table.option
def main(
    kinds: tuple[str, ...], batch: int, batches: int, counts: tuple[int, ...], file: Path | None
) -> None:
    cores = sorted(os.sched_getaffinity(0))
    doubling = {2**power for power in range(len(cores).bit_length())}
    columns = "data", "cores", "images_a_second", "target", "serial_us", "parallel_us"
    table = measuring.Table(file, *columns)
    for kind in kinds or _LAYERS:
        if "lmdb" in kind and not find_spec("lmdb"):
            table.add(kind, "", "not run: the lmdb package is missing")
            continue
        with tempfile.TemporaryDirectory() as folder:
            _write(kind, Path(folder), batch)
            for count in counts or sorted(doubling | {len(cores)}):
                code = (
                    f"import os; os.sched_setaffinity(0, {cores[:count]}); "
                    f"from tools.benchmark_data import measure; measure({batches})"
                )
                log = measuring.run([sys.executable, "-c", code], Path(folder)).log
                seconds = log.partition("Seconds:")[2].split()[:3]
                elapsed, serial, parallel = (float(each) * 1e6 / batch for each in seconds)
                target = _TARGETS.get(kind, "") if count == 16 else ""
                table.add(kind, count, 1e6 / elapsed, target, serial, parallel)


if __name__ == "__main__":
    main()
