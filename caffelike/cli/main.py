"""The `caffelike` command."""

import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from caffelike import __version__, glog
from caffelike.cli import log_tools
from caffelike.cli.convert import convert_mnist
from caffelike.cli.gflags import to_click_arguments
from caffelike.cli.logs import log_to_stderr
from caffelike.cli.train import train
from caffelike.errors import CaffelikeError

_INTERRUPTED = 130


@click.group(commands=[train, convert_mnist, *log_tools.COMMANDS])
@click.version_option(__version__, message="caffelike %(version)s")
def caffelike() -> None:
    """Run Caffe projects on PyTorch.

    Flags are taken as Caffe takes them: with one dash or two, before or after the command.
    """


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit code."""
    with log_to_stderr():
        try:
            translated = to_click_arguments(caffelike, arguments)
            return caffelike.main(translated, "caffelike", standalone_mode=False) or 0
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except click.Abort:
            return _INTERRUPTED
        except CaffelikeError as error:
            glog.note(str(error), logging.CRITICAL)
            return error.exit_code


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
