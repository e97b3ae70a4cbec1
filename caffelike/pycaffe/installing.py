"""Making this process look like the one that a pycaffe script was written for."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from caffelike.compat import interpreters
from caffelike.pycaffe import children, own_folder

if TYPE_CHECKING:
    from caffelike.layers.python import UserLayer

_PACKAGE = "caffelike.pycaffe"
# Modules of pycaffe's that lie elsewhere here.
_MOVED = {"caffe.pycaffe": "_caffe"}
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
    sys.modules.update(ours | {old: ours[f"caffe.{new}"] for old, new in _MOVED.items()})
    if own_folder.Finder not in sys.meta_path:
        sys.meta_path.insert(0, own_folder.Finder)


def install(*, replace: bool = False) -> None:
    """As `alias`, and change what scripts count on in NumPy, lmdb and their child processes."""
    alias(replace=replace)
    if sys.modules["caffe"] is not sys.modules[_PACKAGE]:
        return
    children.provide()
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


def old_layer(spec: Any) -> "UserLayer | None":
    """None if the layer is for our own Python. Only Linux can import what serves the others."""
    module, layer = spec.python_param.module, spec.python_param.layer
    if sys.modules.get(f"{_PACKAGE}.engine"):
        from caffelike.pycaffe.engine import serving

        if serving:
            return serving[-1].make_layer(module, layer, spec)
    if (chosen := interpreters.for_layer(module)) is None:
        return None
    from caffelike.pycaffe import remote

    return remote.make_layer(*chosen, module, layer, spec)
