"""Commands that take a net out of Caffe: export and port."""

from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.devices import computing
from caffelike.cli.gflags import Switch
from caffelike.cli.net_options import net_options, with_net_and_weights
from caffelike.cli.options import (
    Command,
    at_least,
    mean_option,
    read_mean,
    refuse_flags,
    scale_option,
    split_names,
)
from caffelike.cli.outputs import folder_option, overwrite_option
from caffelike.net_source import NetSource

if TYPE_CHECKING:
    from caffelike.export.project import Request


def _requesting(command: Command) -> Command:
    """The command gets the `request`."""

    @click.option("--snapshot", metavar="FILE", help="A .solverstate, whose model is taken.")
    @click.option("--keep-fillers", cls=Switch, help="Accept a model that lacks some layers.")
    @click.option("--outputs", metavar="BLOBS", help="Output these blobs (a,b), and no others.")
    @click.option(
        "--tolerance",
        callback=at_least(0, infinite=True),
        default=1e-4,
        help="The largest error that the check accepts.",
    )
    @net_options("model solver models record shape state")
    @wraps(command)
    def with_request(
        source: NetSource,
        snapshot: str | None,
        keep_fillers: bool,
        outputs: str | None,
        **others: Any,
    ) -> None:
        if source.weights and snapshot:
            raise click.UsageError("give --weights or --snapshot, not both")
        from caffelike.export.project import Request, model_of_snapshot

        if snapshot:
            source = replace(source, weights=[model_of_snapshot(snapshot, source.paths)])
        source = with_net_and_weights(source)
        request = Request(**vars(source), outputs=split_names(outputs), keep_fillers=keep_fillers)
        with computing():
            command(request=request, **others)

    return with_request


@click.command()
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    required=True,
    help="The file to write. Its ending chooses the format.",
)
@_requesting
@click.option(
    "--bake-transform", cls=Switch, help="Make the data layer's mean and scale part of the net."
)
@mean_option(help="Make this mean part of the net: a file, or channel means.")
@scale_option(help="Make this factor part of the net. It is applied after the mean.")
@click.option("--opset", default=13, help="The ONNX opset, 11 or later.")
@click.option(
    "--batch", type=int, callback=at_least(1), help="Fix the batch size, which is otherwise free."
)
@click.option("--free-size", cls=Switch, help="Leave the height and width free, as the batch is.")
@click.option(
    "--without-nms", cls=Switch, help="End a detector at its decoded boxes and their scores."
)
@click.option("--fold-batch-norm", cls=Switch, help="Fold BatchNorm and Scale into the weights.")
@click.option(
    "--whole-sequences",
    cls=Switch,
    help="Write a recurrent layer as one node. Its `cont` input then acts at the first step only.",
)
@click.option(
    "--external-data",
    cls=Switch,
    help="Put the weights in FILE.data. That is the default past 2 GB.",
)
@click.option("--random-weights", cls=Switch, help="Export the architecture, without a model.")
@overwrite_option
def export(
    request: "Request",
    output: str,
    bake_transform: bool,
    mean: str | None,
    scale: float | None,
    overwrite: bool,
    **settings: Any,
) -> None:
    """Write a net as checked ONNX, as a deploy prototxt, or as weights.

    FILE ends in .onnx, .prototxt, .caffemodel, .h5, .npz or .safetensors.
    """
    from caffelike.export import commands
    from caffelike.export.baking import Baking
    from caffelike.export.to_onnx.checked import Settings

    name = output.lower()
    if not name.endswith(".onnx"):
        refuse_flags(settings, "is only for a .onnx")
    if settings["random_weights"]:
        refuse_flags(["weights", "snapshot"], "cannot go with --random-weights")
    if name.endswith(commands.WEIGHTS_ENDINGS):
        refuse_flags(["bake_transform", "mean", "scale"], "is only for a .onnx or a .prototxt")
    elif not name.endswith((".onnx", *commands.TEXT_ENDINGS)):
        raise click.UsageError(f"{output} must end in {commands.ENDINGS}")
    if name.endswith(commands.TEXT_ENDINGS) and set(request.weights) - {request.model}:
        glog.warn("A prototxt holds no weights, so they are not read")
    request = replace(request, baking=Baking(bake_transform, read_mean(mean, request.paths), scale))
    agreement = commands.export(request, output, Settings(**settings), overwrite)
    _report(f"Wrote {output}. Under onnxruntime, {agreement}" if agreement else f"Wrote {output}")


@click.command()
@folder_option(required=True, help="The folder to write into.")
@click.option(
    "--classes",
    type=click.IntRange(1),
    metavar="N",
    help="Give a classifier a new head for N classes.",
)
@_requesting
def port(request: "Request", folder: str, tolerance: float, classes: int | None) -> None:
    """Write a net, and with a solver its training, as checked PyTorch source."""
    from caffelike.export import commands

    agreement = commands.port(request, folder, tolerance, classes)
    _report(f"Wrote the port to {folder}. When its code is run, {agreement}")


def _report(text: str) -> None:
    click.echo(glog.one_line(text))
