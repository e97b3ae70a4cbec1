"""Writing an ONNX model that appears only once it has passed its checks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import gettempdir

import onnx
import onnxruntime
import torch
from torch import Tensor

from caffelike import glog, strings
from caffelike.errors import CaffelikeError, InputError, MachineError, require
from caffelike.export.agreement import TOLERANCE, Agreement, check
from caffelike.export.axes import Axes
from caffelike.export.plan import Absorbs, Operation, Plan, is_affine_part
from caffelike.export.project import Project
from caffelike.export.samples import Sample, randomise_weights, samples
from caffelike.export.to_onnx.model import Model
from caffelike.export.to_onnx.runtime import open_session
from caffelike.files import draft_for, is_plain, link_target, write_whole
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Value
from caffelike.layers.base import Layer
from caffelike.layers.convolution import Filtering
from caffelike.layers.dense import InnerProduct, Scale


@dataclass(frozen=True)
class Settings:
    opset: int = 13
    free_size: bool = False
    fold_batch_norm: bool = False
    whole_sequences: bool = False
    external_data: bool = False
    random_weights: bool = False
    tolerance: float = TOLERANCE


def plan_for(project: Project, settings: Settings) -> Plan:
    """Refuses what cannot be exported, before any weights are read."""
    newest = onnx.defs.onnx_opset_version()
    require(13 <= settings.opset <= newest, f"--opset must be from 13 to {newest}")
    plan = project.plan(absorber(folds=settings.fold_batch_norm))
    if lacking := [s for s in plan.steps if not (s.layer.onnx or kind_of(s.spec).is_plugin)]:
        first, *others = dict.fromkeys(repr(type(step.layer).__name__) for step in lacking)
        also = f"; nor has {', '.join(others)}" if others else ""
        raise InputError(f"{lacking[0].place}: type {first} has no ONNX form{also}")
    return plan


def absorber(*, folds: bool) -> Absorbs:
    """With `folds`, BatchNorm and Scale become part of the weights before them."""
    return lambda operation, step: (
        (folds and _folds_into(operation, step.layer)) or is_affine_part(operation, step)
    )


def _folds_into(operation: Operation, layer: Layer) -> bool:
    """Whether `layer` is a fixed map of each channel that the operation's weights can take in."""
    first, shape = operation.step.layer, operation.tops[0].shape
    return (
        isinstance(first, Filtering | InnerProduct)
        and first.param.axis % len(operation.bottoms[0].shape) == 1
        and (
            (isinstance(layer, Scale) and layer.scales_channels(shape))
            or (layer.has_statistics and not layer.in_train_phase)
        )
    )


@torch.no_grad()
def write_onnx(
    project: Project, plan: Plan, path: str, settings: Settings, *, overwrite: bool = False
) -> Agreement:
    axes = _free_axes(plan, settings)
    inputs = samples(axes, project.pixel_inputs, unbroken=settings.whole_sequences)
    if settings.random_weights:
        randomise_weights(axes, inputs[0])
    model = Model(axes, settings.opset, whole_sequences=settings.whole_sequences)
    external = settings.external_data or model.is_too_large
    name = os.path.basename(path) if external else "draft.onnx"
    require(strings.is_utf8(name), f"{path}: a model with external data needs a name in UTF-8")
    try:
        folder = os.path.dirname(os.path.abspath(link_target(path)))
        is_usable = is_plain(path) and strings.is_utf8(folder)  # onnx opens no other paths.
        with draft_for(os.path.join(folder if is_usable else gettempdir(), name)) as drafts:
            os.mkdir(drafts, 0o700)
            draft = os.path.join(drafts, name)
            model.save(draft, project.expected.entries, external=external)
            with _refusals("onnx.checker"):
                onnx.checker.check_model(draft, full_check=True)
            agreement = check(project.net, plan, _Runner(model, draft), inputs, settings.tolerance)
            suffixes = [".data", ""] if external else [""]
            write_whole({path + end: _chunks(draft + end) for end in suffixes}, overwrite=overwrite)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror}") from None
    if external:
        glog.note(f"The weights are in {path}.data, which must stay beside the model")
    return agreement


def _chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(1 << 24):
            yield chunk


def _free_axes(plan: Plan, settings: Settings) -> Axes:
    axes = Axes(plan)
    if axes.batch_error:
        glog.warn(f"The batch size stays fixed, since no other fits: {axes.batch_error}")
    if settings.free_size:
        axes.free_image_size()
    if settings.whole_sequences:
        axes.free_time()
    for step in plan.steps:
        if step.layer.carries_state:
            glog.warn(
                f"{step.place}: in ONNX the state starts at zero on every call; "
                "with expose_hidden it is an input and an output"
            )
    return axes


@contextmanager
def _refusals(checker: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Their errors have no base class but this.
        raise CaffelikeError(
            f"{checker} refuses the model, so nothing is written: {error}"
        ) from None


class _Runner:
    def __init__(self, model: Model, path: str) -> None:
        self._model, self._path = model, path
        self._session = self._open(path)

    def _open(self, path: str) -> onnxruntime.InferenceSession:
        with _refusals("onnxruntime"):
            return open_session(path, threads=torch.get_num_threads())

    def _run(
        self, session: onnxruntime.InferenceSession, names: list[str], sample: Sample
    ) -> list[Tensor]:
        feed = {self._model.tensors[value]: tensor.numpy() for value, tensor in sample.items()}
        with _refusals("onnxruntime"):
            return list(map(torch.from_numpy, session.run(names, feed)))

    def outputs(self, sample: Sample) -> Sequence[Tensor]:
        return self._run(self._session, list(self._model.outputs), sample)

    def values(self, sample: Sample) -> Mapping[Value, Tensor]:
        """From a copy of the model in which every blob is an output."""
        names = list(dict.fromkeys(self._model.inner.values()))
        opened = onnx.load(self._path, "protobuf", load_external_data=False)
        del opened.graph.output[:]
        opened.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        onnx.save(opened, path := self._path + ".opened", "protobuf")
        found = dict(zip(names, self._run(self._open(path), names, sample), strict=True))
        return {value: found[name] for value, name in self._model.inner.items()}
