"""A net as plain PyTorch source. `SOURCE_FORMS` holds what each layer type becomes."""

from caffelike.export.port.code import SOURCE_FORMS, Code, Var
from caffelike.export.port.forms import (  # noqa: F401
    detection,
    elementwise,
    forks,
    losses,
    shaping,
    spatial,
    weighted,
)

__all__ = ["SOURCE_FORMS", "Code", "Var"]
