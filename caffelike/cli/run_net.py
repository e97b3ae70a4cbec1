"""Commands that run one net: test, time and extract-features."""

import secrets
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_option, device_options, open_log
from caffelike.cli.logs import LogFiles, log_options
from caffelike.cli.options import (
    PHASE,
    model_option,
    path_map_option,
    seed_option,
    state_options,
)
from caffelike.cli.progress import progress_bar
from caffelike.cli.run import plugin_option, python_path_option
from caffelike.errors import error_context, require
from caffelike.paths import Paths
from caffelike.strings import for_message

if TYPE_CHECKING:
    from caffelike.net.module import Net

_iterations_option = click.option(
    "--iterations",
    type=click.IntRange(min=1),
    default=50,
    show_default=True,
    metavar="N",
    help="How many batches to run.",
)


def _load(
    model: str,
    phase: str,
    weights: str | None,
    *,
    paths: Paths,
    device_name: str | None,
    logs: LogFiles,
    lines: tuple[int, int] | None = None,
    stage: str | None = None,
    level: int | None = None,
    seed: int | None = None,
) -> "Net":
    """As in Caffe, these commands use the CPU unless told otherwise, and always set the level."""
    from caffelike.api import build_net, load_graph
    from caffelike.devices import demand_device
    from caffelike.randomness.generators import Randomness

    device = demand_device((device_name or "cpu").partition(",")[0])  # The first, as in Caffe.
    open_log(logs, device)
    if lines and device.type == "cuda":
        glog.say(f"caffe.cpp:{lines[0]}", f"Use GPU with device ID {device.index}")
    elif lines:
        glog.say(f"caffe.cpp:{lines[1]}", "Use CPU.")
    with error_context("weights"):
        found = None if weights is None else paths.find(weights)
    stages = [] if stage is None else stage.split(",")
    graph = load_graph(paths.mapped(model), phase, level or 0, stages, paths.mapping)
    randomness = Randomness(secrets.randbits(31) if seed is None else seed)
    randomness.is_seeded = seed is not None
    return build_net(graph, randomness, device, found, is_seeded=seed is not None)


def _require_prototxt(model: str, paths: Paths) -> None:
    from caffelike.formats.binary import is_model

    problem = f"{model} is a model, which names no test data; give the prototxt of its net"
    require(not is_model(paths.mapped(model)), problem)


@click.command()
@model_option
@click.option("--weights", metavar="FILE", required=True, help="The .caffemodel.")
@_iterations_option
@state_options
@seed_option
@device_options
@path_map_option
@plugin_option
@python_path_option
@log_options
def test(model: str, weights: str, iterations: int, **settings: Any) -> None:
    """Print the mean of a net's outputs over some test batches, as caffe test does."""
    from caffelike.export.session import accelerate
    from caffelike.net.scoring import log_scores

    _require_prototxt(model, settings["paths"])
    with computing():
        net = _load(model, "TEST", weights, lines=(275, 284), **settings)
        accelerate(net, iterations)
        with progress_bar("Testing", iterations) as show:
            log_scores(net, iterations, show)


@click.command()
@model_option
@click.option("--weights", metavar="FILE", help="A .caffemodel, if the values matter.")
@click.option("--phase", type=PHASE, default="TRAIN", show_default=True, help="The net's phase.")
@_iterations_option
@state_options
@seed_option
@device_options
@path_map_option
@plugin_option
@python_path_option
@log_options
def time(model: str, weights: str | None, phase: str, iterations: int, **settings: Any) -> None:
    """Time each layer's forward and backward pass."""
    from caffelike.net.timing import log_timings

    with computing():
        net = _load(model, phase, weights, lines=(348, 352), **settings)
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
@click.argument("gpu", type=click.IntRange(min=0), default=0)
@device_option
@seed_option
@path_map_option
@plugin_option
@python_path_option
@log_options
def extract_features(
    weights: str,
    model: str,
    blobs: str,
    databases: str,
    batches: int,
    backend: str,
    mode: str,
    gpu: int,
    device: str | None,
    paths: Paths,
    **settings: Any,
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
    device_name = device or (f"cuda:{gpu}" if mode == "GPU" else "cpu")
    _require_prototxt(model, paths)
    counts = [0] * len(names)
    with computing(), torch.no_grad(), ExitStack() as stack:
        net = _load(model, "TEST", weights, paths=paths, device_name=device_name, **settings)
        accelerate(net, batches)
        writers = []
        for target in targets:
            glog.say("extract_features.cpp:125", f"Opening dataset {target}")
            writers.append(stack.enter_context(new_database(paths.mapped(target), backend)))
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


COMMANDS = [test, time, extract_features]
