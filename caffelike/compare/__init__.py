"""Holding a hand port or an ONNX file against the Caffe net that it was made from."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.api import FilePath
from caffelike.compare.forward import CAFFEMODELS, Comparer, Settings
from caffelike.compare.inputs import Preparation
from caffelike.compare.report import Comparison, Difference
from caffelike.compare.torch_port import TorchPort
from caffelike.compare.training import TrainedProject, TrainingComparer
from caffelike.compat.interpreters import choosing
from caffelike.data.preprocessing import read_mean
from caffelike.data.recording import Recording, read_recording
from caffelike.errors import require
from caffelike.export.agreement import TOLERANCE
from caffelike.export.project import Project, Request, quietly
from caffelike.formats.recognition import choosing_dialect
from caffelike.net_source import Shapes, load_plugin, search_first, shapes_by_name
from caffelike.paths import Paths
from caffelike.runtime import true_float32

__all__ = ["Comparison", "Difference", "compare"]


def compare(
    port: nn.Module | FilePath,
    *,
    model: FilePath | None = None,
    solver: FilePath | None = None,
    weights: FilePath | Sequence[FilePath] = (),
    record: FilePath | Recording | None = None,
    state: Mapping[str, Tensor] | FilePath | None = None,
    own_weights: bool = False,
    loss: Callable[..., Tensor] | None = None,
    optimizer: Callable[..., Any] | None = None,
    save: FilePath | None = None,
    overwrite: bool = False,
    rgb: bool = False,
    mean: Any = None,
    scale: Any = None,
    tolerance: float = TOLERANCE,
    allow: Sequence[str] = (),
    shape: Shapes | None = None,
    outputs: Sequence[str] = (),
    level: int | None = None,
    stages: Iterable[str] = (),
    path_map: Mapping[str, str] | Paths | None = None,
    dialect: str | None = None,
    plugin: FilePath | Sequence[FilePath] = (),
    python_path: FilePath | Sequence[FilePath] = (),
    python: int | str | None = None,
) -> Comparison:
    """Compare a module or an ONNX file with Caffe's net, as `caffelike compare` does.

    The module is left as it was, and so is torch's random state.
    """
    files, target = _listed(weights), save and os.fspath(save)
    require(not (model and solver), "give a model or a solver, not both")
    require(model or solver or files, "give a model, a solver or weights")
    is_module = isinstance(port, nn.Module)
    require(solver or not (loss or optimizer), "a loss and an optimizer need a solver")
    require(
        is_module or not (loss or optimizer or state),
        "an ONNX file takes no loss, optimizer or state",
    )
    takes_back = bool(target and target.endswith(CAFFEMODELS))
    own_weights = own_weights or takes_back or state is not None or not is_module
    if takes_back:
        require(
            not files or not (model or solver),
            f"{target} would get the port's weights, so give no others",
        )
    elif target:
        require(target.endswith((".pt", ".pth")), f"{target} must end in .pt, .pth or .caffemodel")
        require(
            files and not own_weights,
            f"{target} would get Caffe's weights, so give those, to a module without a state",
        )
    if record is not None and not isinstance(record, Recording):
        record = read_recording(os.fspath(record), _listed(model or ()) + files)
    request = Request(
        None if solver else os.fspath(model or files[0]),
        os.fspath(solver) if solver else None,
        path_map if isinstance(path_map, Paths) else Paths(path_map or {}),
        list(stages),
        level,
        shapes_by_name(shape),
        outputs,
        weights=files,
        recording=record,
    )
    preparation = Preparation(rgb, _values(mean), _values(scale))
    require(preparation.scale is None or preparation.scale.all(), "the scale must not be 0")
    settings = Settings(
        [] if takes_back else files,
        own_weights,
        loss,
        optimizer,
        preparation,
        tolerance,
        target or None,
        overwrite,
        [allow] if isinstance(allow, str) else allow,
    )
    trains = bool(solver) and is_module
    search_first(_listed(python_path))
    for name in _listed(plugin):
        load_plugin(name)
    with choosing_dialect(dialect), ExitStack() as stack:
        if python:
            stack.enter_context(choosing(str(python)))
        with quietly():
            project = (TrainedProject if trains else Project)(request)
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(true_float32())
        if not isinstance(port, nn.Module):
            from caffelike.compare.onnx_port import OnnxPort  # onnxruntime takes a while to import.

            return Comparer(project, OnnxPort(os.fspath(port)), settings).run()
        wrapped = TorchPort(port)
        with wrapped.borrowed():
            wrapped.module.eval()
            if state is not None:
                wrapped.load(state)
            return (TrainingComparer if trains else Comparer)(project, wrapped, settings).run()


def _listed(given: FilePath | Sequence[FilePath]) -> list[str]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(path) for path in paths]


def _values(given: Any) -> Tensor | None:
    if isinstance(given, str | os.PathLike):
        given = read_mean(os.fspath(given)).copy()
    return None if given is None else torch.atleast_1d(torch.as_tensor(given, dtype=torch.float32))
