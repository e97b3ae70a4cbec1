"""Run Caffe projects unedited on PyTorch, with Caffe's own numbers."""

# ruff: noqa: F403, F405
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from caffelike import hooks
from caffelike.errors import CaffelikeError, DivergenceError, InputError, MachineError

if TYPE_CHECKING:
    from caffelike.api import *

# Otherwise onnxruntime reports to Microsoft. It reads this as it loads, and a script or a child
# process may load it before we do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The core imports neither of these. A Python layer needs pycaffe for its own `import caffe`.
import_module("caffelike.forks")
hooks.MAKE_PYTHON_LAYER.append(
    lambda *given: import_module("caffelike.pycaffe.installing").make_layer(*given)
)

__version__ = "0.2.0"
__all__ = [
    "CaffelikeError",
    "DivergenceError",
    "InputError",
    "MachineError",
    "Net",
    "Solver",
    "load_net",
    "load_optimizer",
    "load_solver",
    "register_filler",
    "register_layer",
    "register_lr_policy",
    "register_transform",
    "true_float32",
]


def __getattr__(name: str) -> Any:
    # On demand, because torch takes seconds to import and some commands never need it.
    if name in __all__:
        return getattr(import_module("caffelike.api"), name)
    raise AttributeError(f"module 'caffelike' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext caffelike`."""
    import_module("caffelike.pycaffe.process").state.print_log()
    import_module("caffelike.pycaffe").install(replace=True)
