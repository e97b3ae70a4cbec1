"""Write docs/commands.md from the commands' own help."""

import inspect
from collections import Counter

import click

from caffelike.cli.main import JOBS, caffelike
from tools.measuring import ROOT

PAGE = ROOT / "docs" / "commands.md"
INTRODUCTION = """# Commands and their flags

This page is made from the commands' own `--help`. Flags are taken as Caffe takes them: with one
dash or two, with `=` or a space, and before or after the command. A switch such as `--mirror` is
turned off with `--nomirror` or `--mirror=false`.

| Job | Commands |
|---|---|"""
LEAST_SHARED = 4  # A flag that so many commands have alike is described once, at the end.


def flags_of(name: str) -> list[tuple[str, str]]:
    context = click.Context(command := caffelike.commands[name], info_name=name, show_default=True)
    flags = [flag for flag in command.params if isinstance(flag, click.Option)]
    return list(filter(None, (flag.get_help_record(context) for flag in flags)))


def table(flags: list[tuple[str, str]]) -> str:
    cells = [[f"`{flag}`", " ".join(text.split())] for flag, text in flags]
    rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows]) if rows else ""


def section(name: str, example: str, shared: list[tuple[str, str]]) -> list[str]:
    command, flags = caffelike.commands[name], flags_of(name)
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    others = ", ".join(f"`{flag[0].split()[0]}`" for flag in flags if flag in shared)
    return [
        f"### {name}",
        *(f"```text{text[1:]}\n```" if text.startswith("\b") else text for text in paragraphs),
        f"```text\nUsage:    caffelike {name} {usage}\nExample:  caffelike {name} {example}\n```",
        table([flag for flag in flags if flag not in shared]),
        others and f"It also takes these [shared flags](#shared-flags): {others}.",
    ]


def page() -> str:
    counts = Counter(flag for name in caffelike.commands for flag in flags_of(name))
    shared = sorted(flag for flag, count in counts.items() if count >= LEAST_SHARED)
    contents, parts = [INTRODUCTION], []
    for job, examples in JOBS.items():
        contents.append(f"| {job} | {', '.join(f'[`{name}`](#{name})' for name in examples)} |")
        parts.append(f"## {job}")
        for name, example in examples.items():
            parts += section(name, example, shared)
    parts = ["\n".join(contents), *parts, "## Shared flags", table(shared)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
