"""The `caffelike` command."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from caffelike import __version__, glog
from caffelike.cli import (
    annoset,
    convert,
    definitions,
    experiment_tools,
    export_tools,
    log_tools,
    run_net,
    startup,
    run as user_code,
)
from caffelike.cli.compare import compare
from caffelike.cli.devices import device_query
from caffelike.cli.gflags import to_click_arguments
from caffelike.cli.help import GroupByJob
from caffelike.cli.logs import log_to_stderr
from caffelike.cli.outputs import expand_homes, reporting_system_errors
from caffelike.cli.shim import shim
from caffelike.cli.signals import exit_code
from caffelike.cli.train import train
from caffelike.errors import CaffelikeError
from caffelike.files import own_files


@click.group(
    cls=GroupByJob,
    commands=[
        train,
        compare,
        device_query,
        shim,
        *annoset.COMMANDS,
        *convert.COMMANDS,
        *definitions.COMMANDS,
        *experiment_tools.COMMANDS,
        *export_tools.COMMANDS,
        *log_tools.COMMANDS,
        *run_net.COMMANDS,
        *user_code.COMMANDS,
    ],
)
@click.version_option(__version__, message="caffelike %(version)s")
def caffelike() -> None:
    """Run Caffe projects on PyTorch.

    Flags are taken as Caffe takes them: with one dash or two, before or after the command.
    """


expand_homes(caffelike)


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit code."""
    own_files.clear()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # Names may be in any encoding.
    with log_to_stderr():
        try:
            translated = to_click_arguments(caffelike, arguments)
            with reporting_system_errors():
                code = caffelike.main(translated, "caffelike", standalone_mode=False, obj=arguments)
            return code or 0
        except click.ClickException as error:
            with suppress(OSError):
                error.show()
            return error.exit_code
        except click.Abort:
            return exit_code(signal.SIGINT)
        except CaffelikeError as error:
            glog.note(str(error), logging.CRITICAL)
            return error.exit_code


def main() -> NoReturn:
    # As an exception, so that half-written files are cleared away.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(exit_code(number)))
    startup.begin()
    try:
        sys.exit(run(sys.argv[1:]))
    finally:
        startup.end()
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            try:
                if not stream.closed:
                    stream.flush()
            except OSError:  # Python would try again as it exits, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
