"""Write docs/commands.md from the commands' own help."""

import click

from caffelike.cli.help import JOBS, summary
from caffelike.cli.main import caffelike
from tools.measuring import ROOT

PAGE = ROOT / "docs" / "commands.md"
INTRODUCTION = """# Commands and their flags

This page is made from the commands' own `--help`. Flags are taken as Caffe takes them: with one
dash or two, with `=` or a space, and before or after the command. A switch such as `--mirror` is
turned off with `--nomirror` or `--mirror=false`.
"""


def page() -> str:
    parent = click.Context(caffelike, info_name="caffelike", terminal_width=100)
    contents, sections = ["| Command | What it does |", "|---|---|"], []
    for job, names in JOBS.items():
        sections.append(f"## {job}\n")
        for name in names:
            command = caffelike.commands[name]
            contents.append(f"| [`{name}`](#{name}) | {summary(command)} |")
            text = command.get_help(click.Context(command, parent, name))
            sections.append(f"### {name}\n\n```text\n{text}\n```\n")
    return "\n".join([INTRODUCTION, *contents, "", *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
