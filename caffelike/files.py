"""Writing files so that none is ever half there, and none of the user's is lost."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count

from caffelike import glog
from caffelike.errors import MachineError


def write_whole(
    contents: Mapping[str, Iterable[bytes | memoryview]], *, overwrite: bool = False
) -> None:
    """Write a set of files, each under its final name only when all of them are on disk.

    They appear in the order given and old ones leave in reverse, so a later file, which may
    refer to an earlier one, is never seen without it.
    """
    drafts = {path: draft_name(path) for path in contents}
    try:
        for path, chunks in contents.items():
            with open(drafts[path], "xb") as draft:
                draft.writelines(chunks)
                draft.flush()
                os.fsync(draft.fileno())
        if overwrite:
            for path in list(contents)[1:]:
                with suppress(FileNotFoundError):
                    os.remove(path)
        else:
            for notice in set_aside(list(reversed(drafts))):
                glog.warn(notice)
        for path in contents:
            os.replace(drafts[path], path)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for leftover in drafts.values():
            with suppress(OSError):
                os.remove(leftover)


def draft_name(path: str) -> str:
    """A hidden name in the folder of `path`, from which a rename is atomic."""
    return os.path.join(os.path.dirname(path), f".caffelike-{secrets.token_hex(6)}.part")


def set_aside(paths: Sequence[str]) -> list[str]:
    """Move those of `paths` that exist to backups of one number. Return a notice for each."""
    suffix = next(
        suffix
        for suffix in (f".bak{number}" for number in count(1))
        if not any(os.path.lexists(path + suffix) for path in paths)
    )
    present = [path for path in paths if os.path.isfile(path)]
    for path in present:
        os.rename(path, path + suffix)
    return [f"Moved the existing {path} to {path}{suffix}" for path in present]
