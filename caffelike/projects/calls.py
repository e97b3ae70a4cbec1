"""Where a project's scripts expect Caffe's programs. The scripts are only read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from caffelike.projects.launchers import PROGRAMS, is_own_script
from caffelike.projects.listing import head, is_shell_script

_ASSIGNMENT = re.compile(r"\s*(?:export\s+|local\s+)?(\w+)\s*[:?]?=\s*([^\s;]*)\s*(?:[;#].*)?")
_OWN_FOLDER = re.compile(
    r"""\$\(\s*dirname\s+["']?\$\{?(0|BASH_SOURCE(\[0\])?)\}?["']?\s*\)|`dirname "?\$0"?`"""
)
_WORKING_FOLDER = re.compile(r"\$\(pwd\)|`pwd`|\$\{?PWD\b\}?")
_VARIABLE = re.compile(r"\$(?:[{(](\w+)(?::?[-=]([^}]*))?[})]|(\w+))")
_PATH = re.compile(r"(?<![^\s'\"=(`!;&|])([\w.~${}%+@/-]*/)(\w+)(\.bin)?(?![\w./-])([ \t]+\w+)?")
_JOINED = re.compile(r"""['"]\s*,\s*['"](?=tools['"]|[\w.]+['"]\s*\))""")
_BUILT = re.compile(r"(^|/)(\.?build\w*/(tools|examples/[\w/]+|install/bin)|distribute/bin)/$")
# What may stand between the start of a command and its program.
_BEFORE_PROGRAM = re.compile(
    r"[\s@!{]*((\w+=\S*|if|then|else|elif|do|while|until)\s+)*"
    r"((exec|env|time|timeout|nohup|nice|sudo|xargs|gdb|srun|mpirun|mpiexec)\s+(\S+\s+)*)?"
)
_STARTS_PROCESS = re.compile(r"\b(system|[pP]open|call|check_output|check_call|run)\W*$")
_HANDLES_FILES = re.compile(r"\b(mkdir|makedirs|cd|cp|mv|rm|ln|ls|cat|touch|tee)\b|>")
_LONGEST_LINE = 2000  # A notebook holds pictures.
_COMMANDS = ("train", "test", "time", "device_query")


class Call(NamedTuple):
    program: str
    place: Path
    # The variable from outside the script with which the path began. It must name the root.
    variable: str | None = None


def may_call(file: Path) -> bool:
    is_text = file.suffix in (".py", ".ipynb", ".md", ".mk") or file.name in ("Makefile", "README")
    return is_text or is_shell_script(file)


def calls_in(file: Path, root: Path) -> Iterator[Call]:
    """Also of programs in a build folder that are a fork's own."""
    variables = {"HOME": "~"}
    folder: Path | None = None
    is_shell = is_shell_script(file)
    for line in re.sub(r"(?m)^([^#\n]*)\\\n", r"\1 ", head(file)).splitlines():
        if line.lstrip().startswith("#") or len(line) > _LONGEST_LINE:
            continue
        line = _OWN_FOLDER.sub(lambda _: "${0}", _JOINED.sub("/", line))
        line = _expand(_WORKING_FOLDER.sub(".", line), variables)
        if is_shell:
            line = re.sub("[\"']", "", line)
            if moved := re.match(r"\s*cd\s+([^\s;&]+)", line):
                folder = _place(moved[1], folder or _working_folder(file, root, line), file, root)
        if assigned := _ASSIGNMENT.fullmatch(line):
            variables[assigned[1]] = assigned[2].strip("\"'")
        for found in _PATH.finditer(line):
            start, name, ending, following = found.groups("")
            if file.suffix == ".md" and not _BUILT.search(start):
                continue
            if _is_program(start, name, bool(ending), following.strip()) and _is_called(found):
                here = folder or _working_folder(file, root, f"{start} {line}")
                variable = re.match(r"\$\{?([A-Za-z_]\w*)\}?/(?!\.\.)", start)
                place = _place(start + name + ending, here, file, root)
                if not is_own_script(place):
                    yield Call(name, place, variable and variable[1])


def _expand(line: str, variables: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        return variables.get(found[1] or found[3], found[2] or found[0])[:1000]

    return _VARIABLE.sub(value, line)


def _is_program(start: str, name: str, has_ending: bool, following: str) -> bool:
    if start.startswith("//"):  # Part of an address.
        return False
    if name == "caffe":  # Also the name of many folders.
        return has_ending or following in _COMMANDS or start.endswith(("tools/", "bin/"))
    if name in PROGRAMS:
        return has_ending or name not in ("classification", "test_net", "train_net")
    return bool(_BUILT.search(start))


def _is_called(path: re.Match[str]) -> bool:
    """Whether the line starts the program, since a folder or an output may have its name."""
    before, after = path.string[: path.start()], path.string[path.end(3 if path[3] else 2) :]
    command = re.split(r"[;&|(`'\"]", before)[-1]
    if _HANDLES_FILES.search(re.split("[;&|]", before)[-1]):
        return False
    if _BUILT.search(path[1]) or path[1].endswith(("tools/", "bin/")):
        return True
    if path[2] == "caffe" and (path[4] or "").strip() in _COMMANDS:
        return True
    has_arguments = after[:1].isspace()
    return bool(
        (has_arguments and _BEFORE_PROGRAM.fullmatch(command)) or _STARTS_PROCESS.search(before)
    )


def _working_folder(file: Path, root: Path, line: str) -> Path:
    """Most scripts are started from the top of their Caffe, and some from their own folder."""
    tops = (at for at in file.parents if at.is_relative_to(root) and (at / "src/caffe").is_dir())
    top = next(tops, root)
    words = re.findall(r"[\w./-]+\.\w+", line)
    is_near = any(
        os.path.exists(file.parent / word) and not os.path.exists(top / word) for word in words
    )
    return file.parent if is_near or line.startswith("..") else top


def _place(written: str, folder: Path, file: Path, root: Path) -> Path:
    """What the script takes from elsewhere, as in $CAFFE_ROOT/build, is taken for the root."""
    if own := re.match(r"\$\{0\}|[${%][^/]*(?=/\.\.)", written):
        return Path(os.path.normpath(f"{file.parent}{written[own.end() :]}"))
    if found := re.match(r".*[${}%][^/]*/?|/(?=\.?build|tools/)", written):
        top = _working_folder(file, root, "")
        rest = written[found.end() :]
        return Path(os.path.normpath(top / (rest if "/" in rest else f"build/tools/{rest}")))
    return Path(os.path.normpath(folder / os.path.expanduser(written)))
