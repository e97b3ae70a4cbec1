"""A deploy net as an ONNX model. `ONNX_FORMS` holds what each layer type becomes."""

from caffelike.export.to_onnx.forms import (  # noqa: F401
    detection,
    elementwise,
    forks,
    normalization,
    pooling,
    recurrent,
    shaping,
    weighted,
)
from caffelike.export.to_onnx.writer import ONNX_FORMS, Wire, Writer

__all__ = ["ONNX_FORMS", "Wire", "Writer"]
