"""The `caffelike` command."""

import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from caffelike import __version__, glog, hooks
from caffelike.cli import annoset, convert, definitions, export_tools, log_tools, probes, run_net
from caffelike.cli.compare import compare
from caffelike.cli.devices import begin_startup, device_query, end_startup
from caffelike.cli.diff import diff
from caffelike.cli.env import env
from caffelike.cli.evaluate import evaluate
from caffelike.cli.gflags import to_click_arguments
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
    *(compare, diff, env, evaluate, predict, shim, sweep, zoo),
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


# The commands by job, each with an example, for --help.
JOBS = {
    "Main commands": {
        "train": "--solver solver.prototxt --snapshot latest",
        "export": "--weights w.caffemodel -o net.onnx",
        "port": "--solver solver.prototxt --weights w.caffemodel -o ported",
        "compare": "--model deploy.prototxt --weights w.caffemodel mine.py:Net",
        "diff": "original.log new.log",
        "run": "demo.py --its-own-flag",
        "check": "solver.prototxt",
    },
    "Use a model": {
        "test": "--model train_val.prototxt --weights w.caffemodel --iterations 100",
        "evaluate": "--solver solver.prototxt -o scores",
        "predict": "--weights w.caffemodel shoe.png",
        "extract-features": "w.caffemodel val.prototxt fc7 features 10 lmdb",
    },
    "Read logs": {
        "plot": "original.log new.log -o curves.png",
        "parse-log": "train.log tables",
    },
    "Look into a net": {
        "draw": "deploy.prototxt -o net.svg",
        "inspect": "--model train_val.prototxt --type Convolution",
        "gradcheck": "--model train_val.prototxt",
        "time": "--model deploy.prototxt --iterations 10",
        "device-query": "--gpu 0",
    },
    "Compare training methods": {
        "zoo": "resnet-20 --train train_lmdb --test val_lmdb",
        "sweep": "--solver solver.prototxt --vary type=SGD,Adam --seed 1,2 -o study",
    },
    "Make data, and update old projects": {
        "convert-imageset": "photos train_lmdb --validation val_lmdb",
        "convert-mnist": "train-images-idx3-ubyte train-labels-idx1-ubyte train_lmdb",
        "convert-cifar": "cifar-10-batches-bin cifar10 lmdb",
        "compute-image-mean": "train_lmdb mean.binaryproto",
        "convert-annoset": "--anno_type=detection --label_map_file=map.prototxt VOC/ list.txt lmdb",
        "create-label-map": "--include_background classes.txt map.prototxt",
        "get-image-size": "VOC/ test.txt test_name_size.txt",
        "upgrade": "old.prototxt new.prototxt",
        "env": "add 2.7 progressbar",
        "shim": "&& examples/mnist/train_lenet.sh",
    },
}


def _summary(command: click.Command) -> str:
    """The whole first paragraph of its help. click's own would be cut off."""
    return " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())


class _GroupByJob(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            with formatter.section(job):
                rows = [(name.ljust(width), _summary(self.commands[name])) for name in names]
                formatter.write_dl(rows)


@click.group(
    commands=[*_PLAIN_COMMANDS, *_GLOG_COMMANDS],
    cls=_GroupByJob,
    context_settings={"show_default": True},
)
@click.version_option(__version__, message="caffelike %(version)s")
def caffelike() -> None:
    """Run Caffe projects on PyTorch.

    Flags are taken as Caffe takes them: with one dash or two, before or after the command.
    """
    name = click.get_current_context().invoked_subcommand
    if any(command.name == name for command in _PLAIN_COMMANDS):
        glog.stderr.setFormatter(glog.PlainFormatter())


mark_paths(caffelike)
for examples in JOBS.values():
    for name, example in examples.items():
        caffelike.commands[name].epilog = f"\b\nExample:\n  caffelike {name} {example}"


def _prepare_python_layer(mapping: dict[str, str]) -> None:
    """A command has the process to itself, so a Python layer gets what a script does."""
    from caffelike import pycaffe
    from caffelike.pycaffe.client.caffelike_startup import cython, path_map

    pycaffe.install()
    cython.install()
    path_map.install(mapping)


hooks.BEFORE_PYTHON_LAYER.append(_prepare_python_layer)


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
