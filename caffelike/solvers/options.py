"""The choices of how a step is carried out."""

from dataclasses import dataclass

# With tf32-train, test passes stay in float32.
PRECISIONS = ("float32", "tf32-train", "tf32", "bf16")


@dataclass(frozen=True)
class ExecutionOptions:
    precision: str | None = None  # None: a resumed run's own, or what suits the seed and device.
    compile: bool | None = False  # None: in a long run without a seed, on a GPU.
    cuda_graph: bool | None = False  # None: wherever it suits the net and the device.
    # No caller can hook into the nets or change them, or needs the threads.
    owns_process: bool = False
