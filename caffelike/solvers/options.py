"""The choices of how a step is carried out."""

from dataclasses import dataclass

PRECISIONS = ("float32", "tf32", "bf16")


@dataclass(frozen=True)
class ExecutionOptions:
    precision: str = "float32"
    compile: bool = False
    cuda_graph: bool | None = False  # None: wherever it suits the net and the device.
    # No caller can hook into the nets or change them, or needs the threads.
    owns_process: bool = False
