"""The files of a project that may be its own work."""

import os
from itertools import islice
from pathlib import Path

from caffelike import glog

# A project may hold a data set of a million files.
_MOST_FOLDERS, _MOST_IN_FOLDER = 5000, 3000
_MOST_BYTES = 1 << 22
# Many projects carry a copy of Caffe, in which these are Caffe's own.
_OF_CAFFE = (
    *("cmake", "docker", "docs", "include", "matlab", "python/caffe", "src", "3rdparty"),
    *("scripts/travis", "tools/caffe.cpp", "windows"),
)


def list_files(root: Path) -> list[Path]:
    """Without hidden files, installed packages and Caffe's sources. No link leads to a folder."""
    folders, files, skipped = [root], [], set[Path]()
    for folder in islice(folders, _MOST_FOLDERS):
        if os.path.isfile(folder / "src/caffe/proto/caffe.proto"):
            skipped.update(folder / name for name in _OF_CAFFE)
        entries = _entries(folder)
        if folder != root and {"pyvenv.cfg", "conda-meta"} & {entry.name for entry in entries}:
            continue
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name.endswith("-packages") or path in skipped:
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(path)
            elif os.path.isfile(path):
                files.append(path)
    if len(folders) > _MOST_FOLDERS:
        glog.warn(f"Only the first {_MOST_FOLDERS} folders of {root} were looked at")
    return sorted(files)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_IN_FOLDER))
    except OSError as error:
        glog.warn(f"{folder} cannot be read: {error.strerror}")
        return []
    if len(entries) == _MOST_IN_FOLDER:
        glog.note(f"Only the first {_MOST_IN_FOLDER} files of {folder} were looked at")
    return entries


def head(file: Path, size: int = _MOST_BYTES) -> str:
    """The start of a file, to search in. One that cannot be read holds nothing."""
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(size)
    except OSError:
        return ""


def is_shell_script(file: Path) -> bool:
    if file.suffix:
        return file.suffix in (".sh", ".bash", ".sbatch", ".slurm", ".pbs")
    first = head(file, 80).partition("\n")[0]
    return first.startswith("#!") and any(word.endswith("sh") for word in first.split())
