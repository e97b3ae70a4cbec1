"""The models that a file, a folder or a snapshot prefix stands for, and their scores."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from tempfile import TemporaryDirectory
from textwrap import shorten

import numpy as np
import torch

from caffelike import glog
from caffelike.check.preprocessing import of_model, tested_layers
from caffelike.data import labels
from caffelike.data.preprocessing import Preprocessing, image_feed, of_layer
from caffelike.errors import InputError, require
from caffelike.experiments.evaluation.dataset import Records, read_in_order
from caffelike.experiments.evaluation.detections import DetectionScorer
from caffelike.experiments.evaluation.evaluation_report import Evaluation
from caffelike.experiments.evaluation.scorer import ClassScorer
from caffelike.experiments.sweep.cell import RERUN_STEM, SWEEP_STEM
from caffelike.files import write_whole
from caffelike.forks.ssd.solver import evaluation_steps
from caffelike.formats import binary
from caffelike.formats.metadata import read_metadata
from caffelike.formats.schema import SolverParameter, copy_of
from caffelike.graph.build import build_graph
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph
from caffelike.net.module import Net
from caffelike.net_source import NetSource
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness

# As many as `caffe test` runs by default.
_CAFFES_BATCHES = 50
_MODEL = r"\.caffemodel(\.h5)?"


def evaluate(
    source: NetSource,
    device: torch.device,
    *,
    data: str | None,
    names_file: str | None,
    blob: str | None,
    test_net: int | None,
    ap_version: str | None,
    records: int | None,
    batch_size: int | None,
    seed: int,
) -> tuple[Evaluation, list[str]]:
    """Also return the files that do not load. A killed run may have left one among sound ones."""
    paths = source.paths
    files = [file for written in source.weights for file in _find_models(paths.output(written))]
    model = source.model or (None if source.solver else files[0])
    require(
        data or not (model and binary.is_model(paths.mapped(model))),
        f"{model} names only its training data; give --model, --solver or --source",
    )
    definition, owner = replace(source, model=model).read_tested(test_net or 0)
    files = list(
        dict.fromkeys(files or _snapshots_of_solver(owner.snapshot_prefix if owner else ""))
    )
    names_file = names_file and paths.mapped(names_file)
    sources = labels.sources_of(definition.net.layer, definition.paths)
    read_in_order(definition, data, batch_size, records)
    sources += labels.sources_of(definition.net.layer, definition.paths)
    solver = owner.solver if owner else SolverParameter()
    batches = (solver.test_iter[test_net or 0] if solver.test_iter else 0) or _CAFFES_BATCHES

    # A lone model is loaded in place of the fillers' draws, which take longer than it does.
    lone = files[0] if len(files) == 1 else None

    def make_scorer(tested: NetDefinition) -> ClassScorer | DetectionScorer:
        net = Net(build_graph(tested), Randomness(seed), device, lone)
        counted = Records(net.graph, records, batches)
        if heads := [x for x in evaluation_steps(net.graph) if blob in (None, x.spec.bottom[0])]:
            return DetectionScorer(net, counted, heads[-1], ap_version or solver.ap_version)
        require(not ap_version, "--ap-version is for a net with a DetectionEvaluate")
        return ClassScorer(net, counted, blob)

    unread, report, applied = [], Evaluation(), None
    for number, file in enumerate(files, 1):
        record, title = _record_for(file, definition), f"Scoring {number} of {len(files)}"
        if (entries := record.entries(record.shape or ())) != applied:
            with _as_trained(definition, record, file) as net:
                scorer, applied = make_scorer(net), entries
            _compare_sizes(scorer.net.graph, record, file)
            # A model that lacks a layer must not get it from the one before.
            filled = deepcopy(scorer.net.state_dict()) if not lone else {}
        else:
            scorer.net.load_state_dict(filled)
            scorer.rewind()
        try:
            if not lone:
                scorer.net.load_weights(file)
        except InputError as error:
            if not report.models and file == files[-1]:
                raise
            glog.warn(str(error))
            unread.append(file)
            continue
        if isinstance(scorer, DetectionScorer):
            report.add(file, scorer, scorer.names(names_file), scorer.score(title))
        elif names_file:
            names = labels.read_names(names_file, scorer.classes)
            report.add(file, scorer, names, scorer.score(title, ()))
        else:
            names, numbers = _classes(file, record.labels, sources, scorer)
            report.add(file, scorer, names, scorer.score(title, numbers))
    return report, unread


def _find_models(path: str) -> list[str]:
    if os.path.exists(path) and not os.path.isdir(path):
        return [path]
    found = _snapshots(path.removesuffix("_").removesuffix("_iter"))
    found = found or _matching(os.path.join(glob.escape(path), "**", "*"), _MODEL)
    require(found, f"--weights: {path} is not a model, a folder of models or a snapshot prefix")
    return found


def _snapshots_of_solver(prefix: str) -> list[str]:
    folder, stem = os.path.split(prefix)
    found = _snapshots(prefix)
    if not found and stem == RERUN_STEM:  # A sweep's cell that nobody has rerun.
        found = _snapshots(os.path.join(folder, SWEEP_STEM))
    require(found, f"there is no {prefix}_iter_N.caffemodel; give --weights")
    return found


def _snapshots(prefix: str) -> list[str]:
    return _matching(f"{glob.escape(prefix)}_iter_*", rf"_iter_\d+{_MODEL}")


def _matching(pattern: str, ending: str) -> list[str]:
    """In the order of their iterations."""
    files = [file for file in glob.glob(pattern, recursive=True) if re.search(f"{ending}$", file)]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(20), file))


def _record_for(file: str, definition: NetDefinition) -> Preprocessing:
    with suppress(InputError), glog.collected_warnings():  # Loading the weights reports these.
        if read_metadata(file):
            record = of_model(file, tested_layers(definition), Paths())[0]
            # What a script did says nothing about the data that the model was trained on.
            return Preprocessing(labels=record.labels) if record.interpolation else record
    return Preprocessing()


@contextmanager
def _as_trained(
    definition: NetDefinition, record: Preprocessing, file: str
) -> Iterator[NetDefinition]:
    """The net, with the mean and scale of `record` in its data layer."""
    definition = definition._replace(net=copy_of(definition.net))
    feed = image_feed(tested_layers(definition))
    with TemporaryDirectory(prefix="caffelike-") as folder:
        if feed and record.shape and isinstance(record.mean, np.ndarray):
            found, param = of_layer(feed, (), definition.paths), feed.transform_param
            is_same = np.array_equal(found.mean, record.mean)  # type: ignore[arg-type]
            is_same = is_same and np.allclose(found.factor, record.factor, 1e-7, 0)
            # A net that does not crop needs a mean image of its own size.
            is_usable = found.crops or not (record.crops and record.mean_size)
            if found.is_known and is_usable and not is_same:
                glog.warn(
                    f"{file} was trained with another mean or scale than {feed.name!r} has, and "
                    "is scored with its own; `caffelike test` runs the net as it is written"
                )
                param.ClearField("mean_file")
                param.scale = record.scale
                param.mean_value[:] = [] if record.mean_size else record.mean.ravel().tolist()
                if record.mean_size:
                    param.mean_file = os.path.join(folder, "mean.binaryproto")
                    write_whole({param.mean_file: binary.blob_chunks(record.mean[None])})
        yield definition


def _compare_sizes(graph: Graph, record: Preprocessing, file: str) -> None:
    feed = image_feed(step.spec for step in graph.steps)
    if feed and record.shape and not record.lacks_size:
        shape = next(step.tops[0].shape[1:] for step in graph.steps if step.spec is feed)
        size = of_layer(feed, (), graph.definition.paths).size_for(shape)
        if size != record.size_for(record.shape):
            trained = record.describe(record.shape)
            glog.warn(f"The data has another size than {file} was trained on, which took {trained}")


def _classes(
    file: str,
    trained: Sequence[str] | None,
    sources: Sequence[tuple[str, str]],
    scorer: ClassScorer,
) -> tuple[list[str], list[int]]:
    """The classes' names, and the model's number for each label, if any of those has moved."""
    graph = scorer.net.graph
    specs = [step.spec for step in graph.steps]
    feed = image_feed(specs)
    if not (trained and feed and scorer.label_blob in feed.top):  # It may be another task's.
        labels.require_agreement(sources)
        task = labels.names_beside(path for path, top in sources if top == scorer.label_blob)
        return Preprocessing(labels=task).names(scorer.classes), []
    task = labels.names_beside(
        path for path, _ in labels.sources_of([feed], graph.definition.paths)
    )
    moved = labels.renumbered(trained, task)
    numbers = [moved.get(label, label) for label in range(len(task))]
    if new := [name for name in task if name not in trained]:
        untrained = f"{file} was not trained on the data's class {new[0]!r}"
        require(
            not moved,
            f"{untrained}, and numbers the others in another way; score it on data of its own "
            f"classes: {shorten(', '.join(trained), 200)}",
        )
        glog.warn(f"{untrained}, which counts as the model's class of that number")
    return Preprocessing(labels=trained).names(scorer.classes), numbers if moved else []
