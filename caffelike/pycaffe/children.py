"""Giving the processes that a script starts what `caffelike run` gave the script."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing import spawn
from pathlib import Path
from types import ModuleType
from typing import Any

from caffelike import glog
from caffelike.compat.project import open_script, version_of
from caffelike.pycaffe import process

_IMPORTABLE = str(Path(__file__).with_name("importable"))


def provide() -> None:
    entries = [entry for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry]
    if _IMPORTABLE not in entries:
        os.environ["PYTHONPATH"] = os.pathsep.join([*entries, _IMPORTABLE])
    if not isinstance(spawn.get_preparation_data, partial):
        spawn.get_preparation_data = partial(_preparation, spawn.get_preparation_data)


class _Preparation(dict[str, Any]):
    """What multiprocessing sends to a process that it spawns. Unpickling it calls `_prepare`."""

    def __reduce__(self) -> tuple[object, ...]:
        state, version = process.state, version_of(vars(sys.modules["__main__"]))
        settings = {name: getattr(state, name) for name in process.FROM_FLAGS}
        return _prepare, (dict(self), settings, glog.logger.level, version)


def _preparation(original: Callable[[str], dict[str, Any]], name: str) -> _Preparation:
    return _Preparation(original(name))


def _prepare(
    data: dict[str, Any], settings: dict[str, Any], log_level: int, version: int | None
) -> dict[str, Any]:
    """Python would import the script again untranslated, so we do that in its place."""
    process.state = process.State(**settings)
    import_module(__package__).install(replace=True)
    glog.logger.setLevel(log_level)
    if not (version and (script := data.pop("init_main_from_path", None))):
        return data
    spawn.prepare(data)
    project = open_script(script)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    main.__file__ = script
    project.execute(project.compile(Path(script).read_bytes(), script), vars(main))
    return {}
