"""What the loop tells its listeners: the log, a progress bar, or the user's own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    iteration: int


@dataclass(frozen=True)
class Output:
    name: str
    values: list[float]
    loss_weight: float


@dataclass(frozen=True)
class TestStarted(Event):
    net: int


@dataclass(frozen=True)
class Tested(Event):
    """Means over the test's batches."""

    net: int
    loss: float
    outputs: list[Output]


@dataclass(frozen=True)
class TestInterrupted(Event):
    pass


@dataclass(frozen=True)
class Displayed(Event):
    """`loss` is smoothed over average_loss iterations; the outputs are those of the last pass."""

    loss: float
    outputs: list[Output]
    seconds: float
    iterations_per_second: float


@dataclass(frozen=True)
class RateCut(Event):
    cuts: int


@dataclass(frozen=True)
class RateDisplayed(Event):
    rate: float


@dataclass(frozen=True)
class Clipped(Event):
    norm: float


@dataclass(frozen=True)
class Stepped(Event):
    """An update is done, or on a GPU, queued. `iteration` is the number done so far."""


@dataclass(frozen=True)
class Snapshotting(Event):
    model: str
    state: str


@dataclass(frozen=True)
class FinalLoss(Event):
    loss: float


@dataclass(frozen=True)
class Finished(Event):
    early: bool
