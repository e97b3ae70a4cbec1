"""Opening an ONNX model under onnxruntime, without torch."""

import sys
from collections.abc import Mapping

import onnxruntime

from caffelike.formats.blobs import Array


def open_session(
    model: str | bytes,
    external: Mapping[str, Array] | None = None,
    *,
    threads: int = 0,
    arena: bool = True,
) -> onnxruntime.InferenceSession:
    """With 0 `threads`, onnxruntime chooses their number. An `arena` keeps memory between runs."""
    options = onnxruntime.SessionOptions()
    if external:  # The session copies them.
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, external.values()))
        options.add_external_initializers(list(external), values)
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.enable_cpu_mem_arena = arena
    # Between runs, its threads would spin on the cores that torch needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The first session of a process gives this mode to the calling thread, so keep the thread's.
    flushes_denormals = sys.float_info.min / 2 == 0
    options.add_session_config_entry("session.set_denormal_as_zero", str(int(flushes_denormals)))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
