"""Giving the processes that a script starts what `caffelike run` gave the script."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from caffelike import glog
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
        settings = {name: getattr(process.state, name) for name in process.FROM_FLAGS}
        return _prepare, (dict(self), settings, glog.logger.level)


def _preparation(original: Callable[[str], dict[str, Any]], name: str) -> _Preparation:
    return _Preparation(original(name))


def _prepare(data: dict[str, Any], settings: dict[str, Any], log_level: int) -> dict[str, Any]:
    process.state = process.State(**settings)
    import_module(__package__).install(replace=True)
    glog.logger.setLevel(log_level)
    return data
