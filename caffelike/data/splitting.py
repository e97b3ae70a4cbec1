"""Holding out a share of each class for validation."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from caffelike import glog
from caffelike.data.batches import in_parallel
from caffelike.data.conversion import Listed
from caffelike.errors import require

_MOST_NAMED = 10


def held_out(entries: Sequence[Listed], share: float, seed: int) -> set[Listed]:
    """The files' contents and the seed decide, so copies of a file stay on one side.

    Names and order do not matter, and new images move only a few of the old ones.
    """
    classes: dict[int, dict[bytes, list[Listed]]] = defaultdict(lambda: defaultdict(list))
    digests = in_parallel(lambda entry: _digest(entry, seed), entries)
    for entry, digest in zip(entries, digests, strict=True):
        classes[entry.label][digest].append(entry)
    is_held: dict[bytes, bool] = {}
    chosen, lacking, seen = set[Listed](), [], 0
    for _, copies in sorted(classes.items()):
        # Rounding is carried from class to class, so that the whole has the share too.
        before, seen = seen, seen + sum(map(len, copies.values()))
        wanted = max(1, round(share * seen) - round(share * before))
        own = [entry for digest in copies if is_held.get(digest) for entry in copies[digest]]
        for digest in sorted(copies.keys() - is_held.keys()):
            # The last image of a class is always left to train on.
            is_held[digest] = len(own) < wanted and digest != max(copies)
            own += copies[digest] if is_held[digest] else []
        chosen.update(own)
        lacking += [] if own else [next(iter(copies.values()))[0].name]
    require(chosen, "no class has two different images, so none can be held out for validation")
    if lacking:
        glog.warn(
            f"{len(lacking)} classes have too few images to hold one out, such as those of "
            + ", ".join(lacking[:_MOST_NAMED])
        )
    if repeats := len(entries) - len(is_held):
        glog.warn(f"{repeats} files are copies of others; each stays in the set of its original")
    return chosen


def _digest(entry: Listed, seed: int) -> bytes:
    content = entry.name.encode(errors="replace")
    with suppress(OSError):  # The conversion reports it.
        content = Path(entry.path).read_bytes()
    return hashlib.sha256(b"%d " % seed + content).digest()
