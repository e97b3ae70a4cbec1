"""Run the CUDA tests, or time a group of nets, within ten minutes, and write one report.

It needs no Caffe, no network and no installation. Without STEPS, it takes all steps of tests, side
by side. Each step of timings has the machine to itself, and ten minutes of its own.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import click

from tools.measuring import ROOT

# A test marked cuda belongs to the first step that matches its id. The number is the step's
# share of the cores.
TESTS = {
    "compile": (r"compil", 8),
    "long": (r"^tests/parity/.*\[long-", 1),
    "cuda-graph": (r"/test_captured?\.py", 2),
    "parity": (r"^tests/parity/", 2),
    "pycaffe": (r"^tests/pycaffe/", 1),
    "resuming": (r"resume|moves_between", 1),
    "gradcheck": (r"test_device_check", 1),
    "other": (r"", 1),
}
# The tool, and its arguments on a GPU and in a rehearsal.
TIMINGS = {
    "time-nets": (
        "benchmark",
        "googlenet resnet-56 resnet-50 mobilenet squeezenet vgg-16 alexnet wrn-16-4 cifar10-quick "
        "lenet",
        "lenet",
    ),
    "time-steps": (
        "benchmark",
        "googlenet resnet-56 resnet-50 lenet --nopeers "
        "--step googlenet --step resnet-56 --step resnet-50 --step lenet",
        "lenet --nopeers --step lenet --jobs=2",
    ),
    "time-irregular": (
        "benchmark",
        "alexnet-jpegs alexnet-encoded lstm-1000 mobilenet-ssd fcn-8s",
        "lstm jpegs --nopeers",
    ),
    "time-forward": ("benchmark_scripts", "", "lenet --nopeers"),
    "time-readers": ("benchmark_data", "lmdb encoded-lmdb images hdf5", "images"),
}
# What each tool always gets, on a GPU and in a rehearsal.
FLAGS = {
    "benchmark": ("--rounds=1 --device=cuda --jobs=14", "--rounds=1 --tiny"),
    "benchmark_scripts": ("--rounds=1 --device=cuda --jobs=5", "--rounds=1"),
    "benchmark_data": ("", "--batch=2 --batches=1 --cores=1"),
}
# Seconds from the start by which the tests must end, and those that a step of timings may take.
LISTED_BY, TESTED_BY, TIMED_IN = 90, 560, 550
PYTEST = "-m", "pytest", "-q", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider"
MACHINE = """
import importlib.util, os, platform, sys, torch
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, torch {torch.__version__},",
      f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
print("Absent:", [name for name in ("lmdb", "cramjam", "google_crc32c", "ruff", "triton")
                  if not importlib.util.find_spec(name)])
if sys.argv[1] == "cuda":
    assert torch.cuda.is_available(), "there is no GPU that torch can use"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {card.name}, sm_{card.major}{card.minor},",
              f"{card.total_memory / 2**30:.0f} GiB")
"""
MOST_TRACEBACKS = 8  # In a step. Its other failures get a line each.
INTERRUPTED = threading.Event()


@dataclass
class Result:
    seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[tuple[str, str]] = field(default_factory=list)  # A line, and the details.
    printed: str = ""

    def __add__(self, other: "Result") -> "Result":
        return Result(
            max(self.seconds, other.seconds),
            self.counts + other.counts,
            self.failures + other.failures,
            self.printed + other.printed,
        )


def python(arguments: list[object], deadline: float, **environment: str) -> Result:
    """At the deadline, its children end with it, and what it has printed is kept."""
    started, command = time.monotonic(), [sys.executable, "-u", *map(str, arguments)]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=out, stderr=err, process_group=0
        )
        while (code := process.poll()) is None and time.monotonic() < deadline:
            if INTERRUPTED.wait(0.05):
                break
        with suppress(subprocess.TimeoutExpired):
            process.terminate()  # A benchmark then ends its programs, which have their own groups.
            process.wait(1)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        out.seek(0)
        err.seek(0)
        printed, errors = (file.read().decode(errors="replace") for file in (out, err))
    cut_short = "was interrupted" if INTERRUPTED.is_set() else "ran out of time"
    fault = cut_short if code is None else f"ended with code {code}"
    failures = [] if code == 0 else [(fault, errors or printed)]
    return Result(time.monotonic() - started, failures=failures, printed=printed)


def pytest_runtest_logreport(report) -> None:
    """As pytest's plug-in. Its own reports come at the end, and a time limit would lose them."""
    if report.when == "call" or not report.passed:
        text = report.longrepr[2] if report.skipped else report.longreprtext
        with open(os.environ["OUTCOMES"], "a") as file:
            print(json.dumps([report.nodeid, report.outcome, text]), file=file)


def run_tests(tests: list[str], flags: list[str], deadline: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Path(folder, "outcomes")
        outcomes.touch()
        result = python(
            [*PYTEST, "-p", "tools.check_gpu", f"--basetemp={folder}/tests", *flags, *tests],
            deadline,
            OUTCOMES=str(outcomes),
            OMP_NUM_THREADS="1",
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )
        rows = [json.loads(line) for line in outcomes.read_text().splitlines()]
    counts, failures = Counter(), []
    for test, outcome, text in rows:
        counts[
            f"skipped ({text.removeprefix('Skipped: ')})" if outcome == "skipped" else outcome
        ] += 1
        if outcome == "failed":
            cause = re.search(r"^E +(.*)", text, re.MULTILINE)
            failures.append((f"{test}: {cause[1][:200] if cause else 'failed'}", text))
    finished = {test for test, _, _ in rows}
    if left := [test for test in tests if test not in finished]:
        counts["not finished"] = len(left)
        fault, details = result.failures[0] if result.failures else ("ended", result.printed)
        failures.insert(0, (f"pytest {fault} at {left[0]}", details))
    return Result(result.seconds, counts, failures or result.failures)


def run_steps(
    names: list[str], listing: str, jobs: int, rehearse: bool, deadline: float
) -> dict[str, Result]:
    tests: dict[str, list[str]] = {name: [] for name in TESTS}
    for test in re.findall(r"^tests/\S+\.py::.*", listing, re.MULTILINE):
        tests[next(name for name in TESTS if re.search(TESTS[name][0], test))].append(test)
    shares, flags, running = sum(TESTS[name][1] for name in names), [], {}
    with ThreadPoolExecutor(jobs + 1) as pool:
        for name in names:
            chosen, parts = tests[name], max(1, round(jobs * TESTS[name][1] / shares))
            if rehearse:
                chosen = chosen[-2:-1] if name == "compile" else chosen[:: len(chosen) // 3 + 1]
                flags, parts = ["--simulate-gpu"], 1
            running[name] = [
                pool.submit(run_tests, chosen[part::parts], flags, deadline)
                for part in range(min(parts, len(chosen)))
            ]
    results = {name: sum((part.result() for part in running[name]), Result()) for name in names}
    for result in results.values():
        if not (result.counts["passed"] or result.failures):
            result.failures.append(("no test ran", ""))
    return results


def run_timing(name: str, rehearse: bool, report: Path) -> Result:
    """Its results also go to a CSV file beside the report."""
    tool, *arguments = TIMINGS[name]
    words = f"{FLAGS[tool][rehearse]} {arguments[rehearse]}".split()
    file = report.resolve().with_name(f"{report.stem}-{name}.csv")
    command = ["-m", f"tools.{tool}", *words, f"--csv={file}"]
    return python(command, time.monotonic() + TIMED_IN, CAFFE_PREFIX="")


def render(results: dict[str, Result], rehearse: bool) -> str:
    lines = ["# A rehearsal on the CPU" if rehearse else "# The check of a GPU", ""]
    lines += [
        results["machine"].printed,
        "| Step | Result | Seconds | Tests |",
        "|---|---|--:|---|",
    ]
    for name, result in results.items():
        counts = ", ".join(f"{count} {outcome}" for outcome, count in result.counts.items())
        verdict = "FAILED" if result.failures else "passed"
        lines.append(f"| {name} | {verdict} | {result.seconds:.0f} | {counts} |")
    for name in filter(results.__contains__, TIMINGS):
        lines += ["", f"## {name}", "", results[name].printed]
    for name, result in results.items():
        lines += ["", f"## Failures of {name}", ""] if result.failures else []
        for index, (line, details) in enumerate(result.failures):
            lines.append(f"- {line}")
            if index < MOST_TRACEBACKS:
                lines += ["", *(f"      {row}" for row in details[-4000:].splitlines()), ""]
    return "\n".join(lines) + "\n"


@click.command(help=__doc__)
@click.argument("steps", nargs=-1, type=click.Choice([*TESTS, *TIMINGS]))
@click.option("--report", type=Path, default=ROOT / "build" / "check-gpu.md", show_default=True)
@click.option("--rehearse", is_flag=True, help="Take every step on the CPU, at a tiny size.")
@click.option(
    "--jobs",
    type=click.IntRange(1),
    default=min(os.cpu_count() or 1, 16),
    help="About how many processes share the GPU; by default, one for each core, up to 16.",
)
def main(steps: tuple[str, ...], report: Path, rehearse: bool, jobs: int) -> None:
    steps = steps or (*TESTS, *(TIMINGS if rehearse else ()))
    results, started = {}, time.monotonic()
    report.parent.mkdir(parents=True, exist_ok=True)

    def by(seconds: int) -> float:
        return started + seconds * (3 if rehearse else 1)  # A rehearsal does not test speed.

    def record(new: dict[str, Result]) -> None:
        results.update(new)
        report.write_text(render(results, rehearse))
        for name, result in new.items():
            print(f"{name}: {'FAILED' if result.failures else 'passed'}", file=sys.stderr)

    record({"machine": python(["-c", MACHINE, "cpu" if rehearse else "cuda"], by(LISTED_BY))})
    if not results["machine"].failures:
        if names := [name for name in TESTS if name in steps]:
            listing = python([*PYTEST, "--collect-only"], by(LISTED_BY))
            record({"collection": listing})
            record(run_steps(names, listing.printed, jobs, rehearse, by(TESTED_BY)))
        names = [name for name in TIMINGS if name in steps]
        with ThreadPoolExecutor(jobs if rehearse else 1) as pool:
            timed = pool.map(lambda name: run_timing(name, rehearse, report), names)
            for name, result in zip(names, timed, strict=True):
                record({name: result})
    # The failures' details may be long, and would push the rest off the screen.
    print(
        render(results, rehearse).partition("\n## Failures")[0], f"The report is {report}", sep="\n"
    )
    sys.exit(any(result.failures for result in results.values()))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # The report is still written.
        signal.signal(number, lambda *_: INTERRUPTED.set())
    main(prog_name="tools/check-gpu")
