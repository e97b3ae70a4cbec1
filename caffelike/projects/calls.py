"""Where a project's scripts expect Caffe's programs, and which files they give to programs."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from caffelike.projects.launchers import PROGRAMS, is_own_script
from caffelike.projects.listing import is_shell_script
from caffelike.projects.shell import GUESS, OWN, START, Command, commands, top_of, working_folder

FILE_ENDINGS = (".prototxt", ".pt", ".caffemodel", ".solverstate", ".binaryproto", ".py", ".sh")
_PATH = re.compile(r"(?<![^\s'\"=(`!;&|])([\w.~${}%+@/-]*/)(\w+)(\.bin)?(?![\w./-])([ \t]+\w+)?")
_BUILT = re.compile(r"(^|/)(\.?build\w*/(tools|examples/[\w/]+|install/bin)|distribute/bin)/$")
_STARTERS = "exec|env|time|timeout|nohup|nice|sudo|xargs|gdb|srun|mpirun|mpiexec"
# What may stand between the start of a command and its program.
_BEFORE_PROGRAM = re.compile(
    r"[\s@!{]*((\w+=\S*|if|then|else|elif|do|while|until)\s+)*"
    rf"(({_STARTERS})\s+(\S+\s+)*)?"
)
_STARTS_PROCESS = re.compile(r"\b(system|[pP]open|call|check_output|check_call|run)\W*$")
_HANDLES_FILES = re.compile(r"\b(mkdir|makedirs|cd|cp|mv|rm|ln|ls|cat|touch|tee)\b|>")
_COMMANDS = ("train", "test", "time", "device_query")
# How many of a program's first arguments name its inputs. The others name outputs.
_INPUTS = {
    "classification": 5, "compute_image_mean": 1, "convert_annoset": 2, "convert_cifar_data": 1,
    "convert_imageset": 2, "convert_mnist_data": 2, "convert_mnist_siamese_data": 2,
    "extract_features": 2, "finetune_net": 2, "test_net": 2, "train_net": 2,
}  # fmt: skip
_SWITCH = re.compile(r"--?(no)?(shuffle|gray|encoded|check_\w+)|-.*=.*")


class Call(NamedTuple):
    program: str
    place: Path
    # The variable from outside the script with which the path began. It must name the root.
    variable: str | None
    # Whether a shell starts it, and no other program. Only then can `run` stand in for it.
    is_direct: bool


class Use(NamedTuple):
    """A file that a shell script reads, and the folder in which it does so."""

    place: Path
    folder: Path
    # Whether the script fails without it.
    is_certain: bool


def may_call(file: Path) -> bool:
    is_text = file.suffix in (".py", ".ipynb", ".md", ".mk") or file.name in ("Makefile", "README")
    return is_text or is_shell_script(file)


class Script:
    def __init__(self, file: Path, root: Path) -> None:
        self._file, self._root = file, root
        self.commands = list(commands(file))
        if file.suffix == ".md":
            self.commands = [each for each in self.commands if "build" in each.text]

    @cached_property
    def folder(self) -> Path:
        """The one in which it must be started."""
        words = ((x, word) for x in self.commands for word in re.findall(r"[\w./+${}~-]+", x.text))
        return working_folder(
            self._file, self._root, (x.path(word).replace(START, ".") for x, word in words)
        )

    def calls(self) -> Iterator[Call]:
        """Also of programs in a build folder that are a fork's own."""
        is_shell = is_shell_script(self._file)
        for command in self.commands:
            line = " ".join(command.words) if is_shell else command.text
            for found in _PATH.finditer(line.replace(GUESS, "")):
                start, name, ending, following = found.groups("")
                if self._file.suffix == ".md" and not _BUILT.search(start):
                    continue
                if _is_program(start, name, bool(ending), following.strip()) and _is_called(found):
                    variable = re.match(r"\$\{?([A-Za-z]\w*)\}?/(?!\.\.)", start)
                    place = self._place(command.path(start + name + ending).replace(GUESS, ""))
                    if not is_own_script(place):
                        is_direct = is_shell and not re.search(rf"(^|\s)({_STARTERS})\s", line)
                        yield Call(name, place, variable and variable[1], is_direct)

    def files(self) -> tuple[list[Use], set[str]]:
        """Those that it reads by a path that is known, and the names of those that it may write."""
        uses, written, started = [], set[str](), set[str]()
        for command in self.commands:
            program, inputs, others = _arguments(command)
            written.update(Path(word).name for word in others)
            for word in inputs:
                path = command.path(word)
                is_known = not re.search(
                    rf"[$`*?{GUESS}]|://", path.removeprefix(OWN).removeprefix(START)
                )
                if is_known and not (started and "_iter_" in Path(word).name):
                    # Another script may write any file.
                    is_certain = {
                        program,
                        *started,
                    } <= PROGRAMS.keys() and not command.is_conditional
                    uses.append(Use(self._place(path), self._place(command.folder), is_certain))
            started.update([program] if program else [])
        return uses, written

    def _place(self, written: str) -> Path:
        """What the script takes from elsewhere, as in $CAFFE_ROOT/build, is taken for the top."""
        written = written.replace(START, ".")
        if own := re.match(r"\$\{0\}|[${%][^/]*(?=/\.\.)", written):
            return Path(os.path.normpath(f"{self._file.parent}{written[own.end() :]}"))
        if found := re.match(r".*[${}%][^/]*/?|/(?=\.?build|tools/)", written):
            top, rest = top_of(self._file, self._root), written[found.end() :]
            return Path(os.path.normpath(top / (rest if "/" in rest else f"build/tools/{rest}")))
        return Path(os.path.normpath(self.folder / os.path.expanduser(written)))


def _arguments(command: Command) -> tuple[str, list[str], list[str]]:
    """The program of Caffe's or script that it starts, that one's inputs, and what it may write."""
    started, _, redirected = command.text.partition(">")
    words, outputs = (command._replace(text=text).words for text in (started, redirected))
    for at, word in enumerate(words):
        program = Path(word).name.removesuffix(".bin")
        before = "".join(f"{each} " for each in words[:at]).lstrip("(")
        is_started = program in PROGRAMS and _BEFORE_PROGRAM.fullmatch(before)
        is_script = program.endswith((".py", ".sh")) and not _HANDLES_FILES.search(before)
        if not (is_started or is_script) or re.match(r"\w+=", word) or "echo" in words[:at]:
            continue
        if program in _INPUTS:
            values = [
                value
                for flag, value in zip(words[at:], words[at + 1 :], strict=False)
                if value[:1] != "-" and (flag[:1] != "-" or _SWITCH.fullmatch(flag))
            ]
            return program, values[: _INPUTS[program]], [*values[_INPUTS[program] :], *outputs]
        names = (name for each in words[at:] for name in re.split("[=,]", each.rstrip(")")))
        return program, [name for name in names if name.endswith(FILE_ENDINGS)], outputs
    is_harmless = re.match(r"echo |(export )?\w+=", command.text)
    return "", [], outputs if is_harmless else [*words, *outputs]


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
