"""Making this process look like the one that a pycaffe script was written for."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from caffelike import hooks
from caffelike.compat import environments, interpreters
from caffelike.layers.arrays import BlobVec
from caffelike.pycaffe import own_folder
from caffelike.pycaffe.layer import Layer, instantiate

_PACKAGE = "caffelike.pycaffe"
# What NumPy has dropped since 1.20.
FORMER_NUMPY: dict[str, Any] = {
    "float": float, "int": int, "complex": complex, "object": object, "str": str,
    "float_": np.float64, "string_": np.bytes_, "unicode_": np.str_, "bool8": np.bool_,
    "int0": np.intp, "NaN": np.nan, "NAN": np.nan, "Inf": np.inf, "Infinity": np.inf,
    "infty": np.inf, "PINF": np.inf, "NINF": -np.inf, "product": np.prod, "round_": np.round,
    "cumproduct": np.cumprod, "alltrue": np.all, "sometrue": np.any, "row_stack": np.vstack,
    "mat": np.asmatrix, "asscalar": lambda array: array.item(),
}  # fmt: skip
_parse_text = np.fromstring


def alias(*, replace: bool = False) -> None:
    """Let `import caffe` give this package, unless a `caffe` is imported already."""
    if "caffe" in sys.modules and not replace:
        return
    import_module(f"{_PACKAGE}.names")
    ours = {
        "caffe" + name.removeprefix(_PACKAGE): module
        for name, module in sys.modules.items()
        if f"{name}.".startswith(f"{_PACKAGE}.")
    }
    sys.modules.update(ours | {"caffe.pycaffe": ours["caffe._caffe"]})
    if own_folder.Finder not in sys.meta_path:
        sys.meta_path.insert(0, own_folder.Finder)


def install(*, replace: bool = False) -> None:
    """As `alias`, and change what scripts count on in NumPy, lmdb and their child processes."""
    alias(replace=replace)
    if sys.modules["caffe"] is not sys.modules[_PACKAGE]:
        return
    os.environ.update(environments.with_startup(os.environ))
    # Scripts open a database a second time, which the lmdb package has come to refuse.
    with suppress(ImportError):
        vars(import_module("lmdb._envid"))["env_keys"] = lambda path, subdir: ()
    vars(np).update(FORMER_NUMPY | vars(np) | {"fromstring": _fromstring})
    np.set_printoptions(legacy="1.21")  # 0.5, and not np.float32(0.5), in a list or a param_str.


def _fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    """With the binary mode, by which scripts read a Datum's pixels."""
    if sep:
        return _parse_text(string, dtype, count, sep=sep)
    return np.frombuffer(string, dtype, count).copy()


def make_layer(spec: Any, mapping: dict[str, str]) -> Layer:
    """In the script's Python, or the one that it needs. Only Linux can import what serves those."""
    module, name = spec.python_param.module, spec.python_param.layer
    if serving := getattr(sys.modules.get(f"{_PACKAGE}.engine"), "serving", None):
        return serving[-1].make_layer(module, name, spec)  # type: ignore[no-any-return]
    if chosen := interpreters.for_layer(module):
        from caffelike.pycaffe.remote import worker

        program, variables = chosen
        variables[environments.SETTINGS] = json.dumps({"mapping": mapping})
        return worker(program, variables).make_layer(module, name, spec)
    alias()
    for prepare in hooks.BEFORE_PYTHON_LAYER:
        prepare(mapping)
    return instantiate(module, name, spec, BlobVec())
