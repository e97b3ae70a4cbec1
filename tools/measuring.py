"""Running a program for a benchmark, with its log, time and peak memory."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
CAFFELIKE = [sys.executable, "-m", "caffelike"]
# A child inherits its parent's peak, so a small process stands between.
_PEAK = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)"""


@dataclass(frozen=True)
class Run:
    log: str
    started: float
    seconds: float
    megabytes: float


def real_caffe(prefix: Path, program: str = "caffe") -> list[object]:
    """Its command. These variables would hold OpenBLAS to a kernel that may not be its best."""
    unset = "-u", "OPENBLAS_CORETYPE", "-u", "OPENBLAS_L2_SIZE"
    return ["env", *unset, prefix.resolve() / "bin" / program]


def describe_blas(caffe: list[object]) -> str:
    log = run([*caffe, "--version"], ROOT, OPENBLAS_VERBOSE=2).log
    if kernel := re.search(r"^Core: (.+)", log, re.MULTILINE):
        return f"Caffe runs on OpenBLAS's {kernel[1]} kernel."
    return "Caffe's BLAS does not name its kernel."


def run(command: list[object], folder: Path, **environment: object) -> Run:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {name: str(value) for name, value in {"PYTHONPATH": path, **environment}.items()}
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # An installed package has its bytecode.
    started = time.time()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _PEAK, *map(str, command)],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise click.ClickException(done.stderr[-2000:])
    return Run(done.stderr, started, time.time() - started, int(done.stdout) * 1024 / 1e6)


def moment(log: str, pattern: str, index: int = 0) -> float:
    """When a line with `pattern` was written."""
    stamp = re.findall(rf"^I(\d+ \S+) .*{pattern}", log, re.MULTILINE)[index]
    return datetime.strptime(f"{datetime.now():%Y}{stamp}", "%Y%m%d %H:%M:%S.%f").timestamp()
