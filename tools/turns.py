"""Programs that start and compile side by side, but have the machine to themselves when timed.

A program goes through stages, each of which ends when it prints a given text. Between two stages,
and while another program is being timed, it is suspended.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

import click

from tools.measuring import Run, environment_with

_turn, _signals = threading.Lock(), threading.Lock()
_programs: set["_Program"] = set()


class Needs(Enum):
    NOTHING = auto()
    GPU = auto()  # As cuDNN does to time its algorithms. The others go on compiling.
    MACHINE = auto()


class _Program:
    def __init__(self, command: list[object], folder: Path, environment: dict[str, object]) -> None:
        self.log, self.started, self._pauses, self._paused_at = "", time.time(), 0, 0.0
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment_with(environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def pause(self) -> None:
        with _signals:
            self._pauses += 1
            if self._pauses == 1:
                self.send(signal.SIGSTOP)
                self._paused_at = time.time()

    def resume(self) -> None:
        with _signals:
            self._pauses -= 1
            if not self._pauses:
                self.send(signal.SIGCONT)
                self.started += time.time() - self._paused_at

    def read_until(self, text: str) -> None:
        for line in self.process.stdout:
            self.log += line
            if text in line:
                return
        raise click.ClickException(self.log[-2000:])

    @contextmanager
    def turn(self, needs: Needs) -> Iterator[None]:
        with ExitStack() as stack:
            if needs is not Needs.NOTHING:
                self.pause()
                stack.enter_context(_turn)
                for other in _programs - {self} if needs is Needs.MACHINE else ():
                    other.pause()
                    stack.callback(other.resume)
                self.resume()
            yield


def run_stages(
    command: list[object], folder: Path, stages: Sequence[tuple[Needs, str]], **environment: object
) -> Run:
    """The program is killed after its last stage. Its start is put later by all its pauses."""
    with _turn:
        _programs.add(program := _Program(command, folder, environment))
    try:
        for number, (needs, text) in enumerate(stages, 1):
            with program.turn(needs):
                program.read_until(text)
                if number == len(stages):
                    status = Path(f"/proc/{program.process.pid}/status").read_text()
                    program.send(signal.SIGKILL)
    finally:
        _programs.remove(program)
        program.send(signal.SIGKILL)
        program.process.communicate()
    kilobytes = status.partition("VmHWM:")[2].partition("kB")[0] or "nan"
    seconds = time.time() - program.started
    return Run(program.log, program.started, seconds, float(kilobytes) * 1024 / 1e6)


def _kill_all(number: int, frame: object) -> None:
    for program in list(_programs):
        program.send(signal.SIGKILL)
    os._exit(128 + number)


def end_programs_with_us() -> None:
    """Each has a process group of its own, which Ctrl-C does not reach."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _kill_all)
