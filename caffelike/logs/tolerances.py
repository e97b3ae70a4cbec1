"""The limits of a comparison. No other module is imported, so that flags can show the defaults."""

from dataclasses import dataclass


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
