"""The models that a file, a folder or a snapshot prefix stands for."""

import glob
import os
import re

from caffelike.errors import require
from caffelike.experiments.sweep.cell import RERUN_STEM, SWEEP_STEM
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


def _in_order(files: list[str]) -> list[str]:
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(20), file))
