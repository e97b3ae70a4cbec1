"""Where a command's log goes: stderr, a file, or a folder in glog's manner."""

import getpass
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from caffelike import __version__, glog
from caffelike.cli.gflags import Switch
from caffelike.errors import error_context
from caffelike.files import LogFile, set_aside


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Also closes the log files that the command opens, after they have got its last error."""
    glog.stderr.setLevel(logging.INFO)
    with ExitStack() as stack, glog.logging_to(glog.stderr):
        stack.callback(glog.stderr.setFormatter, glog.Formatter())
        yield


@dataclass(frozen=True)
class LogFiles:
    file: str | None
    folder: str | None
    # A restarted run adds to its log.
    append: bool = False

    def open(self, machine: str = "", *, overwrite: bool = False) -> None:
        """`machine` ends the first line, which names the version."""
        with glog.collected_warnings() as warnings:
            if self.file:
                append = self.append and not overwrite
                with error_context(f"--log {self.file}"):
                    glog.logger.addHandler(LogFile(self.file, overwrite=overwrite, append=append))
            if self.folder:
                with error_context(f"-log_dir {self.folder}"):
                    _open_glog_file(self.folder)
        glog.note(f"caffelike {__version__}{machine}")
        for warning in warnings:
            glog.warn(warning)


def _open_glog_file(folder: str) -> None:
    """Under the names that Caffe's log has, which is where users' scripts look."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        user = "invalid-user"
    stamp = time.strftime("%Y%m%d-%H%M%S")
    name = f"caffe.{socket.gethostname()}.{user}.log.INFO.{stamp}.{os.getpid()}"
    glog.logger.addHandler(LogFile(os.path.join(folder, name)))
    link = os.path.join(folder, "caffe.INFO")
    with suppress(OSError):  # Not every file system has links, and another run may be quicker.
        if os.path.islink(link):
            os.remove(link)
        set_aside(link)
        os.symlink(name, link)


def log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --log and glog's flags. The command gets `logs`, to open once its flags are checked."""

    @click.option("--log", metavar="FILE", help="Write the log to FILE as well.")
    @click.option(
        "--log_dir", metavar="DIR", envvar="GLOG_log_dir", help="Write the log into DIR as well."
    )
    @click.option(
        "--minloglevel",
        type=int,
        default=0,
        envvar="GLOG_minloglevel",
        help="Log only from this level up: 0 for information, 1 for warnings, 2 for errors.",
    )
    @click.option("--logtostderr", cls=Switch, envvar="GLOG_logtostderr", help="Ignore --log_dir.")
    @click.option(
        "--alsologtostderr",
        cls=Switch,
        default=True,
        help="With --log_dir, log to stderr too. If this is turned off, only errors go there.",
    )
    @wraps(command)
    def with_logs(
        log: str | None,
        log_dir: str | None,
        minloglevel: int,
        logtostderr: bool,
        alsologtostderr: bool,
        **others: Any,
    ) -> None:
        glog.logger.setLevel(glog.SEVERITIES[min(max(minloglevel, 0), len(glog.SEVERITIES) - 1)])
        if not (logtostderr or alsologtostderr):
            glog.stderr.setLevel(logging.ERROR)
        command(logs=LogFiles(log, None if logtostderr else log_dir), **others)

    return with_logs
