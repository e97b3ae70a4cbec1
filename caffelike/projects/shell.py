"""The commands of a script, with its variables and `cd` followed. The script is only read."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from caffelike.projects.listing import head, is_shell_script

# They stand for the script's own folder, and for the one in which it starts.
OWN, START = "${0}", "${.}"
# It marks a value that a branch has set, and so is only a guess after that branch.
GUESS = "\0"

_QUOTED = r""""[^"]*"|'[^']*'"""
_WORD = re.compile(rf"(?:{_QUOTED}|\S)+")
_COMMAND = re.compile(rf"(?P<comment>(?<!\S)#.*)|;;|(?:{_QUOTED}|(?<=\S)#|[^;&|#])+")
_ASSIGNMENT = re.compile(rf"(?:export\s+|local\s+)?(\w+)\s*[:?]?=\s*((?:{_QUOTED}|\S)*)(.*)")
_MOVE = re.compile(rf"\(?\s*(?:cd|pushd)\s+({_WORD.pattern})")
_OWN_FOLDER = re.compile(r"""(\$\(|`)\s*dirname\s+"?\$\{?(0|BASH_SOURCE(\[0\])?)\}?"?\s*[)`]""")
_ABSOLUTE = re.compile(r"""\$\(\s*cd\s+(\S+?)\s*(?:&&|;)\s*pwd(?: -P)?\s*\)""")
_WORKING_FOLDER = re.compile(r"\$\(pwd\)|`pwd`")
_VARIABLE = re.compile(r"\$(?:[{(](\w+)(?::?[-=]([^}]*))?[})]|(\w+))")
_JOINED = re.compile(r"""['"]\s*,\s*['"](?=tools['"]|[\w.]+['"]\s*\))""")
_OPENS = re.compile(r"(if|case|for|while|until)\s|(function\s.*|\w+\s*\(\)\s*)?\{$")
_LONGEST_LINE = 2000  # A notebook holds pictures.


class Command(NamedTuple):
    text: str
    folder: str
    is_conditional: bool

    @property
    def words(self) -> list[str]:
        return list(map(_unquoted, _WORD.findall(self.text)))

    def path(self, written: str) -> str:
        return written if written[:1] in "${%~" else os.path.join(self.folder, written)


def commands(file: Path) -> Iterator[Command]:
    """Of a file in another language, these are its lines, which may start programs too."""
    variables, is_shell = {"HOME": "~", "PWD": START}, is_shell_script(file)
    # For each open block, the variables that it has set; and the folders to return to.
    blocks: list[set[str]] = []
    left: list[str] = []
    for part in _parts(file):
        if blocks and re.match(r"(else|elif|fi|esac|done)\b|;;|\}", part):
            variables.update({name: GUESS + variables[name] for name in blocks[-1]})
            if not part.startswith(("el", ";;")):
                blocks.pop()
        part = re.sub(r"^(then|else|do|[^\s(]+\))\s+", "", part)
        if is_shell and _OPENS.match(part):
            blocks.append(set())
        text = _VARIABLE.sub(lambda x: variables.get(x[1] or x[3], x[2] or x[0])[:1000], part)
        yield (command := Command(text, variables["PWD"], bool(blocks)))
        opened = part.count("(") - part.count(")")
        if opened > 0 or part.startswith("pushd"):
            left.append(command.folder)
        if is_shell and (moved := _MOVE.match(text)):
            name, value = "PWD", "$OLDPWD" if moved[1] == "-" else command.path(_unquoted(moved[1]))
        elif assigned := _ASSIGNMENT.match(text):
            name, value = assigned[1], "${_}" if assigned[3] else _unquoted(assigned[2])
        else:
            name = ""
        if name:
            variables[name] = value
            for block in blocks:
                block.add(name)
        if left and (opened < 0 or part.startswith("popd")):
            variables["PWD"] = left.pop()


def _parts(file: Path) -> Iterator[str]:
    for line in re.sub(r"(?m)^([^#\n]*)\\\n", r"\1 ", head(file)).splitlines():
        if len(line) <= _LONGEST_LINE:
            line = _ABSOLUTE.sub(r"\1", _OWN_FOLDER.sub(OWN, _JOINED.sub("/", line)))
            parts = _COMMAND.finditer(_WORKING_FOLDER.sub("${PWD}", line))
            yield from (part[0].strip() for part in parts if not part["comment"])


def _unquoted(word: str) -> str:
    return re.sub("[\"']", "", word)


def top_of(file: Path, root: Path) -> Path:
    """The top of the Caffe that holds a file, or else of the project."""
    tops = (at for at in file.parents if at.is_relative_to(root) and (at / "src/caffe").is_dir())
    return next(tops, root)


def working_folder(file: Path, root: Path, paths: Iterable[str]) -> Path:
    """The folder above a file from which its relative paths lead to most. Usually it is the top."""
    relative = {
        path
        for path in paths
        if re.fullmatch(r"(?=.*\w)(?=.*[./])[\w.][\w./+-]*", path.removeprefix("./"))
    }

    def fit(folder: Path, path: str) -> int:
        place = os.path.normpath(folder / path)
        if os.path.commonpath([place, root]) != str(root):
            return -1
        has_folder = "/" in os.path.normpath(path) and os.path.isdir(os.path.dirname(place))
        return 2 if os.path.exists(place) else int(has_folder)

    folders = [top_of(file, root), *(at for at in file.parents if at.is_relative_to(root))]
    return max(folders, key=lambda folder: sum(fit(folder, path) for path in relative))
