"""The models that a file, a folder or a snapshot prefix stands for, and their scores."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import deepcopy
from tempfile import TemporaryDirectory
from textwrap import shorten

import numpy as np

from caffelike import glog
from caffelike.check.preprocessing import of_model, tested_layers
from caffelike.data import labels
from caffelike.data.preprocessing import Preprocessing, image_feed, of_layer
from caffelike.errors import InputError, require
from caffelike.experiments.evaluation.detections import DetectionScorer
from caffelike.experiments.evaluation.evaluation_report import Evaluation
from caffelike.experiments.evaluation.scorer import Scorer
from caffelike.experiments.sweep.cell import RERUN_STEM, SWEEP_STEM
from caffelike.files import write_whole
from caffelike.formats import binary
from caffelike.formats.metadata import read_metadata
from caffelike.formats.schema import copy_of
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph
from caffelike.paths import Paths

_MODEL = r"\.caffemodel(\.h5)?"


def find_models(written: str, paths: Paths) -> list[str]:
    """In the order of their iterations."""
    path = paths.output(written)
    if os.path.exists(path) and not os.path.isdir(path):
        return [path]
    stem = path.removesuffix("_").removesuffix("_iter")
    found = snapshots_of(stem)
    if not found and os.path.isdir(path):
        inside = glob.glob(os.path.join(glob.escape(path), "**", "*"), recursive=True)
        found = _in_order([file for file in inside if re.search(f"{_MODEL}$", file)])
    require(found, f"--weights: {path} is not a model, a folder of models or a snapshot prefix")
    return found


def snapshots_of_solver(prefix: str) -> list[str]:
    """A sweep's cell that nobody has rerun has those of the sweep."""
    folder, stem = os.path.split(prefix)
    found = snapshots_of(prefix)
    return found if found or stem != RERUN_STEM else snapshots_of(os.path.join(folder, SWEEP_STEM))


def snapshots_of(prefix: str) -> list[str]:
    files = glob.glob(f"{glob.escape(prefix)}_iter_*")
    return _in_order([file for file in files if re.search(rf"_iter_\d+{_MODEL}$", file)])


def score_models(
    files: Sequence[str],
    definition: NetDefinition,
    make_scorer: Callable[[NetDefinition], Scorer | DetectionScorer],
    sources: Sequence[tuple[str, str]],
    names_file: str | None,
    progress: Callable[[int], AbstractContextManager[Callable[[int], None]]],
) -> tuple[Evaluation, list[str]]:
    """Also return the files that do not load. A killed run may have left one among sound ones."""
    unread, report, applied = [], None, None
    with ExitStack() as stack:
        for at, file in enumerate(files):
            record = _record_for(file, definition)
            if (entries := record.entries(record.shape or ())) != applied:
                with _as_trained(definition, record, file) as net:
                    scorer, applied = make_scorer(net), entries
                _compare_sizes(scorer.net.graph, record, file)
                # A model that lacks a layer must not get it from the one before.
                filled = deepcopy(scorer.net.state_dict()) if len(files) > 1 else {}
            else:
                scorer.net.load_state_dict(filled)
                scorer.rewind()
            if report is None:
                report = Evaluation(scorer.records, scorer.blob)
                show = stack.enter_context(progress(len(files) * scorer.batches))
            try:
                scorer.net.load_weights(file)
            except InputError as error:
                if not report.models and file == files[-1]:
                    raise
                glog.warn(str(error))
                unread.append(file)
                continue
            numbers: list[int] = []
            if isinstance(scorer, DetectionScorer):
                names = scorer.names(names_file)
            elif names_file:
                names = labels.read_names(names_file, scorer.classes)
            else:
                names, numbers = _classes(file, record.labels, sources, scorer)
            report.add(file, scorer.score(show, at * scorer.batches, numbers), names)
    assert report
    return report, unread


def _record_for(file: str, definition: NetDefinition) -> Preprocessing:
    with suppress(InputError), glog.collected_warnings():  # Loading the weights reports these.
        if read_metadata(file):
            return of_model(file, tested_layers(definition), Paths())[0]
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
            is_same = is_same and np.float32(found.scale or 0) == np.float32(record.scale or 0)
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
    file: str, trained: Sequence[str] | None, sources: Sequence[tuple[str, str]], scorer: Scorer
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


def _in_order(files: list[str]) -> list[str]:
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(20), file))
