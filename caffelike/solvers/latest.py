"""Telling this run's snapshots from those of other runs under the same prefix."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from caffelike import glog
from caffelike.errors import InputError, require
from caffelike.formats import binary
from caffelike.formats.schema import RunIdentity, SolverParameter, copy_of
from caffelike.graph.model import Graph
from caffelike.solvers.resume import DamagedSnapshotError, Snapshot

_ENDING = re.compile(r"_iter_([0-9]+)\.(solverstate|caffemodel)(?:\.h5)?(\.bak[0-9]+)?\Z")
# A restart may change these. The train net counts by its layers, not by its file's name.
_INCIDENTAL = re.compile(
    "snapshot|test_|train_|net|weights|max_iter|display|average_loss|debug_info|solver_mode|device"
)
# A copy of a folder gives its files new times, in any order.
_SLACK_SECONDS = 1


class _State(NamedTuple):
    iteration: int
    is_no_backup: bool
    written: float
    path: str
    # None if it cannot be read. Empty in Caffe's states, and in our first ones.
    identity: RunIdentity | None


class Run:
    """Gives a run its identity, and finds its snapshots by that."""

    def __init__(self, prefix: str, settings: SolverParameter, graph: Graph) -> None:
        self._prefix, self._settings, self._digest = prefix, settings, _digest(settings, graph)
        self._identity: RunIdentity | None = None
        self._resumed: RunIdentity | None = None
        self._weights = 0

    def begin_with(self, models: Sequence[str]) -> None:
        for model in models:
            with open(model, "rb") as file:
                self._weights ^= int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])

    def identity(self) -> RunIdentity:
        if self._identity is None:
            highest = max((s.identity.number for s in self._states() if s.identity), default=0)
            resumed = self._resumed
            if resumed and resumed.number == highest and self._digest in resumed.settings:
                self._identity = resumed
            else:
                self._identity = RunIdentity(
                    number=highest + 1,
                    settings=[self._digest],
                    seed=self._settings.random_seed,
                    weights=None if resumed else self._weights,
                )
        return self._identity

    def resume(self, snapshot: Snapshot, *, is_latest: bool) -> None:
        """A snapshot that the user names may be the start of another run."""
        self._resumed = identity = copy_of(snapshot.state.run.identity)
        self._identity = identity if is_latest else None
        if is_latest and self._digest not in identity.settings:
            identity.settings.append(self._digest)

    def latest(self, read: Callable[[str], Snapshot]) -> Snapshot | None:
        """The last whole snapshot of this run, or None if the prefix has no snapshots at all."""
        for state in self._own_states():
            try:
                snapshot = read(state.path)
            except DamagedSnapshotError as error:
                glog.warn(f"Passing over a snapshot that is not whole: {error}")
                continue
            self._check(snapshot)
            return snapshot
        require(
            not any(self._files()),
            f"there are snapshots {self._prefix}_iter_*, but this run can resume from none of "
            "them; give --snapshot a .solverstate, or leave it out to start afresh",
        )
        return None

    def _check(self, snapshot: Snapshot) -> None:
        """A run may go on at another rate, say, unless it has finished."""
        identity = snapshot.state.run.identity
        if not identity.settings or all(self._fit(identity)):
            return
        require(
            self._fit(identity)[0] and not 0 < self._settings.max_iter <= snapshot.state.iter,
            f"{snapshot.path} had other settings or --weights, so it seems to be of another run; "
            "to go on from it give it to --snapshot, and to start afresh change snapshot_prefix",
        )
        glog.warn(f"{snapshot.path} was trained with other settings; going on with the new ones")

    def _fit(self, identity: RunIdentity) -> tuple[bool, bool]:
        """Whether that run can have begun as this one would, and whether it had these settings."""
        seeds = {identity.seed, self._settings.random_seed}
        same_seed = len(seeds) == 1 or min(seeds) < 0
        same_weights = self._weights in (0, identity.weights) or not identity.HasField("weights")
        return same_seed and same_weights, self._digest in identity.settings

    def _own_states(self) -> Iterator[_State]:
        """Of the last run that had these settings, or else of the last run. The newest first."""
        states = sorted(self._states(), key=lambda state: state[:3], reverse=True)
        chosen = max(
            (state.identity for state in states if state.identity),
            key=lambda identity: (all(self._fit(identity)), identity.number),
            default=RunIdentity(),
        )
        states = [s for s in states if not s.identity or _key(s.identity) == _key(chosen)]
        # Without a number, only the time shows that a run has started over.
        unnumbered = [s for s in states if not (s.identity and s.identity.number)]
        for state in states:
            if any(
                other.iteration < state.iteration and other.written > state.written + _SLACK_SECONDS
                for other in unnumbered
            ):
                glog.warn(f"Passing over {state.path}: a lower iteration was saved after it")
            else:
                yield state

    def _states(self) -> Iterator[_State]:
        for ending in self._files():
            if ending[2] != "solverstate":
                continue
            path, identity = self._prefix + ending[0], None
            with suppress(InputError):
                identity = binary.read_run_state(path).identity
            if not ending[3] or (identity and identity.settings):
                with suppress(FileNotFoundError):  # Another run has just moved it.
                    written = os.path.getmtime(path)
                    yield _State(int(ending[1]), not ending[3], written, path, identity)

    def _files(self) -> Iterator[re.Match[str]]:
        """Backups count while the file that displaced them is there: it may be another run's."""
        names = []
        with suppress(FileNotFoundError, NotADirectoryError):
            names = os.listdir(os.path.dirname(self._prefix) or ".")
        for ending in {match[0]: match for match in map(_ENDING.search, names) if match}.values():
            path = self._prefix + ending[0]
            if os.path.isfile(path) and os.path.isfile(path.removesuffix(ending[3] or "")):
                yield ending


def _key(identity: RunIdentity) -> tuple[int, ...]:
    """Runs that start side by side may take one number."""
    return (identity.number, identity.weights, *identity.settings[:1]) if identity.number else ()


def _digest(settings: SolverParameter, graph: Graph) -> int:
    essential = copy_of(settings)
    for field, _ in settings.ListFields():
        if _INCIDENTAL.match(field.name):
            essential.ClearField(field.name)
    digest = hashlib.sha256()
    for message in (essential, *(step.spec for step in graph.steps)):
        digest.update(message.SerializePartialToString(deterministic=True))
    return int.from_bytes(digest.digest()[:8])
