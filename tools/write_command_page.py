"""Write docs/commands.md from the commands' own help."""

import inspect
from collections import Counter

import click

from caffelike.cli.main import JOBS, caffelike
from tools.measuring import ROOT

PAGE = ROOT / "docs" / "commands.md"
INTRODUCTION = """# Commands

This page is made from the commands' `--help`, which also shows which of the
[shared flags](#shared-flags) a command takes. `python -m caffelike` is the same program.

Flags are taken as Caffe takes them: with one dash or two, with `=` or a space, before or after the
command, or from a `-flagfile`. A switch such as `--mirror` is turned off with `--nomirror`.

To complete commands, flags and file names with Tab, put this line into `~/.bashrc`. For zsh, write
`zsh_source`.

```text
eval "$(_CAFFELIKE_COMPLETE=bash_source caffelike)"
```"""
LEAST_SHARED = 4  # A flag that so many commands have alike is described once, at the end.

Flag = tuple[str, str]  # Its spelling and its meaning.


def flags_of(name: str) -> list[Flag]:
    context = click.Context(command := caffelike.commands[name], info_name=name, show_default=True)
    flags = [flag for flag in command.params if isinstance(flag, click.Option)]
    return list(filter(None, (flag.get_help_record(context) for flag in flags)))


def explained(flags: list[Flag]) -> str:
    return "\n".join(f"- `{flag}`: {' '.join(text.split())}" for flag, text in flags)


def section(name: str, example: str, shared: list[Flag]) -> list[str]:
    command = caffelike.commands[name]
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    _, *arguments = command.collect_usage_pieces(click.Context(command))
    usage = f"caffelike {name} {' '.join(arguments)}\n" if arguments else ""
    return [
        f"### {name}",
        *(f"```text{text[1:]}\n```" if text.startswith("\b") else text for text in paragraphs),
        f"```text\n{usage}caffelike {name} {example}\n```",
        explained([flag for flag in flags_of(name) if flag not in shared]),
    ]


def page() -> str:
    counts = Counter(flag for name in caffelike.commands for flag in flags_of(name))
    shared = sorted(flag for flag, count in counts.items() if count >= LEAST_SHARED)
    parts = [INTRODUCTION]
    for job, examples in JOBS.items():
        parts.append(f"## {job}")
        for name, example in examples.items():
            parts += section(name, example, shared)
    parts += ["## Shared flags", explained(shared)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
