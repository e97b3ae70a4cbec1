"""`caffelike predict`."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.devices import computing, open_device
from caffelike.cli.gflags import Switch
from caffelike.cli.net_options import net_options, with_net_and_weights
from caffelike.cli.options import count_option, mean_option, parse_dims, read_mean, scale_option
from caffelike.cli.outputs import folder_option, overwrite_option, say_wrote, write_into
from caffelike.errors import InputError, require
from caffelike.net_source import NetSource
from caffelike.progress import progress_bar
from caffelike.strings import json_text

if TYPE_CHECKING:
    from caffelike.data.preprocessing import Preprocessing
    from caffelike.export.to_onnx.classifier import OnnxClassifier
    from caffelike.formats.blobs import Array, Shape
    from caffelike.net.classifier import Classifier

_FOLDER = "predictions"


@click.command()
@click.argument("images", nargs=-1, required=True)
@mean_option(help="A .binaryproto or .npy, or channel means; 0 for none.")
@scale_option(help="Multiplies pixels of 0 to 255, after the mean.")
@click.option("--resize", metavar="H,W", help="Resize the images to this before they are cropped.")
@click.option("--oversample", cls=Switch, help="Average over corners, centre and their mirrors.")
@click.option(
    "--labels", metavar="FILE", help="The classes' names, a line each, or SSD's label map."
)
@count_option("--top-k", default=5, help="How many classes to print.")
@click.option(
    "--blob", metavar="NAME", help="The blob with the scores, if it is not the last output."
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="SCORE",
    help="The lowest score of a box, or probability in a mask of one class. Default: 0.5.",
)
@folder_option(help=f"Where masks and drawn pictures go. Default: {_FOLDER}.")
@overwrite_option
@click.option("--json", "as_json", cls=Switch, help="Print a line of JSON for each image.")
@net_options("model solver weights record shape state gpu device")
def predict(
    source: NetSource,
    images: tuple[str, ...],
    mean: str | None,
    scale: float | None,
    resize: str | None,
    oversample: bool,
    labels: str | None,
    top_k: int,
    blob: str | None,
    threshold: float | None,
    folder: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Print the likeliest classes or the boxes of IMAGES, or write their masks.

    IMAGES may be folders. Boxes and masks are also drawn on copies of the images.

    The mean, scale, size and labels come from --record, the model's record of its training, or
    the data layer. The flags replace them. --model may also name a .onnx.
    """
    from caffelike.data.folders import images_under
    from caffelike.data.preprocessing import Preprocessing
    from caffelike.experiments import drawing
    from caffelike.experiments.prediction import OVERSAMPLED_CROPS, predictions

    model, paths = source.model, source.paths
    size = parse_dims(resize, "--resize") if resize else None
    if size and len(size) > 2:
        raise click.UsageError("--resize takes a height and a width")
    typed = Preprocessing(read_mean(mean, paths), scale, size and (size * 2)[:2])
    glog.logger.setLevel("WARNING")
    # Each file, by the name under which it is printed.
    files: list[tuple[str, str]] = []
    for name in images:
        if os.path.isdir(path := paths.mapped(name)):
            files += [(file, file) for file in images_under(path, folder or _FOLDER)]
        else:
            files.append((name, path))
    with ExitStack() as stack:
        classifier: Classifier | OnnxClassifier
        if model and model.lower().endswith(".onnx"):
            has_state = source.stages or source.level is not None
            has_gpu = source.device not in (None, "cpu")
            if source.solver or source.weights or source.shapes or has_gpu or has_state:
                raise click.UsageError(
                    "a .onnx takes no --solver, --weights, --shape, --stage, --level or GPU"
                )
            from caffelike.export.to_onnx import classifier as onnx

            classifier = onnx.OnnxClassifier(paths.mapped(model), blob)
            found = classifier.preprocessing
            if source.recording:
                raise click.UsageError("a .onnx takes no --record; give that to export")
        else:
            stack.enter_context(computing())
            crops = len(files) * (OVERSAMPLED_CROPS if oversample else 1)
            classifier, found = _load(with_net_and_weights(source), blob, crops)
        # A mean image that is typed brings its own size.
        preprocessing = typed.over(replace(found, resize=None) if typed.mean_size else found)
        if resize or oversample:
            preprocessing = preprocessing.without("any size")
        is_dense = drawing.is_drawn(classifier.output_shape)
        if is_dense:
            require(
                not (resize or oversample),
                "boxes and masks cover the whole image, so --resize and --oversample do not "
                "apply; --shape sets the input's size",
            )
            preprocessing = drawing.uncropped(preprocessing, classifier.shape)
        else:
            require(
                folder is None and threshold is None, "-o and --threshold are for boxes and masks"
            )
        preprocessing.require_fit(classifier.shape)
        preparation = preprocessing.preparation(classifier.shape, oversample)
        _announce(preprocessing, classifier.shape, oversample)
        show = stack.enter_context(progress_bar("Predicting", len(files)))
        inputs = [path for _, path in files]
        if is_dense:
            known = drawing.class_names(classifier, labels and paths.mapped(labels), found)
            lowest = 0.5 if threshold is None else threshold
            for done, stem in enumerate(drawing.stems(inputs, folder or _FOLDER)):
                output = classifier(preparation.of_file(inputs[done]))
                output = drawing.for_image(output, preparation, inputs[done])
                entries, pictures = drawing.draw(inputs[done], output, lowest, known)
                written = {key: stem + drawing.ENDINGS[key] for key in pictures}
                contents = {written[key]: [body] for key, body in pictures.items()}
                write_into(os.path.dirname(stem), contents, overwrite)
                _print(files[done][0], entries, written, as_json)
                show(done + 1)
            return
        names = list[str]()
        for done, scores in enumerate(predictions(classifier, preparation, inputs)):
            names = names or _names(labels and paths.mapped(labels), found, blob, len(scores))
            print_prediction(files[done][0], scores, names, top_k, as_json)
            show(done + 1)


def _names(file: str | None, found: "Preprocessing", blob: str | None, count: int) -> list[str]:
    from caffelike.data.labels import read_names

    if file:
        return read_names(file, count)
    # The scores of another blob than the last need not be those of the classes.
    is_named = not blob or len(found.labels or ()) == count
    return (found if is_named else replace(found, labels=None)).names(count)


def _load(source: NetSource, blob: str | None, crops: int) -> tuple["Classifier", "Preprocessing"]:
    from caffelike.check.preprocessing import find_deploy
    from caffelike.export.session import accelerate
    from caffelike.forks.ssd.data.label_maps import names_in_net
    from caffelike.formats import binary
    from caffelike.graph.build import build_graph
    from caffelike.graph.fitting import fit_inputs
    from caffelike.net.classifier import Classifier
    from caffelike.net.module import Net
    from caffelike.randomness.generators import Randomness

    if not (file := source.find_weights()):
        raise click.UsageError("give the .caffemodel as --weights")
    device = open_device(source.device)
    definition, given = source.read_tested()[0], source.shapes
    try:
        deploy, found = find_deploy(definition, given, (), [file], source.recording)
    except InputError:  # Where the data is absent, the weights may tell the input's shape.
        fitted = fit_inputs(definition.net, binary.read_model(file), definition.paths)
        definition = definition._replace(fitted=fitted)
        deploy, found = find_deploy(definition, given, (), [file], source.recording)
    deploy.require_size(file)
    if source.recording:
        require(found.is_known, "without --record, --mean, --scale and --resize say what to do")
    net = Net(build_graph(deploy.definition(definition)), Randomness(0), device, file)
    classifier = Classifier(net, blob)
    accelerate(net, crops / max(1, net.graph.inputs[0].shape[0]))
    if names := names_in_net(definition.net.layer, definition.paths):
        found = replace(found, labels=[names.get(at, str(at)) for at in range(max(names) + 1)])
    return classifier, found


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


def print_prediction(
    image: str, scores: "Array", names: Sequence[str], top_k: int, as_json: bool
) -> None:
    if not math.isfinite(scores.sum()):
        glog.warn(f"{image}: the scores are not finite, so their order means nothing")
    best = (-scores).argsort(stable=True)[:top_k].tolist()
    entries = [{"index": at, "label": names[at], "score": float(scores[at])} for at in best]
    _print(image, entries, {}, as_json)


def _print(image: str, entries: list[Any], written: dict[str, str], as_json: bool) -> None:
    if as_json:
        click.echo(json_text({"image": image, "predictions": entries, **written}))
        return
    click.echo(glog.one_line(f"---------- Prediction for {image} ----------"))
    for entry in entries:
        amount = f"{entry['share']:6.1%}" if "share" in entry else f"{entry['score']:.4f}"
        corners = " ".join(str(round(side)) for side in entry.get("box", ()))
        click.echo(glog.one_line(f'{amount} - "{entry["label"]}"{corners and f" at {corners}"}'))
    say_wrote(*written.values())
