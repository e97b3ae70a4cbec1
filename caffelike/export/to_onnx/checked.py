"""Writing an ONNX model that appears only once it has passed its checks."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from tempfile import gettempdir

import cv2
import onnx
import onnxruntime
import torch
from torch import Tensor

from caffelike import glog, strings
from caffelike.errors import CaffelikeError, InputError, MachineError, require
from caffelike.export.agreement import TOLERANCE, Agreement, check, error_of
from caffelike.export.axes import Axes
from caffelike.export.plan import Absorbs, Operation, Plan, is_affine_part
from caffelike.export.project import Project
from caffelike.export.samples import Sample, randomise_weights, recorded_samples, samples
from caffelike.export.to_onnx.model import Model
from caffelike.export.to_onnx.runtime import open_session
from caffelike.files import draft_for, is_plain, link_target, write_whole
from caffelike.formats.blobs import Array
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Value
from caffelike.layers.base import Layer
from caffelike.layers.convolution import Filtering
from caffelike.layers.dense import InnerProduct, Scale

_OLDEST_OPSET = 11


@dataclass(frozen=True)
class Settings:
    opset: int = 13
    batch: int | None = None
    free_size: bool = False
    without_nms: bool = False
    fold_batch_norm: bool = False
    whole_sequences: bool = False
    external_data: bool = False
    random_weights: bool = False
    tolerance: float = TOLERANCE


def plan_for(project: Project, settings: Settings) -> Plan:
    """Refuses what cannot be exported, before any weights are read."""
    if not _can_check(settings.opset):
        newest = next(filter(_can_check, range(onnx.defs.onnx_opset_version(), 0, -1)))
        raise InputError(f"--opset must be from {_OLDEST_OPSET} to {newest}")
    plan = project.plan(absorber(folds=settings.fold_batch_norm))
    if lacking := [s for s in plan.steps if not (s.layer.onnx or kind_of(s.spec).is_plugin)]:
        first, *others = dict.fromkeys(repr(type(step.layer).__name__) for step in lacking)
        also = f"; nor has {', '.join(others)}" if others else ""
        spec = next(x for x in project.deploy.net.layer if x.name == lacking[0].name)
        remedy = (
            f"; --outputs {','.join(spec.bottom)} ends the net before it" if spec.bottom else ""
        )
        raise InputError(f"{lacking[0].place}: type {first} has no ONNX form{also}{remedy}")
    return plan


def _can_check(opset: int) -> bool:
    """onnxruntime lags behind onnx, and tells its newest opset only by refusing later ones."""
    if _OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        model = onnx.parser.parse_model(
            f'<ir_version: 7, opset_import: ["": {opset}]> g (float x) => (float y) {{y = Abs(x)}}'
        )
        model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
        with suppress(Exception):  # Their errors have no base class but this.
            return bool(open_session(model.SerializeToString(), threads=1))
    return False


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
    inputs += (recorded := recorded_samples(project, axes))
    if settings.random_weights:
        randomise_weights(axes, inputs[0])
    model = Model(axes, settings.opset, whole_sequences=settings.whole_sequences)
    require(
        not settings.without_nms or model.candidates.keys() & plan.outputs.values(),
        f"{plan.graph.source}: --without-nms needs a net that ends in SSD's or YOLO's detections",
    )
    external = settings.external_data or model.is_too_large
    name = os.path.basename(path) if external else "draft.onnx"
    require(strings.is_utf8(name), f"{path}: a model with external data needs a name in UTF-8")
    try:
        folder = os.path.dirname(os.path.abspath(link_target(path)))
        is_usable = is_plain(path) and strings.is_utf8(folder)  # onnx opens no other paths.
        with draft_for(os.path.join(folder if is_usable else gettempdir(), name)) as drafts:
            os.mkdir(drafts, 0o700)
            draft = os.path.join(drafts, name)
            runner = _Runner(model, draft, project.expected.entries, external)
            agreement = check(project.net, plan, runner, inputs, settings.tolerance)
            if settings.without_nms:
                del runner  # Its session may have mapped the draft's weights.
                model.leave_out_suppression()
                runner = _Runner(model, draft, project.expected.entries, external)
            write_whole(model.files(path, project.expected.entries, external), overwrite=overwrite)
            # OpenCV 4 reads the Caffe files themselves.
            if cv2.getVersionMajor() >= 5 and settings.tolerance < math.inf:
                runner.try_opencv(inputs, settings.tolerance)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror}") from None
    if external:
        glog.note(f"The weights are in {path}.data, which must stay beside the model")
    return replace(agreement, recorded=len(recorded))


def _free_axes(plan: Plan, settings: Settings) -> Axes:
    axes = Axes(plan, free_batch=not settings.batch)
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
    """Saves a model, and runs the file."""

    def __init__(self, model: Model, path: str, record: Mapping[str, str], external: bool) -> None:
        for name, chunks in model.files(path, record, external).items():
            with open(name, "wb") as file:
                file.writelines(chunks)
        with _refusals("onnx.checker"):
            onnx.checker.check_model(path, full_check=True)
        self._model, self._path = model, path
        self._session = self._open(path)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._results: dict[int, list[Tensor]] = {}

    def _open(self, path: str) -> onnxruntime.InferenceSession:
        with _refusals("onnxruntime"):
            return open_session(path, threads=torch.get_num_threads())

    def _run(
        self, session: onnxruntime.InferenceSession, names: list[str], sample: Sample
    ) -> list[Tensor]:
        with _refusals("onnxruntime"):
            return list(map(torch.from_numpy, session.run(names, self._feed(sample))))

    def _feed(self, sample: Sample) -> dict[str, Array]:
        return {self._model.tensors[value]: tensor.numpy() for value, tensor in sample.items()}

    def outputs(self, sample: Sample) -> Sequence[Tensor]:
        if id(sample) not in self._results:
            self._results[id(sample)] = self._run(self._session, self._outputs, sample)
        return self._results[id(sample)]

    def try_opencv(self, inputs: Sequence[Sample], tolerance: float) -> None:
        """The file is right by now, so a difference is OpenCV's, and gets only a warning."""
        expected = list(map(self.outputs, inputs))
        del self._session  # OpenCV makes its own copies of the weights.
        opencv, errors = f"OpenCV {cv2.__version__}", [0.0]
        level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        try:
            net = cv2.dnn.readNetFromONNX(self._path)
            for sample, outputs in zip(inputs, expected, strict=True):
                for name, array in self._feed(sample).items():
                    net.setInput(array, name)
                found = map(torch.from_numpy, net.forward(self._outputs))
                errors += map(error_of, found, outputs)
        except cv2.error as error:
            reason = " ".join(error.err.replace(">", " ").split())
            glog.warn(f"{opencv} cannot run this file: {reason}")
        finally:
            cv2.utils.logging.setLogLevel(level)
        if max(errors) > tolerance:
            glog.warn(f"{opencv} differs from onnxruntime on this file, by {max(errors):.2g}")

    def values(self, sample: Sample) -> Mapping[Value, Tensor]:
        """From a copy of the model in which every blob is an output."""
        names = list(dict.fromkeys(self._model.inner.values()))
        opened = onnx.load(self._path, "protobuf", load_external_data=False)
        del opened.graph.output[:]
        opened.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        onnx.save(opened, path := self._path + ".opened", "protobuf")
        found = dict(zip(names, self._run(self._open(path), names, sample), strict=True))
        return {value: found[name] for value, name in self._model.inner.items()}
