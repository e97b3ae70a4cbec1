"""Caffe's flag syntax, rewritten to click's.

Caffe takes -flag and --flag, with = or a space, anywhere on the line. A switch may be -flag,
-noflag or -flag=false.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import click

from caffelike import glog

_COMMAND_ALIASES = {
    "convert-cifar-data": "convert-cifar",
    "convert-mnist-data": "convert-mnist",
    "upgrade-net-proto-binary": "upgrade",
    "upgrade-net-proto-text": "upgrade",
    "upgrade-solver-proto-text": "upgrade",
}

# In Caffe, these commands are one program, and each takes the flags of all.
_CAFFE_COMMANDS = ("train", "test", "time", "device-query")
_CAFFE_FLAGS = (
    *("gpu", "solver", "model", "phase", "level", "stage", "snapshot", "weights", "iterations"),
    *("sigint_effect", "sighup_effect"),
)
# Those that only change how glog shows or stores its lines.
_GLOG_FLAGS = (
    *("v", "vmodule", "stderrthreshold", "log_link", "log_backtrace_at", "logbuflevel"),
    *("logbufsecs", "logfile_mode", "max_log_size"),
)
_GLOG_SWITCHES = (
    *("colorlogtostderr", "log_prefix", "drop_log_memory", "stop_logging_if_full_disk"),
    "symbolize_stacktrace",
)
_FLAGFILE = click.Option(["--flagfile"])


class Switch(click.Option):
    """Takes a value as far as click knows, because only then can it be given one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"default": False, **kwargs, "type": bool, "is_flag": False})

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return self.opts[0], self.help or ""


def to_click_arguments(group: click.Group, arguments: Sequence[str]) -> list[str]:
    # Any command's flags may stand before the command, whose own flags then decide.
    commands = group.commands.values()
    known = [option for command in commands for option in (*_unread(command), *command.params)]
    flags, words = _sort_out(arguments, known)
    if not words:
        return list(chain(*flags))
    name = words[0].replace("_", "-")
    name = _COMMAND_ALIASES.get(name, name)
    if command := group.commands.get(name):
        flags, words = _for_command(arguments, command)
    return [name, *chain(*flags), *(["--", *words[1:]] if len(words) > 1 else [])]


def _unread(command: click.Command) -> list[click.Option]:
    """The flags that Caffe's program takes, and `command` has no use for."""
    own = {spelling for option in command.params for spelling in option.opts}
    if "--logtostderr" not in own:
        return []
    names = _GLOG_FLAGS + (_CAFFE_FLAGS if command.name in _CAFFE_COMMANDS else ())
    options = [click.Option([f"--{name}"]) for name in names if f"--{name}" not in own]
    return [*options, *(Switch([f"--{name}"]) for name in _GLOG_SWITCHES)]


def _for_command(
    arguments: Sequence[str], command: click.Command
) -> tuple[list[list[str]], list[str]]:
    # What follows the first argument of such a command is for another program.
    passes_on = command.context_settings.get("allow_interspersed_args") is False
    unread = _unread(command)
    known = [*unread, *command.params]
    flags, words = _sort_out(arguments, known, last_word=2 if passes_on else None)
    flags = [each for flag in flags for each in _with_flagfile(flag, known)]
    ignored = {option.opts[0] for option in unread}
    for flag in flags:
        if flag[0] in ignored:
            glog.warn(f"{flag[0]} has no effect on {command.name}")
    return [flag for flag in flags if flag[0] not in ignored], words


def _with_flagfile(flag: list[str], known: list[click.Parameter]) -> list[list[str]]:
    """-flagfile stands for the lines of its file."""
    if flag[0] not in _FLAGFILE.opts or len(flag) == 1:
        return [flag]
    from caffelike.data.lists import read_text  # It brings NumPy, which --help can do without.

    lines = [line.strip() for line in read_text(flag[1]).split("\n")]
    return _sort_out([line for line in lines if line.startswith("-")], known)[0]


def _sort_out(
    arguments: Sequence[str], known: Iterable[click.Parameter], last_word: int | None = None
) -> tuple[list[list[str]], list[str]]:
    """The flags, each with its value, and the other words."""
    options = {
        _key(spelling): option
        for option in (_FLAGFILE, *known)
        if isinstance(option, click.Option)
        for spelling in option.opts
    }
    flags: list[list[str]] = []
    words: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            words.extend(remaining)
        elif argument.startswith("-") and argument != "-":
            flags.append(_translate(argument, remaining, options))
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
        return ["--help" if name == "-h" else f"--{name.lstrip('-')}"]  # click reports it.
    if equals:
        return [option.opts[0], value]
    return [option.opts[0], *(["true"] if isinstance(option, Switch) else islice(remaining, 1))]


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
