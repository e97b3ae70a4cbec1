"""`caffelike predict`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.devices import computing, device_options, open_log
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles
from caffelike.cli.options import finite, finite_mean, net_and_weights, parse_dims, path_map_option
from caffelike.cli.progress import progress_bar
from caffelike.cli.run import plugin_option, python_path_option
from caffelike.errors import InputError, error_context
from caffelike.paths import Paths
from caffelike.strings import json_text

if TYPE_CHECKING:
    from caffelike.data.preprocessing import Preprocessing
    from caffelike.export.to_onnx.classifier import OnnxClassifier
    from caffelike.formats.blobs import Array, Shape
    from caffelike.net.classifier import Classifier
    from caffelike.net.module import Net


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--model", metavar="FILE", help="A net or a .onnx. By default, that in --weights.")
@click.option("--solver", metavar="FILE", help="A solver, in place of --model.")
@click.option("--weights", metavar="FILE", help="The .caffemodel.")
@click.option(
    "--mean",
    metavar="FILE|B,G,R",
    callback=finite_mean,
    help="A .binaryproto or .npy, or channel means; 0 for none.",
)
@click.option(
    "--scale", type=float, callback=finite, help="Multiplies pixels of 0 to 255, after the mean."
)
@click.option("--resize", metavar="H,W", help="Resize the images to this before they are cropped.")
@click.option(
    "--shape", metavar="C,H,W", help="The input's shape, if neither the net nor its data tells it."
)
@click.option("--oversample", cls=Switch, help="Average over corners, centre and their mirrors.")
@click.option("--labels", metavar="FILE", help="The classes' names, a line each.")
@click.option(
    "--top-k",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="K",
    help="How many classes to print.",
)
@click.option(
    "--blob", metavar="NAME", help="The blob with the scores, if it is not the last output."
)
@click.option("--json", "as_json", cls=Switch, help="Print a line of JSON for each image.")
@device_options
@path_map_option
@plugin_option
@python_path_option
def predict(
    images: tuple[str, ...],
    model: str | None,
    solver: str | None,
    weights: str | None,
    mean: str | None,
    scale: float | None,
    resize: str | None,
    shape: str | None,
    oversample: bool,
    labels: str | None,
    top_k: int,
    blob: str | None,
    as_json: bool,
    paths: Paths,
    device_name: str | None,
) -> None:
    """Print the likeliest classes of IMAGES, prepared as the model's data was.

    The mean, scale, size and labels come from the model's record of its training, or else from
    the data layer. The flags replace them.
    """
    from caffelike.data.labels import read_names
    from caffelike.data.preprocessing import Preprocessing
    from caffelike.experiments.prediction import OVERSAMPLED_CROPS, predictions

    size = parse_dims(resize, "--resize") if resize else None
    if size and len(size) > 2:
        raise click.UsageError("--resize takes a height and a width")
    typed = Preprocessing(read_mean(mean, paths) if mean else None, scale, size and (size * 2)[:2])
    glog.logger.setLevel("WARNING")
    with ExitStack() as stack:
        classifier: Classifier | OnnxClassifier
        if model and model.lower().endswith(".onnx"):
            if solver or weights or shape or (device_name or "cpu") != "cpu":
                raise click.UsageError("a .onnx takes no --solver, --weights, --shape or GPU")
            classifier, found = _load_onnx(paths.mapped(model), blob)
        else:
            stack.enter_context(computing())
            given = {"": parse_dims(shape, "--shape")} if shape else {}
            classifier, found = _load(model, solver, weights, given, blob, paths, device_name)
            _accelerate(classifier.net, len(images) * (OVERSAMPLED_CROPS if oversample else 1))
        # A mean image that is typed brings its own size.
        preprocessing = typed.over(replace(found, resize=None) if typed.mean_size else found)
        preparation = preprocessing.preparation(classifier.shape)
        _announce(preprocessing, classifier.shape, oversample)
        show, names = stack.enter_context(progress_bar("Predicting", len(images))), list[str]()
        each = predictions(classifier, preparation, list(map(paths.mapped, images)), oversample)
        for done, (image, scores) in enumerate(zip(images, each, strict=True), start=1):
            if labels and not names:
                names = read_names(paths.mapped(labels), len(scores))
            elif not names:
                # The scores of another blob than the last need not be those of the classes.
                is_named = not blob or len(found.labels or ()) == len(scores)
                names = (found if is_named else Preprocessing()).names(len(scores))
            _print_prediction(image, scores, names, top_k, as_json)
            show(done)


def _load_onnx(path: str, blob: str | None) -> tuple["OnnxClassifier", "Preprocessing"]:
    from caffelike.export.to_onnx.classifier import OnnxClassifier

    classifier = OnnxClassifier(path, blob)
    return classifier, classifier.preprocessing


def _load(
    model: str | None,
    solver: str | None,
    weights: str | None,
    given: dict[str, "Shape"],
    blob: str | None,
    paths: Paths,
    device_name: str | None,
) -> tuple["Classifier", "Preprocessing"]:
    from caffelike.check.preprocessing import find_deploy
    from caffelike.devices import demand_device
    from caffelike.formats import binary
    from caffelike.formats.schema import NetState
    from caffelike.graph.build import build_graph
    from caffelike.graph.fitting import fit_inputs
    from caffelike.net.classifier import Classifier
    from caffelike.net.module import Net
    from caffelike.randomness.generators import Randomness
    from caffelike.net_source import read_tested

    model, files = net_and_weights(model, solver, [weights] if weights else [], paths)
    if not files:
        raise click.UsageError("give the .caffemodel as --weights")
    with error_context("weights"):
        file = paths.find(files[0])
    device = demand_device((device_name or "cpu").partition(",")[0])
    open_log(LogFiles(None, None), device)
    definition, _ = read_tested(model, solver, NetState(level=None if solver else 0), paths)
    try:
        deploy, found = find_deploy(definition, given, (), [file])
    except InputError:  # Where the data is absent, the weights may tell the input's shape.
        fitted = fit_inputs(definition.net, binary.read_model(file), definition.paths)
        deploy, found = find_deploy(definition._replace(fitted=fitted), given, (), [file])
    deploy.require_size(file)
    net = Net(build_graph(deploy.definition(definition)), Randomness(0), device, file)
    return Classifier(net, blob), found


def _accelerate(net: "Net", crops: int) -> None:
    from caffelike.export.session import accelerate

    accelerate(net, crops / max(1, net.graph.inputs[0].shape[0]))


def _announce(preprocessing: "Preprocessing", shape: "Shape", oversample: bool) -> None:
    text = preprocessing.describe(shape)
    if preprocessing.is_known:
        click.echo(f"The net gets {text}.", err=True)
    else:
        glog.warn(
            f"No preprocessing is known, so the net gets {text}. If its data had a mean or a "
            "scale, give --mean and --scale, or the train/val net as --model"
        )
    for warning in preprocessing.warnings():
        glog.warn(warning)
    if oversample and preprocessing.size_for(shape) == shape[1:]:
        glog.warn(
            "The images have the input's size, so all crops are alike; give a larger --resize"
        )


def read_mean(flag: str, paths: Paths) -> "Array":
    import numpy as np

    from caffelike.data.preprocessing import read_mean

    try:
        return np.array(flag.split(","), np.float32).reshape(-1, 1, 1)
    except ValueError:
        return read_mean(paths.mapped(flag))


def _print_prediction(
    image: str, scores: "Array", names: Sequence[str], top_k: int, as_json: bool
) -> None:
    best: list[dict[str, Any]] = [
        {"index": at, "label": names[at], "score": float(scores[at])}
        for at in (-scores).argsort(stable=True)[:top_k].tolist()
    ]
    if not math.isfinite(scores.sum()):
        glog.warn(f"{image}: the scores are not finite, so their order means nothing")
    if as_json:
        click.echo(json_text({"image": image, "predictions": best}))
        return
    click.echo(glog.one_line(f"---------- Prediction for {image} ----------"))
    for entry in best:
        click.echo(glog.one_line(f'{entry["score"]:.4f} - "{entry["label"]}"'))
