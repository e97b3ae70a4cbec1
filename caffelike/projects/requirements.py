"""What stands in the way of a project's Python code, as far as reading it can tell."""

import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

from caffelike import pycaffe
from caffelike.check.findings import Findings, Severity
from caffelike.compat import cython
from caffelike.compat.python2.runtime import names as old_names
from caffelike.layers.base import LAYER_TYPES
from caffelike.projects.imports import Modules, Source, is_installed
from caffelike.pycaffe import installing, own_folder, unsupported

# Those that may be imported to see whether they still have a name. Others might act when imported.
_LIBRARIES = ("PIL", "cv2", "h5py", "matplotlib", "numpy", "pandas", "scipy", "skimage", "sklearn")
_ON_PYPI = {
    "PIL": "pillow", "cv2": "opencv-python-headless", "skimage": "scikit-image",
    "sklearn": "scikit-learn", "yaml": "pyyaml",
}  # fmt: skip
_ONLY_FOR_2 = ("PyQt4", "cv", "gtk", "pygtk")


def in_python(file: Path, modules: Modules) -> Findings:
    """Of a script or module, and of all that it imports."""
    found = Findings()
    for source in modules.reached(file):
        found.add_all("error", source.errors)
        where = "it" if source.file == file else str(source.file)
        for name in sorted(source.names):
            if own := modules.along(name, source.file):
                if name in source.imports and _is_unbuilt(own[-1]):
                    found.add("note", f"{own[-1]} to be built with Cython", kind="missing code")
            else:
                _look_up(name, source, where, found)
    return found


def _is_unbuilt(module: Path) -> bool:
    is_cython = module.suffix == ".pyx" and not any(module.parent.glob(f"{module.stem}.*.so"))
    has_stand_in = module.name in (file for file, _ in cython.MODULES.values())
    return is_cython and not has_stand_in


def _look_up(name: str, source: Source, where: str, found: Findings) -> None:
    is_certain, top = name in source.imports, name.partition(".")[0]
    severity: Severity = "error" if is_certain else "warning"
    if top == "caffe":
        if missing := _missing_in_caffe(name):
            found.add(severity, f"{where} uses {missing}, which caffelike does not have")
    elif top in _LIBRARIES and is_installed(top):
        if missing := _missing_in_library(name):
            found.add(severity, f"{where} uses {missing}, which today's {top} does not have")
    elif is_certain and top and not _is_there(top, source):
        if top in _ONLY_FOR_2:
            found.add(severity, f"{where} imports {top}, which today's Python does not have")
        elif top in _ON_PYPI:
            found.add("note", f"the package {_ON_PYPI[top]}", kind="missing code")
        else:
            found.add("note", f"the module {top}", kind="missing code")


def _is_there(top: str, source: Source) -> bool:
    is_ours = top in old_names.moved or top in cython.MODULES
    is_ours |= top == "IPython" and source.file.suffix == ".ipynb"
    return is_ours or top in sys.stdlib_module_names or is_installed(top)


def _missing_in_caffe(name: str) -> str | None:
    owner: object = pycaffe
    parts = name.removesuffix(".*").split(".")
    for count, part in enumerate(parts[1:], 2):
        if owner is pycaffe.layers:
            return None if part in LAYER_TYPES else f"the layer type {part}"
        if owner is pycaffe and part not in vars(pycaffe):  # Its __getattr__ would import it.
            return None if own_folder.supplier(part) else f"caffe.{part}"
        if not (isinstance(owner, ModuleType) or owner is pycaffe.params):
            break
        owner = getattr(owner, part, None)
        if owner is None or owner is unsupported.NCCL:
            return ".".join(parts[:count])
    return None


@cache
def _missing_in_library(name: str) -> str | None:
    if name.endswith(".*") or "." not in name:
        return None
    owner, _, last = name.rpartition(".")
    if missing := _missing_in_library(owner):
        return missing
    if owner == "numpy" and last in installing.FORMER_NUMPY:
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            old_names.import_module(owner, 0, True)
        except ImportError:
            return None  # It is a class or a function, whose attributes we leave alone.
        try:
            old_names.import_from(owner, 0, [last])
        except ImportError:
            return name
    return None
