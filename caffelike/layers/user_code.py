"""Running the user's own code, and telling them where it went wrong."""

import contextlib
import importlib
import os
import re
import traceback
from collections.abc import Iterator

import torch

from caffelike.errors import CaffelikeError
from caffelike.runtime import flushing_denormals

_HIDDEN = (importlib.__file__, "<frozen importlib")
# What old code meets on today's Python and libraries.
_POINTS_TO_AGE = re.compile(
    r"module '(numpy|scipy|cv2|skimage|sklearn|PIL|pandas|time|collections)\b.* has no attribute"
    r"|from '(numpy|scipy|skimage|sklearn|PIL|collections)\b|was removed|Missing parentheses"
    r"|attribute '(has_key|iteritems|iterkeys|itervalues)'|'(dict_\w+|map|zip|filter)' object"
    r"|'float' object cannot be interpreted|indices must be integers|non-int of type 'float'"
)
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
    importlib.__file__,
    "<frozen ",
)


class UserCodeError(CaffelikeError):
    """The user's code raised `original`."""

    def __init__(self, place: str, original: Exception) -> None:
        self.place, self.original = place, original
        self.exit_code = getattr(original, "exit_code", 1) if _is_ours(original) else 1
        kind = "" if _is_ours(original) else f"{type(original).__name__}: "
        self.reason = f"{kind}{original}{_last_line(original)}"
        if not _is_ours(original) and _POINTS_TO_AGE.search(str(original)):
            self.reason += "; if this is old code, add --python 2 or --python 3.6"
        super().__init__(f"{place}: {self.reason}")

    def traceback(self) -> str:
        """From the first of the user's frames on."""
        report = traceback.TracebackException.from_exception(self.original)
        while report.stack and report.stack[0].filename.startswith(_NOT_THE_USERS):
            del report.stack[0]
        report.stack[:] = [each for each in report.stack if not each.filename.startswith(_HIDDEN)]
        if _is_ours(self.original):
            report.stack[:] = _users_frames(self.original)
        return "".join(report.format())


@contextlib.contextmanager
def user_code(place: str) -> Iterator[None]:
    """Their arithmetic keeps its denormals, which a command flushes in its own."""
    try:
        with flushing_denormals(False):
            yield
    except UserCodeError:
        raise
    except Exception as error:
        raise UserCodeError(place, error) from error


def _is_ours(error: Exception) -> bool:
    return isinstance(error, CaffelikeError)


def _users_frames(error: Exception) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]


def _last_line(error: Exception) -> str:
    frames = [] if isinstance(error, SyntaxError) else _users_frames(error)
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
