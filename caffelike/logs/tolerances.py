"""When two inputs count as consistent. It imports little, so that flags can show the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass

from caffelike.errors import require


@dataclass(frozen=True)
class Tolerances:
    # The relative gap by which one seed's loss or error may stay above another's.
    level: float = 0.08
    # The standard errors of a curve's own noise that are allowed on top.
    sigmas: float = 3.0
    # How many times faster one seed may get on than another.
    pace: float = 1.5
    # The relative gap up to which two losses are in lockstep.
    lockstep: float = 1e-4
    # Rates are printed to six digits, and two builds may round the last one differently.
    rate: float = 2e-5
    # The distance between two blobs, relative to the larger, up to which they are the same.
    weights: float = 1e-4


def require_verdict(is_consistent: bool, read_errors: Sequence[str]) -> None:
    """Refuse to call two inputs consistent if a part of them could not be read."""
    require(
        not (is_consistent and read_errors),
        f"no verdict: what was read agrees, but not all could be read. {'; '.join(read_errors)}",
    )
