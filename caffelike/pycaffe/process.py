"""What pycaffe sets for the whole process: the device, the random stream and the log."""

import json
import logging
import os
import secrets
import time
from dataclasses import dataclass, field

import torch

from caffelike import glog
from caffelike.compat.environments import SETTINGS
from caffelike.devices import CPU, demand_device, preferred_device
from caffelike.errors import MissingInputError
from caffelike.formats.schema import TEST, TRAIN, SolverParameter
from caffelike.layers.base import LAYER_TYPES
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness

_LOG_LEVEL = "GLOG_minloglevel"
FileName = str | bytes | os.PathLike[str]


class MissingFileError(MissingInputError, RuntimeError):
    """Scripts catch pycaffe's as a RuntimeError."""


@dataclass
class State:
    paths: Paths = field(default_factory=Paths)
    overwrite: bool = False
    # Overrules the script.
    forced_device: torch.device | None = None
    chosen_device: torch.device = CPU
    gpu_mode: bool = False
    gpu: int = 0
    # Of the nets that were made without one, as all were until 2015.
    phase: int = TEST
    replay_dropout: bool | None = None
    precision: str | None = None
    compile: bool | None = None
    notices: set[str] = field(default_factory=set)
    heeded_log_level: str | None = field(default_factory=lambda: os.getenv(_LOG_LEVEL))

    def __post_init__(self) -> None:
        self.randomness = Randomness(secrets.randbits(31), self.replay_dropout)
        self.randomness.is_seeded = False

    @property
    def device(self) -> torch.device:
        return self.forced_device or self.chosen_device

    def choose_device(self) -> None:
        self.randomness.gpu_mode = self.gpu_mode
        wish = SolverParameter(solver_mode="GPU" if self.gpu_mode else "CPU", device_id=self.gpu)
        self.chosen_device, notice = preferred_device(wish)
        if notice and not self.forced_device:
            self.warn_once(notice.replace("training", "the net").replace(" (device_id)", ""))

    def warn_once(self, text: str) -> None:
        if text not in self.notices:
            self.notices.add(text)
            self.heed_log_level()
            glog.warn(text)

    def heed_log_level(self) -> None:
        """Scripts set the variable ahead of their `import caffe`, which is after our start."""
        level = os.getenv(_LOG_LEVEL)
        if not glog.logger.hasHandlers():
            self.print_log()
        if level != self.heeded_log_level and level and level.isdecimal():
            self.heeded_log_level = level
            _log_from(int(level))

    def print_log(self) -> None:
        """As pycaffe does. A command, or a program that has set up `logging`, does its own."""
        glog.logger.addHandler(glog.stderr)
        glog.logger.propagate = False
        if not glog.logger.level:
            self.heeded_log_level = None
            _log_from(0)

    def find(self, name: FileName) -> str:
        self.heed_log_level()
        path = self.paths.mapped(os.fsdecode(name))
        if not os.path.exists(path):
            raise MissingFileError(f"Could not open file {path}")
        return path


state = State()


def follow_settings() -> None:
    """Take up the flags of `caffelike run`, in its own process or in one that a script starts."""
    global state
    settings = json.loads(os.getenv(SETTINGS, "{}"))
    paths, device = Paths(settings.pop("mapping", {})), settings.pop("device", None)
    state = State(paths, forced_device=demand_device(device) if device else None, **settings)


def set_mode_cpu() -> None:
    state.gpu_mode = False
    state.choose_device()


def set_mode_gpu() -> None:
    state.gpu_mode = True
    state.choose_device()


def set_device(device_id: int) -> None:
    state.gpu = int(device_id)
    state.choose_device()


def set_phase_train() -> None:
    state.phase = TRAIN


def set_phase_test() -> None:
    state.phase = TEST


def set_random_seed(seed: int) -> None:
    """In place, since it also reaches the nets that there are."""
    state.randomness.reseed(int(seed))


def init_log(level: int = 0, stderr: bool = False) -> None:
    """Without `stderr` Caffe moves its log to files, and the terminal gets only errors."""
    state.heed_log_level()  # Now, or the variable would later overrule this call.
    _log_from(level if stderr else max(level, glog.SEVERITIES.index(logging.ERROR)))


def set_logging_disabled() -> None:
    """FlowNet's."""
    init_log()


def _log_from(level: int) -> None:
    glog.logger.setLevel(glog.SEVERITIES[min(max(level, 0), len(glog.SEVERITIES) - 1)])


def log(text: str) -> None:
    state.heed_log_level()
    glog.say("_caffe.cpp:67", text)


def layer_type_list() -> list[str]:
    return sorted(LAYER_TYPES)


def has_nccl() -> bool:
    return True


def solver_count() -> int:
    return state.randomness.ranks


def solver_rank() -> int:
    return state.randomness.rank


def set_solver_count(count: int) -> None:
    """The data layers that are made from now on read only their rank's share."""
    state.randomness.ranks = int(count)


def set_solver_rank(rank: int) -> None:
    """As in Caffe, only the first solver writes the log. The others keep their warnings."""
    state.randomness.rank = int(rank)
    state.heed_log_level()
    if rank and glog.logger.isEnabledFor(logging.INFO):
        glog.logger.setLevel(logging.WARNING)


def set_multiprocess(several: bool) -> None:
    """Each solver of a script has a process of its own anyway."""


class Timer:
    def __init__(self) -> None:
        self._started: float | None = None
        self._taken = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = _milliseconds()

    def stop(self) -> None:
        if self._started is not None:
            self._taken, self._started = _milliseconds() - self._started, None

    @property
    def ms(self) -> float:
        self.stop()
        return self._taken


def _milliseconds() -> float:
    if state.device.type == "cuda":
        torch.cuda.synchronize(state.device)
    return 1000 * time.perf_counter()
