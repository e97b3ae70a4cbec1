"""Faults that users can mend. Each carries one complete message, shown without a traceback."""

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CaffelikeError(Exception):
    """The base of our errors."""

    exit_code = 1


class InputError(CaffelikeError):
    """A file, setting or tensor is wrong, or asks for something unsupported."""


class MissingInputError(InputError):
    """A file that is named is not there."""


class DivergenceError(CaffelikeError):
    """The loss or the weights are no longer finite."""

    exit_code = 3


class MachineError(CaffelikeError):
    """The machine lacks something: disk space, memory, a permission or a program."""

    exit_code = 4


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def refuse_on_windows(what: str, reason: str) -> None:
    if sys.platform == "win32":
        raise MachineError(f"{what} does not work on Windows, since {reason}; WSL can run it")


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Put `place` in front of input errors, so that inner code need not know where it is."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
    except OSError as error:
        kind = MachineError if error.errno in _NO_ROOM else InputError
        raise kind(f"{place}: {error.strerror or error}") from None
    except MemoryError:
        raise MachineError(f"{place}: out of memory") from None


def did_you_mean(word: str, names: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in names}
    matches = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[matches[0]]!r}?" if matches else ""


def choice_errors(field: str, value: str, choices: Iterable[str]) -> Iterator[str]:
    known = list(choices)
    if value not in known:
        yield f"{field} {value!r} is not one of {', '.join(known)}{did_you_mean(value, known)}"


def require_choice(field: str, value: str, choices: Iterable[str]) -> None:
    require_none(choice_errors(field, value, choices))


def require_none(problems: Iterable[str]) -> None:
    for problem in problems:
        raise InputError(problem)
