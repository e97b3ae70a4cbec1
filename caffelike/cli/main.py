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

from caffelike import __version__, glog, hooks, pycaffe
from caffelike.cli import annoset, convert, definitions, export_tools, log_tools, probes, run_net
from caffelike.cli.compare import compare
from caffelike.cli.devices import begin_startup, device_query, end_startup
from caffelike.cli.diff import diff
from caffelike.cli.evaluate import evaluate
from caffelike.cli.gflags import to_click_arguments
from caffelike.cli.help import GroupByJob
from caffelike.cli.logs import log_to_stderr
from caffelike.cli.outputs import mark_paths, reporting_system_errors
from caffelike.cli.predict import predict
from caffelike.cli.run import run as run_script
from caffelike.cli.shim import shim
from caffelike.cli.signals import exit_code
from caffelike.cli.sweep import sweep
from caffelike.cli.train import train
from caffelike.cli.zoo import zoo
from caffelike.errors import CaffelikeError
from caffelike.files import own_files

# Scripts may read the lines of Caffe's own programs, so those keep glog's prefix.
_PLAIN_COMMANDS = [
    *(compare, diff, evaluate, predict, shim, sweep, zoo),
    *(definitions.check, definitions.draw, export_tools.export, export_tools.port),
    *(log_tools.parse_log, log_tools.plot, probes.gradcheck, probes.inspect),
]
_GLOG_COMMANDS = [
    *(train, device_query, run_script, definitions.upgrade),
    *(run_net.test, run_net.time, run_net.extract_features),
    *(convert.convert_mnist, convert.convert_cifar, convert.convert_imageset),
    convert.compute_image_mean,
    *annoset.COMMANDS,
]


@click.group(cls=GroupByJob, commands=[*_PLAIN_COMMANDS, *_GLOG_COMMANDS])
@click.version_option(__version__, message="caffelike %(version)s")
def caffelike() -> None:
    """Run Caffe projects on PyTorch.

    Flags are taken as Caffe takes them: with one dash or two, before or after the command.
    """
    name = click.get_current_context().invoked_subcommand
    if any(command.name == name for command in _PLAIN_COMMANDS):
        glog.stderr.setFormatter(glog.PlainFormatter())


mark_paths(caffelike)
# A command has the process to itself, so a Python layer gets all that a script does.
hooks.BEFORE_PYTHON_LAYER.append(lambda: pycaffe.install())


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
    begin_startup()
    try:
        sys.exit(run(sys.argv[1:]))
    finally:
        end_startup()
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            try:
                if not stream.closed:
                    stream.flush()
            except OSError:  # Python would try again as it exits, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
