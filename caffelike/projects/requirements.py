"""What stands in the way of a project's Python code, as far as reading it can tell."""

import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

from caffelike import pycaffe
from caffelike.check.findings import Findings, Severity
from caffelike.compat import environments
from caffelike.compat.interpreters import TODAY, Interpreter
from caffelike.layers.base import LAYER_TYPES
from caffelike.projects.imports import Modules, Source
from caffelike.pycaffe import installing, own_folder
from caffelike.pycaffe.client.caffelike_startup import cython

# Those that may be imported to see whether they still have a name. Others might act when imported.
_LIBRARIES = ("PIL", "cv2", "h5py", "matplotlib", "numpy", "pandas", "scipy", "skimage", "sklearn")
_ON_PYPI = {
    "PIL": "pillow", "cv2": "opencv-python-headless", "skimage": "scikit-image",
    "sklearn": "scikit-learn", "yaml": "pyyaml",
}  # fmt: skip
_NOT_ON_PYPI = ("PyQt4", "cv", "gtk", "pygtk")
# The standard library's modules that today's lacks, for an old Python that is not installed yet.
_FORMER_MODULES = """BaseHTTPServer ConfigParser HTMLParser Queue SimpleHTTPServer SocketServer
    StringIO Tkinter UserDict __builtin__ cPickle cStringIO commands copy_reg distutils exceptions
    httplib imp md5 new sets thread tkFileDialog tkMessageBox urllib2 urlparse"""
_LIST_MODULES = """import sys
del sys.path[0]
import pkgutil
names = [module[1] for module in pkgutil.iter_modules()]
print(" ".join(names + list(sys.builtin_module_names) + list(sys.modules)))"""


def in_python(file: Path, modules: Modules, python: Interpreter) -> Findings:
    """Of a script or module, and of all that it imports."""
    found = Findings()
    for source in modules.reached(file):
        found.add_all("error", source.errors)
        where = "it" if source.file == file else str(source.file)
        if python.name == "2.7" and source.lacks_coding:
            found.add("error", f"{where} is not ASCII, so Python 2 needs a `# coding: utf-8` line")
        for name in sorted(source.names):
            if own := modules.along(name, source.file):
                if name in source.imports and _is_unbuilt(own[-1]):
                    found.add("note", f"{own[-1]} to be built with Cython", kind="missing code")
            else:
                _look_up(name, source, where, python, found)
    return found


def _is_unbuilt(module: Path) -> bool:
    is_cython = module.suffix == ".pyx" and not any(module.parent.glob(f"{module.stem}.*so"))
    has_stand_in = module.name in (file for file, _ in cython.MODULES.values())
    return is_cython and not has_stand_in


def _look_up(name: str, source: Source, where: str, python: Interpreter, found: Findings) -> None:
    is_certain, top = name in source.imports, name.partition(".")[0]
    severity: Severity = "error" if is_certain else "warning"
    if top == "caffe":
        if missing := _missing_in_caffe(name):
            found.add(severity, f"{where} uses {missing}, which caffelike does not have")
    elif top and not _is_there(top, python):
        if is_certain and top in _NOT_ON_PYPI:
            found.add(severity, f"{where} imports {top}, which {python.title} does not have")
        elif is_certain:
            is_ours = python.name in environments.PACKAGES
            installer = f"caffelike env add {python.name}" if is_ours else "pip install"
            needed = f"the module {top}; if it is a package: {installer} {_ON_PYPI.get(top, top)}"
            found.add("note", needed, kind="missing code")
    elif top in _LIBRARIES and python.name == TODAY and (missing := _missing_in_library(name)):
        found.add(severity, f"{where} uses {missing}, which today's {top} does not have")


def _is_there(top: str, python: Interpreter) -> bool:
    """Only a top-level name, since looking for a submodule would import its package."""
    if top in cython.MODULES:
        return True
    if python.name == TODAY:
        return top in sys.modules or find_spec(top) is not None
    return top in _modules_of(python.name)


@cache
def _modules_of(name: str) -> set[str]:
    """A report installs no environment."""
    if name in environments.PACKAGES and not environments.is_ready(name):
        return {*sys.stdlib_module_names, *_FORMER_MODULES.split(), *environments.MODULES}
    program, variables = Interpreter(name, "").prepared()
    listed = subprocess.run(
        [program, "-E", "-c", _LIST_MODULES], env=variables, capture_output=True
    )
    return set(listed.stdout.decode().split())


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
        if owner is None:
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
            resolve_name(name)
        except (ImportError, AttributeError):
            with suppress(ImportError, AttributeError):  # A class's attributes are left alone.
                return name if isinstance(resolve_name(owner), ModuleType) else None
    return None
