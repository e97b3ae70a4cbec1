"""Choosing the device of a command, and what surrounds its work there."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from caffelike import glog
from caffelike.cli.gflags import Switch
from caffelike.cli.logs import LogFiles, log_options
from caffelike.errors import MachineError, require
from caffelike.solvers.options import PRECISIONS, ExecutionOptions

if TYPE_CHECKING:
    import torch

_USUAL_THRESHOLD, _STARTUP_THRESHOLD = gc.get_threshold()[0], 1_000_000

gpu_option = click.option(
    "--gpu",
    metavar="N",
    help="Run on this GPU, and stop if it is absent. train also takes N,M or all.",
)
device_option = click.option(
    "--device",
    metavar="NAME",
    envvar="CAFFELIKE_DEVICE",
    show_envvar=True,
    help="Run on cpu, cuda or cuda:N, whatever --gpu or the solver says.",
)


def device_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --gpu and --device. The command gets `device_name`, or None if neither is given."""

    @gpu_option
    @device_option
    @wraps(command)
    def with_device(gpu: str | None, device: str | None, **others: Any) -> None:
        command(device_name=",".join(device_names(gpu, device)) or None, **others)

    return with_device


def device_names(gpu: str | None, device: str | None) -> list[str]:
    """--device overrules an old script's --gpu, but keeps its ranks, and so its batch size."""
    if not device:
        return [f"cuda:{number}" for number in gpu_numbers(gpu)] if gpu else []
    names = device.split(",")
    count = len(gpu_numbers(gpu)) if gpu and gpu != "all" else len(names)
    names = names * count if device == "cpu" else names
    require(len(names) == count, f"--device {device} must name as many devices as --gpu {gpu}")
    return names


def execution_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that choose how a step is carried out. The command gets `execution`."""

    @click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        help="All but float32 are faster, and no longer match Caffe's digits. tf32-train keeps "
        "tests in float32, and is the default for a run without random_seed on a GPU with TF32.",
    )
    @click.option(
        "--compile",
        cls=Switch,
        default=None,
        help="Compile the training step. It needs a C++ compiler, or Triton on a GPU, where a long "
        "run without random_seed does so by default. --nocompile turns that off.",
    )
    @click.option(
        "--cuda-graph",
        cls=Switch,
        default=None,
        help="Insist on replaying the step as a CUDA graph, which a GPU does by default wherever "
        "the net allows it. --nocuda-graph turns that off.",
    )
    @wraps(command)
    def with_execution(
        precision: str | None, compile: bool | None, cuda_graph: bool | None, **others: Any
    ) -> None:
        command(
            execution=ExecutionOptions(precision, compile, cuda_graph, owns_process=True), **others
        )

    return with_execution


def gpu_numbers(flag: str) -> list[int]:
    if flag == "all":
        import torch

        return list(range(torch.cuda.device_count() or 1))
    numbers = [part.strip() for part in flag.split(",")]
    require(
        all(n.isdecimal() and len(n) < 10 for n in numbers),
        f"--gpu {flag}: give GPUs' numbers, or all",
    )
    return list(map(int, numbers))


def open_log(logs: LogFiles, device: "torch.device", *, overwrite: bool = False) -> None:
    import torch

    from caffelike.devices import describe_device

    if device.type == "cuda":
        torch.cuda.set_device(device)
    require(device.type != "meta", f"--device {device} cannot compute")
    logs.open(f" on {describe_device(device)}, torch {torch.__version__}", overwrite=overwrite)


def open_device(name: str | None, logs: LogFiles | None = None) -> "torch.device":
    """As in Caffe, the CPU is the default. Without `logs`, the command shows only warnings."""
    from caffelike.devices import demand_device

    if logs is None:
        glog.logger.setLevel("WARNING")
    open_log(logs or LogFiles(None, None), device := demand_device(name or "cpu"))
    return device


def begin_startup() -> None:
    """The garbage collector would scan torch's objects several times while they are imported."""
    gc.set_threshold(_STARTUP_THRESHOLD)


def end_startup() -> None:
    """Before nets and the user's code make objects, which must be freed and closed as usual."""
    if gc.get_threshold()[0] == _STARTUP_THRESHOLD:
        gc.freeze()
        gc.set_threshold(_USUAL_THRESHOLD)


@contextmanager
def computing(*, for_script: bool = False) -> Iterator[None]:
    """A script's own arithmetic stays as it would be under plain Python."""
    from caffelike import runtime
    from caffelike.devices import is_out_of_memory
    from caffelike.solvers.memory import ADVICE

    end_startup()
    try:
        with runtime.tuned_process(), ExitStack() as arithmetic:
            if not for_script:
                arithmetic.enter_context(runtime.flushing_denormals())
                arithmetic.enter_context(runtime.true_float32())
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MachineError(f"out of memory; {ADVICE}") from None


@click.command("device-query")
@click.option("--gpu", metavar="N,M", help="Show these GPUs. By default, all are shown.")
@log_options
def device_query(gpu: str | None, logs: LogFiles) -> None:
    """Show the properties of GPUs."""
    import torch

    from caffelike.devices import demand_device

    open_log(logs, torch.device("cpu"))
    glog.say("caffe.cpp:138", f"Querying GPUs {gpu or ''}")
    numbers = gpu_numbers(gpu) if gpu else range(torch.cuda.device_count())
    if not numbers:
        glog.note("There is no CUDA GPU here")
    for number in numbers:
        card = torch.cuda.get_device_properties(demand_device(f"cuda:{number}"))
        for line, title, value in [
            (178, "Device id", number),
            (179, "Major revision number", card.major),
            (180, "Minor revision number", card.minor),
            (181, "Name", card.name),
            (182, "Total global memory", card.total_memory),
            (183, "Total shared memory per block", getattr(card, "shared_memory_per_block", None)),
            (185, "Warp size", getattr(card, "warp_size", None)),
            (187, "Maximum threads per block", getattr(card, "max_threads_per_block", None)),
            (194, "Clock rate", getattr(card, "clock_rate", None)),
            (199, "Number of multiprocessors", card.multi_processor_count),
        ]:
            if value is not None:  # Which of them torch reports depends on its build.
                glog.say(f"common.cpp:{line}", f"{title + ':':31}{value}")
