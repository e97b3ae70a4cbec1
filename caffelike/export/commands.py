"""Export and port, from the files that a user names to the files that they get."""

from collections.abc import Sequence

from caffelike import glog
from caffelike.errors import blame, require
from caffelike.export.agreement import TOLERANCE, Agreement
from caffelike.export.port.checked import require_room, translate, write_port
from caffelike.export.port.state import load_state
from caffelike.export.project import Project, Request, quietly
from caffelike.export.to_onnx.checked import Settings, plan_for, write_onnx
from caffelike.files import write_whole
from caffelike.formats import prototxt
from caffelike.graph.model import Step
from caffelike.net import weights

_STATE_DICTS = (".pt", ".pth")


def export_onnx(
    request: Request, files: Sequence[str], path: str, settings: Settings, overwrite: bool = False
) -> Agreement:
    with quietly():
        project = Project(request)
        plan = plan_for(project, settings)
        project.build()
        if not settings.random_weights:
            _require_weights(project, files, "; --random-weights exports the architecture alone")
    return write_onnx(project, plan, path, settings, overwrite=overwrite)


def export_prototxt(request: Request, path: str, overwrite: bool = False) -> None:
    with quietly():
        text = prototxt.render(Project(request).deploy.net)
    write_whole({path: [text.encode()]}, overwrite=overwrite)


def export_caffemodel(
    request: Request, files: Sequence[str], path: str, overwrite: bool = False
) -> None:
    """From a solver, it has the train net's layers, as a snapshot does."""
    with quietly():
        project = Project(request)
        project.build(with_phases=True)
        _require_weights(project, files)
    chunks = weights.model_chunks(project.graphs[0], as_hdf5=path.endswith(".h5"))
    write_whole({path: chunks}, overwrite=overwrite)


def port(
    request: Request, files: Sequence[str], folder: str, tolerance: float = TOLERANCE
) -> Agreement:
    """Without `files`, it takes the weights that the solver names, or else the fillers'."""
    require_room(folder, trains=request.solver is not None)
    with quietly():
        project = Project(request)
        project.build(with_phases=True)
        files = files or (project.solver.weight_files() if project.solver else [])
        lacking = _load(project, files)
        return write_port(project, folder, is_trained=not lacking, tolerance=tolerance)


def _require_weights(project: Project, files: Sequence[str], remedy: str = "") -> None:
    lacking = _load(project, files)
    require(files or not lacking, f"{project.graph.source}: give --weights or --snapshot{remedy}")


def _load(project: Project, files: Sequence[str]) -> str:
    """Later files go over earlier ones. Return the names of the layers that got no weights."""
    loaded: set[Step] = set()
    for file in files:
        with blame("weights"):
            path = project.request.paths.find(file)
        if path.endswith(_STATE_DICTS):
            loaded |= load_state(translate(project), path)
        else:
            loaded |= project.load_model(path)
    lacking = project.lacking(loaded)
    if files and lacking:
        glog.warn(f"No weights were loaded for these layers, so they are untrained: {lacking}")
    return lacking
