"""Choosing a device, and what each kind of device wants."""

import shutil
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from caffelike.errors import InputError, MachineError, require
from caffelike.formats.schema import SolverParameter

CPU = torch.device("cpu")
_OLDER_WHEEL = "install torch 2.14 or earlier in its cu126 build, as caffelike's README describes"
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


@dataclass(frozen=True)
class Profile:
    """What suits a kind of device. Code that can go two ways asks this, not the device's type."""

    channels_last: bool  # For convolutions in float32.
    raw_batches: bool  # Images travel as bytes, and are transformed on the device.
    resident_bytes: int  # A database up to this size is decoded once.
    streams: bool  # CUDA's streams, pinned memory and graphs.
    free_read_back: bool  # Looking at a value waits for nothing.
    cache_bound: bool  # Loops over parts of a batch pay, since the parts stay in the cache.
    exact_dampening: bool  # torch's fused SGD is known to take 1 - dampening in double.
    replays_dropout: bool  # Caffe's masks cost no more than torch's, so unseeded runs take them.


_GPU = Profile(
    channels_last=False,
    raw_batches=True,
    resident_bytes=1 << 29,
    streams=True,
    free_read_back=False,
    cache_bound=False,
    exact_dampening=False,
    replays_dropout=False,
)
PROFILES = {
    "cpu": Profile(
        channels_last=True,
        raw_batches=False,
        resident_bytes=1 << 26,
        streams=False,
        free_read_back=True,
        cache_bound=True,
        exact_dampening=True,
        replays_dropout=True,
    ),
    "cuda": _GPU,
    "meta": replace(_GPU, resident_bytes=0, streams=False),
}


def profile(where: Tensor | torch.device) -> Profile:
    return PROFILES[(where.device if isinstance(where, Tensor) else where).type]


def wants_channels_last(x: Tensor) -> bool:
    """Tensor cores want it too, and take part only in tf32 and bf16."""
    return (
        profile(x).channels_last
        or torch.is_autocast_enabled("cuda")
        or torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    )


def parse_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"{name!r} is not a device; use cpu, cuda or cuda:N") from None
    require(device.type in PROFILES, f"device {device} is not supported")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def demand_device(name: str | torch.device) -> torch.device:
    device = parse_device(name)
    if device.type == "cuda" and (trouble := _trouble_with(device.index)):
        raise InputError(
            f"GPU {device.index} was asked for, but {trouble}. To run on the CPU, add "
            "--device cpu or set CAFFELIKE_DEVICE=cpu"
        )
    return device


def preferred_device(solver: SolverParameter) -> tuple[torch.device, str]:
    """The device nearest to what the solver names, and a notice if it is another one."""
    if solver.solver_mode == solver.CPU:
        return CPU, ""
    present = torch.cuda.device_count()
    index = solver.device_id if 0 <= solver.device_id < present else 0
    if trouble := _trouble_with(index):
        if not present and not shutil.which("nvidia-smi"):
            return CPU, "There is no CUDA GPU here, so training runs on the CPU"
        return CPU, f"GPU {index} cannot be used, so training runs on the CPU: {trouble}"
    absent = f"There is no GPU {solver.device_id} (device_id); using GPU 0"
    return torch.device("cuda", index), "" if index == solver.device_id else absent


def _trouble_with(index: int) -> str | None:
    """Why torch cannot compute on a GPU. It counts cards by NVML, usable or not."""
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return "this torch is built without CUDA; install a CUDA build, as the README describes"
    # torch's own warnings would make a second message.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if index >= (present := torch.cuda.device_count()):
            return f"CUDA finds {present or 'none'}"
        if not torch.cuda.is_available():
            cause = str(caught[-1].message).partition(". Please")[0] if caught else "no cause given"
            return (
                f"CUDA {torch.version.cuda}, which this torch needs, does not start ({cause}); "
                f"update the NVIDIA driver, or {_OLDER_WHEEL}"
            )
        try:
            _run_a_kernel(index)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MachineError(f"out of memory: other programs fill GPU {index}") from None
            return _why_no_kernel_runs(index, str(error).partition("\n")[0])
    return None


def _run_a_kernel(index: int) -> None:
    torch.ones(1, device=torch.device("cuda", index)).item()


def _why_no_kernel_runs(index: int, error: str) -> str:
    if "no kernel image" not in error:
        return error
    capability = torch.cuda.get_device_capability(index)
    remedy = _OLDER_WHEEL if capability < (7, 5) else "install the newest CUDA build of torch"
    return (
        f"this torch has no kernels for a {torch.cuda.get_device_name(index)} (compute capability "
        f"{capability[0]}.{capability[1]}); "
        + ("no build of torch 2.11 or later has" if capability < (5, 0) else remedy)
    )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({torch.get_num_threads()} threads)"


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's own allocator has a type for it; CUDA, cuBLAS and cuDNN allocate too."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in _OUT_OF_MEMORY
    )
