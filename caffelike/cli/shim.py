"""`caffelike shim`."""

import os
import shlex
from pathlib import Path

import click

from caffelike import glog
from caffelike.errors import refuse_on_windows
from caffelike.projects import launchers
from caffelike.projects.calls import Script, may_call
from caffelike.projects.launchers import PROGRAMS, is_launcher, is_own_script, write_launcher
from caffelike.projects.listing import list_files


@click.command()
@click.argument("folder", required=False)
def shim(folder: str | None) -> None:
    """Write launchers with the names of Caffe's programs, so that old scripts run unedited.

    Run it in a project's root, and it puts them where the project's scripts look. Given a
    FOLDER, it puts all of them there.
    """
    refuse_on_windows("shim", "it writes scripts for sh")
    if folder is None:
        _follow_scripts(Path.cwd())
        return
    for place in (Path(folder, name) for name in launchers.FILE_NAMES):
        if is_own_script(place) or os.path.isdir(place):
            glog.warn(f"{place} is the project's own, so it stays")
        else:
            write_launcher(place)
    glog.note(f"Wrote {', '.join(PROGRAMS)} into {folder}, each also with .bin")


def _follow_scripts(root: Path) -> None:
    """Nothing is written outside the root, wherever a script or a link points."""
    written: set[Path] = set()
    warnings: dict[str, str] = {}
    for file in filter(may_call, list_files(root)):
        name = file.relative_to(root)
        for program, place, variable, _ in Script(file, root).calls():
            command = shlex.join(["caffelike", "shim", os.path.realpath(place.parent)])
            if program not in PROGRAMS:
                warning = f"calls {program}, a program that caffelike does not have"
            elif not Path(os.path.realpath(place)).is_relative_to(root):
                warning = f"calls {place}, outside this folder; to put a launcher there: {command}"
            elif os.path.isdir(place):
                continue
            elif os.path.exists(place) and not is_launcher(place):
                warning = f"calls {place}, which is there already; to replace it: {command}"
            else:
                if place not in written:
                    written.add(place)
                    write_launcher(place)
                    glog.note(f"Wrote {os.path.relpath(place)}, which {name} calls")
                warning = (
                    f"needs ${variable} to name the folder that holds build" if variable else ""
                )
            if warning and file.suffix != ".md":
                warnings.setdefault(warning, str(name))
    for warning, script in warnings.items():
        glog.warn(f"{script} {warning}")
    if not (written or warnings):
        glog.note("No script here calls one of Caffe's programs by a path inside this folder")
