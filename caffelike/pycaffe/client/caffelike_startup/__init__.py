"""What a project's code gets at its start, in whichever Python runs it, from 2.7 on."""

import json
import os
import sys

from . import cython, display, libraries, patching, path_map, recorder


def install(mapping):
    # type: (dict[str, str]) -> None
    """`patching.undo` takes it all back."""
    cython.install()
    display.install()
    path_map.install(mapping)
    recorder.install()


def _advise(kind, error, traceback):
    # type: (type[BaseException], BaseException, object) -> None
    sys.__excepthook__(kind, error, traceback)  # type: ignore[arg-type]
    is_ours = os.path.exists(os.path.join(sys.prefix, "caffelike-ready"))
    if is_ours and issubclass(kind, ImportError) and "No module named" in str(error):
        advice = "If that is a package, `caffelike env add {}.{} PACKAGE` installs it.\n"
        sys.stderr.write(advice.format(*sys.version_info))


if __name__ == "caffelike_startup":  # Under that name, sitecustomize has imported it.
    _settings = json.loads(os.environ.get("CAFFELIKE_SETTINGS", "{}"))
    install(_settings.get("mapping", {}))
    libraries.install()
    sys.excepthook = _advise
    if os.environ.get("CAFFELIKE_CHECK_DIVISION") and sys.version_info[0] == 2:
        from . import division

        division.install()
