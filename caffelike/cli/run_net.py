"""Commands that run one net: test, time and extract-features."""

import secrets
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from caffelike import glog
from caffelike.cli.devices import computing, open_device
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.net_options import net_options
from caffelike.cli.options import count_option, phase_option, seed_option
from caffelike.cli.outputs import progress_bar
from caffelike.errors import require
from caffelike.net_source import NetSource
from caffelike.strings import for_message

if TYPE_CHECKING:
    from caffelike.net.module import Net

_iterations_option = count_option("--iterations", default=50, help="How many batches to run.")


def _load(
    source: NetSource,
    phase: str,
    logs: LogFiles,
    seed: int | None,
    lines: tuple[int, int] | None = None,
) -> "Net":
    """`lines` are those of caffe.cpp that name the GPU and the CPU."""
    from caffelike.api import build_net
    from caffelike.randomness.generators import Randomness

    device = open_device(source.device, logs)
    if lines and device.type == "cuda":
        glog.say(f"caffe.cpp:{lines[0]}", f"Use GPU with device ID {device.index}")
    elif lines:
        glog.say(f"caffe.cpp:{lines[1]}", "Use CPU.")
    if lines and not source.stages:  # caffe.cpp splits an empty flag into one stage without a name.
        source = replace(source, stages=[""])
    found, graph = source.find_weights(), source.graph(phase)
    randomness = Randomness(secrets.randbits(31) if seed is None else seed)
    randomness.is_seeded = seed is not None
    flags = click.get_current_context().params
    randomness.gpu_mode = bool(flags.get("gpu")) or flags.get("mode") == "GPU"
    return build_net(graph, randomness, device, found, is_seeded=seed is not None)


def _require_prototxt(source: NetSource) -> None:
    from caffelike.formats.binary import is_model

    error = f"{source.model} is a model, which names no test data; give the prototxt of its net"
    require(not is_model(source.paths.mapped(source.model or "")), error)


@click.command()
@click.option("--weights", metavar="FILE", required=True, help="The .caffemodel.")
@_iterations_option
@seed_option
@net_options("prototxt state gpu device")
@log_options
def test(source: NetSource, iterations: int, seed: int | None, logs: LogFiles) -> None:
    """Print the mean of a net's outputs over some test batches, as caffe test does."""
    from caffelike.export.session import accelerate
    from caffelike.net.scoring import log_scores

    _require_prototxt(source)
    with computing():
        net = _load(source, "TEST", logs, seed, lines=(275, 284))
        accelerate(net, iterations)
        with progress_bar("Testing", iterations) as show:
            log_scores(net, iterations, show)


@click.command()
@phase_option
@_iterations_option
@seed_option
@net_options("prototxt weights state gpu device")
@log_options
def time(source: NetSource, phase: str, iterations: int, seed: int | None, logs: LogFiles) -> None:
    """Time each layer's forward and backward pass."""
    from caffelike.net.timing import log_timings

    with computing():
        net = _load(source, phase, logs, seed, lines=(348, 352))
        with progress_bar("Timing", iterations) as show:
            log_timings(net, iterations, show)


@click.command("extract-features")
@click.argument("weights")
@click.argument("model")
@click.argument("blobs", type=for_message)
@click.argument("databases")
@click.argument("batches", type=click.IntRange(min=1))
@click.argument("backend", type=click.Choice(["lmdb", "leveldb"]))
@click.argument("mode", type=click.Choice(["CPU", "GPU"]), default="CPU")
@click.argument("number", metavar="[GPU]", type=click.IntRange(min=0), default=0)
@seed_option
@net_options("device")
@log_options
def extract_features(
    source: NetSource,
    blobs: str,
    databases: str,
    batches: int,
    backend: str,
    mode: str,
    number: int,
    seed: int | None,
    logs: LogFiles,
) -> None:
    """Run a net, and store the values of BLOBS (a,b) in DATABASES (a,b), as Datums of floats."""
    import torch

    from caffelike.data import datum
    from caffelike.data.database import new_database
    from caffelike.export.session import accelerate
    from caffelike.layers.base import four_axes

    names, targets = blobs.split(","), databases.split(",")
    if not len(names) == len(targets) == len(set(targets)):
        raise click.UsageError("give each blob a database of its own")
    source = replace(source, device=source.device or (f"cuda:{number}" if mode == "GPU" else "cpu"))
    _require_prototxt(source)
    counts = [0] * len(names)
    with computing(), torch.no_grad(), ExitStack() as stack:
        net = _load(source, "TEST", logs, seed)
        accelerate(net, batches)
        writers = []
        for target in targets:
            glog.say("extract_features.cpp:125", f"Opening dataset {target}")
            writers.append(stack.enter_context(new_database(source.paths.mapped(target), backend)))
        glog.say("extract_features.cpp:133", "Extracting Features")
        show = stack.enter_context(progress_bar("Extracting", batches))
        for batch in range(batches):
            outputs = net.run({}, names)
            net.verify()
            for index, (name, put) in enumerate(zip(names, writers, strict=True)):
                for item in outputs[name].reshape(four_axes(outputs[name].shape)).cpu().numpy():
                    put(b"%010d" % counts[index], datum.encode(item))
                    counts[index] += 1
            show(batch + 1)
    for name, count in zip(names, counts, strict=True):
        text = f"Extracted features of {count} query images for feature blob {name}"
        glog.say("extract_features.cpp:176", text)
    glog.say("extract_features.cpp:181", "Successfully extracted the features!")
