"""`caffelike shim`."""

import os
import shlex
import sys
from pathlib import Path

import click

from caffelike import glog
from caffelike.errors import error_context, refuse_on_windows
from caffelike.files import write_whole

# Caffe's programs, and our arguments for each, in the shell's words.
_PROGRAMS = {
    "caffe": '"$@"',
    "compute_image_mean": 'compute-image-mean "$@"',
    "convert_cifar_data": 'convert-cifar "$@"',
    "convert_imageset": 'convert-imageset --skip-unreadable "$@"',
    "convert_mnist_data": 'convert-mnist "$@"',
    "extract_features": 'extract-features "$@"',
    "upgrade_net_proto_binary": 'upgrade "$@"',
    "upgrade_net_proto_text": 'upgrade "$@"',
    "upgrade_solver_proto_text": 'upgrade "$@"',
    # SSD's.
    "convert_annoset": 'convert-annoset --skip-unreadable "$@"',
    "create_label_map": 'create-label-map "$@"',
    "get_image_size": 'get-image-size "$@"',
    # From before the caffe program.
    "train_net": 'train --solver "$1" ${2:+--snapshot "$2"}',
    "finetune_net": 'train --solver "$1" --weights "$2"',
}


@click.command()
@click.argument("folder")
def shim(folder: str) -> None:
    """Write launchers with the names of Caffe's programs, so that old scripts run unedited."""
    refuse_on_windows("shim", "it writes scripts for sh")
    with error_context(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for program, arguments in _PROGRAMS.items():
            # -P keeps a project's own files from standing in for modules that we import.
            line = f"exec {shlex.quote(sys.executable)} -P -m caffelike {arguments}"
            script = os.fsencode(f"#!/bin/sh\n{line}\n")
            for path in (Path(folder, program), Path(folder, f"{program}.bin")):
                if not (path.is_file() and path.read_bytes() == script):
                    write_whole({str(path): [script]})
                if path.is_file():
                    path.chmod(0o755)
    glog.note(f"Wrote {', '.join(_PROGRAMS)} into {folder}, each also with .bin")
