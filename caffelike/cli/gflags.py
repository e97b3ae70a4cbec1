"""Caffe's flag syntax, rewritten to click's.

Caffe takes -flag and --flag, with = or a space, anywhere on the line. A switch may be -flag,
-noflag or -flag=false.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import click

_COMMAND_ALIASES = {
    "convert-cifar-data": "convert-cifar",
    "convert-mnist-data": "convert-mnist",
    "upgrade-net-proto-binary": "upgrade",
    "upgrade-net-proto-text": "upgrade",
    "upgrade-solver-proto-text": "upgrade",
}


class Switch(click.Option):
    """Takes a value as far as click knows, because only then can it be given one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"default": False, **kwargs, "type": bool, "is_flag": False})

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return self.opts[0], self.help or ""


def to_click_arguments(group: click.Group, arguments: Sequence[str]) -> list[str]:
    # Any command's flags may stand before the command, whose own flags then decide.
    flags, words = _sort_out(arguments, group.commands.values())
    if not words:
        return flags
    name = words[0].replace("_", "-")
    name = _COMMAND_ALIASES.get(name, name)
    if command := group.commands.get(name):
        # What follows the first argument of such a command is for another program.
        passes_on = command.context_settings.get("allow_interspersed_args") is False
        flags, words = _sort_out(arguments, [command], last_word=2 if passes_on else None)
    return [name, *flags, *(["--", *words[1:]] if words[1:] else [])]


def _sort_out(
    arguments: Sequence[str], commands: Iterable[click.Command], last_word: int | None = None
) -> tuple[list[str], list[str]]:
    options = {
        _key(spelling): option
        for command in commands
        for option in command.params
        if isinstance(option, click.Option)
        for spelling in option.opts
    }
    flags: list[str] = []
    words: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            words.extend(remaining)
        elif argument.startswith("-") and argument != "-":
            flags.extend(_translate(argument, remaining, options))
        else:
            words.append(argument)
        if len(words) == last_word:
            words.extend(remaining)
    return flags, words


def _translate(
    flag: str, remaining: Iterator[str], options: Mapping[str, click.Option]
) -> list[str]:
    name, equals, value = flag.partition("=")
    option = options.get(_key(name))
    if option is None:
        negated = options.get(_key(name).removeprefix("no").lstrip("_"))
        if isinstance(negated, Switch) and not equals:
            return [negated.opts[0], "false"]
        return ["--help" if name == "-h" else f"--{name.lstrip('-')}"]  # For click to judge.
    if equals:
        return [option.opts[0], value]
    return [option.opts[0], *(["true"] if isinstance(option, Switch) else islice(remaining, 1))]


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
