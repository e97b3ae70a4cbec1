"""Shell scripts with the names of Caffe's programs, and of Python, that start caffelike."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from caffelike.compat.interpreters import VARIABLE
from caffelike.errors import error_context
from caffelike.files import write_whole
from caffelike.projects.listing import head

# Caffe's programs, and the module and arguments for each, in the shell's words.
PROGRAMS = {
    "caffe": 'caffelike "$@"',
    "classification": 'caffelike.cli.examples classification "$@"',
    "compute_image_mean": 'caffelike compute-image-mean "$@"',
    "convert_cifar_data": 'caffelike convert-cifar "$@"',
    "convert_imageset": 'caffelike convert-imageset --skip-unreadable "$@"',
    "convert_mnist_data": 'caffelike convert-mnist "$@"',
    "convert_mnist_siamese_data": 'caffelike.cli.examples convert-mnist-pairs "$@"',
    "extract_features": 'caffelike extract-features "$@"',
    "upgrade_net_proto_binary": 'caffelike upgrade "$@"',
    "upgrade_net_proto_text": 'caffelike upgrade "$@"',
    "upgrade_solver_proto_text": 'caffelike upgrade "$@"',
    # SSD's.
    "convert_annoset": 'caffelike convert-annoset --skip-unreadable "$@"',
    "create_label_map": 'caffelike create-label-map "$@"',
    "get_image_size": 'caffelike get-image-size "$@"',
    # From before the caffe program.
    "train_net": 'caffelike train --solver "$1" ${2:+--snapshot "$2"}',
    "finetune_net": 'caffelike train --solver "$1" --weights "$2"',
    "test_net": 'caffelike test --model "$1" --weights "$2" --iterations "$3"'
    ' $([ "$4" = GPU ] && echo --gpu "${5:-0}")',
}
# Caffe's Makefile builds each program under two names.
FILE_NAMES = [program + ending for program in PROGRAMS for ending in ("", ".bin")]
# The names of Python, and the version that each asks for.
PYTHONS = {"python": "", "python2": "2", "python2.7": "2", "python3": "3", "python3.6": "3.6"}


def launcher(name: str) -> bytes:
    program, python = name.removesuffix(".bin"), shlex.quote(sys.executable)
    # -P keeps a project's own files from standing in for modules that we import.
    start = f"exec {python} -P -m"
    if program in PROGRAMS:
        return os.fsencode(f"#!/bin/sh\n{start} {PROGRAMS[program]}\n")
    version = f'--python "${{{VARIABLE}:-{PYTHONS[program]}}}"'
    return os.fsencode(
        f'#!/bin/sh\n[ $# = 0 ] && set -- -\n{start} caffelike run {version} -- "$@"\n'
    )


class PythonCall(NamedTuple):
    """The words after `python`."""

    flags: list[str]
    # "-c", "-m" or "-", or nothing for a script.
    kind: str
    target: str
    arguments: list[str]

    @property
    def words(self) -> list[str]:
        return [*self.flags, *filter(None, (self.kind, self.target)), *self.arguments]

    @property
    def file(self) -> Path | None:
        """Where it enters the project."""
        stem = self.target.replace(".", "/")
        places = {"": [self.target], "-m": [f"{stem}.py", f"{stem}/__main__.py"]}.get(self.kind, [])
        return next((Path(place) for place in places if os.path.isfile(place)), None)


def read_call(words: Sequence[str]) -> PythonCall:
    flags, rest = list[str](), list(words)
    while rest and (found := re.fullmatch(r"(?s)-(?=.)([^cmQWX-]*)([cmQWX]?)(.*)", rest[0])):
        del rest[0]
        switches, letter, value = found.groups()
        value = value or (rest.pop(0) if letter and rest else "")
        if letter in ("c", "m"):
            return PythonCall(
                [*flags, f"-{switches}"] if switches else flags, f"-{letter}", value, rest
            )
        flags.append(f"-{switches}{letter}{value}")
    if not rest or rest[0] == "-":
        return PythonCall(flags, "-", "", rest[1:])
    return PythonCall(flags, "", rest[0], rest[1:])


def is_launcher(path: Path) -> bool:
    """Whether `shim` wrote the file, for this installation or another."""
    return bool(re.fullmatch(r"#!/bin/sh\nexec .* -P -m caffelike.*\n", _start(path)))


def is_own_script(path: Path) -> bool:
    """Caffe's programs are compiled, so a script with the name of one is the project's own."""
    return _start(path).startswith("#!") and not is_launcher(path)


def _start(path: Path) -> str:
    return head(path, 5000) if os.path.isfile(path) else ""


def write_launcher(path: Path) -> None:
    """A file that is there already goes to a backup."""
    script = launcher(path.name)
    with error_context(str(path.parent)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (path.is_file() and path.read_bytes() == script):
            write_whole({str(path): [script]})
        if path.is_file():
            path.chmod(0o755)


@contextmanager
def on_path(*, with_pythons: bool = True) -> Iterator[None]:
    """For the processes that start meanwhile, `caffe` means us, and `python` `caffelike run`."""
    before = os.environ.get("PATH", os.defpath)
    with TemporaryDirectory(prefix="caffelike-") as folder:
        for name in [*FILE_NAMES, *PYTHONS] if with_pythons else FILE_NAMES:
            Path(folder, name).write_bytes(launcher(name))
            Path(folder, name).chmod(0o755)
        os.environ["PATH"] = folder + os.pathsep + before
        try:
            yield
        finally:
            os.environ["PATH"] = before
