"""What to try when a project's code fails in a way that points to its age."""

import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from caffelike.compat import version
from caffelike.compat.project import version_of
from caffelike.compat.syntax import parse2

_POINTS_TO_2 = re.compile(
    rf"(name|named|attribute) '({version.WORDS_OF_2}|file|next)'"
    r"|attribute '(has_key|iteritems|iterkeys|itervalues|xreadlines)'"
    r"|'float' object cannot be interpreted as an integer|indices must be integers.*not float"
    r"|'(dict_\w+|map|zip|filter)' object (is not subscriptable|has no)|type '(map|zip|filter)'"
    r"|'range' (and 'list'|object does not support)|multiply sequence by non-int of type 'float'"
    r"|not supported between instances of|'ascii' codec can't decode"
)
_POINTS_TO_3 = re.compile(
    r"integer argument expected, got float|indices must be integers.*not float"
    r"|'list' object is not an iterator|_(map|zip|round|raw_input)\(\) got an unexpected"
)


def advice(error: BaseException) -> str:
    """The end of a message, or nothing."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ran_as = next(filter(None, (version_of(frame.f_globals) for frame in reversed(frames))), None)
    if isinstance(error, SyntaxError):
        return _other_syntax(error)
    if ran_as == 3 and _POINTS_TO_2.search(str(error)):
        return "; this ran as Python 3. If it was written for Python 2, add --python 2"
    if ran_as == 2 and _POINTS_TO_3.search(str(error)):
        return "; this ran as Python 2. If it was written for Python 3, add --python 3"
    return _missing_name(error)


def _other_syntax(error: SyntaxError) -> str:
    with suppress(OSError, SyntaxError, ValueError):
        source = Path(error.filename or "").read_bytes()
        if parse2(source, "") and version.sign_of_2(source).startswith("has"):
            return "; this is Python 2 syntax, which needs --python 2"
    return ""


def _missing_name(error: BaseException) -> str:
    """Old names are many more than we bring back, and the library seldom says that it had one."""
    module = None
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        module = error.obj.__name__
    elif isinstance(error, ImportError) and error.name:
        is_whole = isinstance(error, ModuleNotFoundError)
        module = error.name.rpartition(".")[0] if is_whole else error.name
    top = sys.modules.get((module or "").partition(".")[0])
    if top is None or top.__name__.startswith("caffe") or version_of(vars(top)):
        return ""
    name = "Python" if top.__name__ in sys.stdlib_module_names else top.__name__
    number = sys.version.split()[0] if name == "Python" else getattr(top, "__version__", "today")
    return f"; if this worked once, {name} {number} has removed it, and caffelike has no stand-in"
