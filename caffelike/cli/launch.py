"""Starting one process for each of several devices.

torch's `elastic_launch` will not do: it answers SIGINT and SIGHUP by ending every rank, whatever
--sigint_effect and --sighup_effect say, and kills a rank whose last snapshot takes over 30 s.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from caffelike.cli.signals import STOP_SIGNALS, exit_code, handling
from caffelike.errors import refuse_on_windows
from caffelike.solvers.watchdog import GRACE_SECONDS

_POLL_SECONDS = 0.1


def launch(arguments: Sequence[str], count: int) -> int:
    """Run our own command line again for each rank, as torchrun would. Return the exit code."""
    refuse_on_windows("train on several devices", "it stops its ranks by signals")
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(count), "CAFFELIKE_RENDEZVOUS": Path(folder, "store").as_uri()}
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "caffelike", *arguments],
                env=threads
                | os.environ
                | shared
                | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            )
            for rank in range(count)
        ]
        try:
            with handling(STOP_SIGNALS, lambda number, _: ranks[0].send_signal(number)):
                return _await(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def _await(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The first failure is the cause of the others."""
    failure, deadline = 0, float("inf")
    while True:
        codes = [rank.poll() for rank in ranks]
        if not failure and any(codes):
            failure, deadline = min(filter(None, codes)), time.monotonic() + GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return failure if failure >= 0 else exit_code(-failure)
        time.sleep(_POLL_SECONDS)
