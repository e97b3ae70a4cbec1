"""Errors that users can mend. Each carries one complete message, shown without a traceback."""

import errno
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CaffelikeError(Exception):
    """The base of our errors."""

    exit_code = 1


class InputError(CaffelikeError):
    """A file, setting or tensor is wrong, or asks for something unsupported."""


class MissingInputError(InputError):
    """A file that is named is not there."""

    def __init__(self, message: str, path: str = "", others: Sequence[str] = ()) -> None:
        """`others` are the further missing files of the same list."""
        super().__init__(message)
        self.path, self.others = path, others


class TemplateError(InputError):
    """A prototxt has a placeholder where a value belongs."""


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
        placed = type(error)(f"{place}: {error}")
        vars(placed).update(vars(error))
        raise placed from None
    except OSError as error:
        kind = MachineError if error.errno in _NO_ROOM else InputError
        raise kind(f"{place}: {error.strerror or error}") from None
    except MemoryError:
        raise MachineError(f"{place}: out of memory") from None


def did_you_mean(word: str, names: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in names}
    likely = [name for name in by_lower_case if _is_typo(word.lower(), name)]
    matches = get_close_matches(word.lower(), likely, n=1, cutoff=0)
    return f"; did you mean {by_lower_case[matches[0]]!r}?" if matches else ""


def _is_typo(word: str, name: str) -> bool:
    """A letter or two apart, or cut short. Flip is no typo of Clip, nor Pooling3D of Pooling."""
    word, name = word.replace("_", ""), name.replace("_", "")
    if word[:1] != name[:1] or re.sub(r"\D", "", word) != re.sub(r"\D", "", name):
        return False
    shared = sum(block.size for block in SequenceMatcher(None, word, name).get_matching_blocks())
    is_cut_short = len(word) >= 4 and name.startswith(word) and len(name) - len(word) < 8
    return is_cut_short or len(word) + len(name) - 2 * shared <= (2 if len(name) > 3 else 1)


def choice_errors(field: str, value: str, choices: Iterable[str]) -> Iterator[str]:
    known = list(choices)
    if value not in known:
        yield f"{field} {value!r} is not one of {', '.join(known)}{did_you_mean(value, known)}"


def require_choice(field: str, value: str, choices: Iterable[str]) -> None:
    require_none(choice_errors(field, value, choices))


def require_none(errors: Iterable[str]) -> None:
    for error in errors:
        raise InputError(error)
