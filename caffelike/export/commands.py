"""Export and port, from the files that a user names to the files that they get."""

from dataclasses import replace

import torch

from caffelike import glog
from caffelike.errors import InputError, error_context, require
from caffelike.export.agreement import (
    TOLERANCE,
    Agreement,
    error_of,
    forget_state,
    require_dependence,
)
from caffelike.export.axes import Axes
from caffelike.export.port.checked import require_room, translate, write_port
from caffelike.export.port.state import load_state
from caffelike.export.project import Project, Request, quietly
from caffelike.export.samples import recorded_samples
from caffelike.export.to_onnx.checked import Settings, plan_for, write_onnx
from caffelike.files import write_whole
from caffelike.formats import binary, named, prototxt
from caffelike.formats.metadata import as_comments, read_metadata, with_metadata
from caffelike.graph.dialects import spell_out_for_models
from caffelike.graph.model import Step
from caffelike.net import checkpoints, weights

WEIGHTS_ENDINGS = (".caffemodel", ".h5", *named.ENDINGS)
ENDINGS = ".onnx, .prototxt, .caffemodel, .h5, .npz or .safetensors"
TEXT_ENDINGS = (".prototxt", ".pbtxt")
# The script may have run on a GPU.
_DEVICES_TOLERANCE = 1e-3


def export(request: Request, path: str, settings: Settings, overwrite: bool) -> Agreement | None:
    """The ending of `path` chooses the format. Only ONNX has settings and a check."""
    if path.lower().endswith(".onnx"):
        return _export_onnx(request, path, settings, overwrite)
    if path.lower().endswith(TEXT_ENDINGS):
        _export_prototxt(request, path, overwrite)
    elif path.lower().endswith(WEIGHTS_ENDINGS):
        _export_weights(request, path, overwrite)
    else:
        raise InputError(f"{path} must end in {ENDINGS}")
    return None


def _export_onnx(request: Request, path: str, settings: Settings, overwrite: bool) -> Agreement:
    with quietly():
        project = Project(request)
        if settings.batch:
            project.require_size()
            axes = Axes(plan_for(project, settings))
            with error_context(f"--batch {settings.batch}"):
                project.reshape(axes.inputs_for(settings.batch))
        is_free = "any size" in project.expected.preprocessing.options
        if is_free or any(fit.takes_any_size for fit in project.deploy.guessed.values()):
            settings = replace(settings, free_size=True)
        else:
            project.require_size()
        plan = plan_for(project, settings)
        project.build(fills=settings.random_weights or request.keep_fillers)
        if not settings.random_weights:
            _require_weights(project, request, "; --random-weights exports the architecture alone")
            require_dependence(project, settings.tolerance)
    agreement = write_onnx(project, plan, path, settings, overwrite=overwrite)
    project.expected.report()
    return agreement


def _export_prototxt(request: Request, path: str, overwrite: bool) -> None:
    """Of the models, only the dialect is read."""
    with quietly():
        project = Project(request)
        project.require_size()
        spell_out_for_models(project.graph, map(request.paths.mapped, request.weights))
        text = prototxt.render(project.deploy.net) + as_comments(project.expected.entries)
    write_whole({path: [text.encode()]}, overwrite=overwrite)
    project.expected.report()


def _export_weights(request: Request, path: str, overwrite: bool) -> None:
    """From a solver, it has the train net's layers, as a snapshot does."""
    if source := _copied_file(request, path):
        chunks = with_metadata(binary.repack(source, path), read_metadata(source), path)
        write_whole({path: chunks}, overwrite=overwrite)
        return
    with quietly():
        project = Project(request)
        if path.lower().endswith(".caffemodel"):  # The other formats hold no shape of an input.
            project.require_size()
        project.build(with_phases=True)
        _require_weights(project, request)
    chunks = weights.file_chunks(project.graphs[0], path)
    # Without its layers' definitions, a model cannot show which net has the transform in it.
    if path.lower().endswith(".caffemodel") or not project.pixel_inputs:
        chunks = with_metadata(chunks, project.expected.entries, path)
    write_whole({path: chunks}, overwrite=overwrite)
    project.expected.report()


def _copied_file(request: Request, path: str) -> str | None:
    """Arrays are copied as they are, so their layers may be of any type, or have no definition."""
    if not request.model or request.outputs or request.recording or len(request.weights) != 1:
        return None
    with error_context("weights"):
        source = request.paths.find(request.weights[0])
        kind = binary.format_of(source)
    if source != request.paths.mapped(request.model) or kind == "torch":
        return None
    return source if kind != "protobuf" or path.lower().endswith(named.ENDINGS) else None


def port(
    request: Request, folder: str, tolerance: float = TOLERANCE, classes: int | None = None
) -> Agreement:
    """Without a model, it takes the weights that the solver starts from, or the fillers'."""
    require_room(folder)
    with quietly():
        project = Project(request)
        project.require_size()
        project.build(with_phases=True)
        if not request.weights and project.solver:  # Its weights may leave layers out.
            request = replace(request, weights=project.solver.weight_files(), keep_fillers=True)
        lacking = _require_weights(project, request) if request.weights else project.lacking(set())
        agreement = write_port(
            project, folder, is_trained=not lacking, tolerance=tolerance, classes=classes
        )
    project.expected.report()
    return agreement


def _require_weights(project: Project, request: Request, remedy: str = "") -> str:
    """Return the names of the layers that keep their fillers' values."""
    lacking = project.lacking({step for file in request.weights for step in _load(project, file)})
    if lacking and not request.keep_fillers:
        require(request.weights, f"{project.graph.source}: give --weights or --snapshot{remedy}")
        raise InputError(
            f"{request.weights[-1]} has no weights for these layers: {lacking}; "
            "with --keep-fillers they keep their fillers' values, as in Caffe"
        )
    if lacking:
        glog.warn(f"No weights were loaded for these layers: {lacking}")
    if project.recording:
        _compare_with_script(project)
    return lacking


@torch.no_grad()
def _compare_with_script(project: Project) -> None:
    """Other weights are no error, since a fine-tuned model takes the same preprocessing."""
    assert project.recording
    plan, first = project.plan(), project.recording.passes[0]
    for sample in recorded_samples(project, Axes(plan))[:1]:
        names = [name for name in first.outputs if name in plan.outputs]
        forget_state(project.net)
        found = project.net.run({value.name: x for value, x in sample.items()}, names)
        for name in names if sample[plan.inputs[0]].shape == first.batch.shape else ():
            error = error_of(found[name], torch.tensor(first.outputs[name]))
            if error > _DEVICES_TOLERANCE:
                glog.warn(
                    f"{name!r} differs by {error:.2g} from what the script got. The script had "
                    f"{' and '.join(project.recording.files)}, and may have changed the weights"
                )


def _load(project: Project, file: str) -> set[Step]:
    with error_context("weights"):
        path = project.request.paths.find(file)
    with error_context(path):
        is_state = binary.format_of(path) in weights.STATE_DICT_FORMATS
        state = checkpoints.read_state_dict(path) if is_state else {}
    if state and checkpoints.is_ports(state):
        if not (project.expected.is_known or project.pixel_inputs or project.solver):
            glog.warn(
                f"{path}: a state_dict records no preprocessing. To keep the port's, give the same "
                "--record, or the caffemodel that it was made from as --model"
            )
        return load_state(translate(project), state, path)
    return weights.load(project.graphs, [path], warns=False)
