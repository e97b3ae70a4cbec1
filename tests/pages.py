"""The manual's pages, and a way to follow one as a reader would. docs/testing.md has the rules."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from caffelike.cli.main import run
from tests.workspace import ROOT

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
REFERENCE = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *REFERENCE, *GUIDES]

_BLOCK = re.compile(
    r"(?:^<!-- (?P<note>not run|file): (?P<detail>[^\n]+) -->\n)?"
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```\n(?P<shown>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
# A command is a whole loop, or a line with its continuations.
_COMMAND = re.compile(r"^for .*?^done$|^[^#\n](?:\\\n|[^\n])*", re.MULTILINE | re.DOTALL)
# `run` takes over its process, and pipes and other redirections need a shell.
_IN_PROCESS = re.compile(r"caffelike (?!run )(?P<words>[^|&;<>]*?)(?: 2> (?P<log>\S+))?")


def blocks(page):
    return list(_BLOCK.finditer(page.read_text()))


def is_run(block):
    return not block["note"] and block["language"] in ("sh", "python")


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(code):
    """Each command without its comment, and the exit code that the comment promises."""
    for command in _COMMAND.findall(code):
        promised = re.search(r" #.*exits with (\d+)", command)
        text = re.sub(r" +# .*", "", command).replace("\\\n", " ")
        yield text, int(promised[1]) if promised else 0


def missing_lines(shown, printed):
    """Those of `shown` that were not printed. Figures vary with the processor, so any will do."""

    def outline(text):
        return re.sub(r"[\s*]", "", re.sub(r"-?\d+(\.\d+)?(e[-+]\d+)?", "0", text))

    whole = outline(printed)
    return [
        line
        for line in shown.splitlines()
        if any(outline(part) not in whole for part in line.split("..."))
    ]


@dataclass
class Outcome:
    code: int
    printed: str


def execute(command):
    if command.startswith("cd "):
        os.chdir(command.removeprefix("cd "))
        return Outcome(0, "")
    if command.startswith("export "):
        os.environ.update(word.split("=", 1) for word in shlex.split(command)[1:])
        return Outcome(0, "")
    if not (plain := _IN_PROCESS.fullmatch(command)):
        return _bash(command)
    words = shlex.split(_bash(f"printf '%q ' {plain['words']}").printed)
    printed, log = io.StringIO(), io.StringIO()
    with redirect_stdout(printed), redirect_stderr(log if plain["log"] else printed):
        code = run(words)
    if plain["log"]:
        Path(plain["log"]).write_text(log.getvalue())
    return Outcome(code, printed.getvalue())


def _bash(command):
    arguments = ["bash", "-c", f"exec 2>&1; {command}"]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, text=True)
    return Outcome(done.returncode, done.stdout)


def run_script(code):
    printed = ""
    for command, promised in commands(code):
        outcome = execute(command)
        assert outcome.code == promised, f"{command}: {outcome.code}\n{outcome.printed[-2000:]}"
        printed += outcome.printed
    return printed


def follow(page):
    """Run the page's blocks in the working folder, and return what they printed."""
    variables, everything = {"__name__": "__main__"}, ""
    for block in blocks(page):
        if block["note"] == "file":
            Path(block["detail"]).write_text(block["code"])
        if not is_run(block):
            continue
        if block["language"] == "sh":
            printed = run_script(block["code"])
        else:
            with redirect_stdout(io.StringIO()) as stream:
                exec(block["code"], variables)
            printed = stream.getvalue()
        missing = missing_lines(block["shown"] or "", printed)
        assert not missing, f"The page shows {missing}, but this was printed:\n{printed[-4000:]}"
        everything += printed
    return everything


def follow_as_reader(page):
    """A reader's interactive Python imports from the working folder."""
    sys.path.append("")
    return follow(page)
