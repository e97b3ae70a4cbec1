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
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.formats.schema import Datum
from tools import measuring, workloads

_CROP = "transform_param { crop_size: 227 mirror: true mean_value: 128 }"
_LAYERS = {
    "lmdb": ("Data", "data_param", "backend: LMDB"),
    "encoded-lmdb": ("Data", "data_param", "backend: LMDB"),
    "leveldb": ("Data", "data_param", "backend: LEVELDB"),
    "images": ("ImageData", "image_data_param", "new_height: 256 new_width: 256"),
    "hdf5": ("HDF5Data", "hdf5_data_param", ""),
}


def _write(kind: str, folder: Path, batch: int) -> None:
    """Raw images are 256 x 256, and JPEG files are 500 x 375."""
    is_jpeg = kind in ("encoded-lmdb", "images")
    shape = (3, 375, 500) if is_jpeg else (3, 256, 256)
    images = workloads.random_images(shape, batch * int(np.prod(shape)))
    source = folder / "source"
    if is_jpeg:
        workloads.write_jpegs(folder, images)
    if kind == "images":  # A short list would be decoded only once.
        source.write_text(source.read_text() * 2000)
    elif kind == "hdf5":
        workloads.write_rows(folder, data=images[:, :, :227, :227], label=np.zeros(len(images)))
    else:
        source.unlink(missing_ok=True)
        files = (file.read_bytes() for file in folder.glob("*.jpg"))
        encoded = (Datum(data=file, label=3, encoded=True).SerializeToString() for file in files)
        values = encoded if is_jpeg else (datum.encode(image, 3) for image in images)
        records = ((b"%08d" % index, value) for index, value in enumerate(values))
        write_database(str(source), records, kind.removeprefix("encoded-"))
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
def main(kinds: tuple[str, ...], batch: int, batches: int, counts: tuple[int, ...]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    doubling = {2**power for power in range(len(cores).bit_length())}
    click.echo("| Data | Cores | Images a second | Serial µs an image | Parallel µs an image |")
    click.echo("|---|--:|--:|--:|--:|")
    for kind in kinds or _LAYERS:
        if "lmdb" in kind and not find_spec("lmdb"):
            click.echo(f"| {kind} | | not run: the lmdb package is missing | | |")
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
                rate = 1e6 / elapsed
                click.echo(f"| {kind} | {count} | {rate:,.0f} | {serial:.0f} | {parallel:.0f} |")


if __name__ == "__main__":
    main()
