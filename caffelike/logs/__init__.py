"""Caffe's logs: read, plotted and compared."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caffelike.logs.caffemodels import compare_weights
    from caffelike.logs.curves import Curves
    from caffelike.logs.parsed import Log
    from caffelike.logs.plot import plot_comparison, plot_logs, save_plot
    from caffelike.logs.prototxts import compare_prototxts
    from caffelike.logs.reading import Reader, read_log
    from caffelike.logs.tolerances import Tolerances
    from caffelike.logs.verdict import compare

__all__ = [
    "Curves",
    "Log",
    "Reader",
    "Tolerances",
    "compare",
    "compare_prototxts",
    "compare_weights",
    "plot_comparison",
    "plot_logs",
    "read_log",
    "save_plot",
]


def __getattr__(name: str) -> Any:
    # On demand, and plot last, because matplotlib takes longer to import than a diff takes.
    if name in __all__:
        for module in "tolerances", "reading", "verdict", "caffemodels", "prototxts", "plot":
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
