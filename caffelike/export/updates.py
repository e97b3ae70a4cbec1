"""A port's gradients against Caffe's, and its optimizer against Caffe's solver.

`compare` reports what this finds in a hand port, and `port` writes nothing if it finds anything.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caffelike.check.settings import RULE_FIELDS
from caffelike.distances import norm, norm_error
from caffelike.errors import require
from caffelike.export.agreement import TOLERANCE
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph, Step
from caffelike.layers.user_code import user_code
from caffelike.net.weights import tensor_of
from caffelike.nn.optim import CaffeOptimizer
from caffelike.solvers import policies
from caffelike.solvers.rules import RULES

# So many updates are made at the start, and again after the rate has changed.
_UPDATES = 3
# Each parameter becomes so many values, from far below Adam's epsilon to far above it.
_SIZES = torch.logspace(-10, -1, 32, dtype=torch.float64)
_CHECKPOINTS = 300
# On the tolerance of outputs. Gradients sum many more rounded terms than those do.
GRADIENT_LEEWAY = 10

# What a parameter group may call Caffe's numbers. Adam's has the two momenta as `betas`.
_KEYS = {
    "lr": ["initial_lr", "lr"],
    "weight_decay": ["weight_decay"],
    "momentum": ["momentum", "rho"],
    "momentum2": ["momentum2"],
    "rms_decay": ["alpha", "rms_decay"],
    "delta": ["eps", "delta"],
}
_MULTIPLIERS = {"lr": ("base_lr", "lr_mult"), "weight_decay": ("weight_decay", "decay_mult")}
# Where other rules part from Caffe's. A cause is named if the updates agree without its subject.
_DEPARTURES = {
    "momentum rule": "They part when the rate changes. torch multiplies the whole momentum by the "
    "new rate, and Caffe only the new gradient.",
    "Adam epsilon": "They part only for gradients near epsilon. torch adds it after it corrects "
    "the root for bias, and Caffe before.",
    "weight decay rule": "They part when the weights decay. Caffe adds an L1 or L2 term to the "
    "gradient, as regularization_type says, which AdamW does not.",
}
_Change = tuple[str | None, str, str]


class WeightPair(NamedTuple):
    """One of Caffe's blobs, and the port's parameter for it."""

    step: Step
    ours: Tensor
    theirs: Tensor
    name: str


class UpdateMistake(NamedTuple):
    step: Step
    cause: str | None
    explanation: str
    remedy: str
    place: str


def gradient_errors(gradients: Sequence[tuple[object, Tensor, Tensor]]) -> list[float]:
    """Each entry has a layer, Caffe's gradient of one of its blobs, and the port's."""
    largest: dict[object, float] = {}
    for layer, ours, _ in gradients:
        largest[layer] = max(largest.get(layer, 0), norm(ours))
    # A bias before a BatchNorm has a gradient of zero, of which only rounding is left. That bias
    # may be all of its layer.
    least = 1e-9 * max(filter(math.isfinite, largest.values()), default=0)
    return [
        norm_error(theirs, ours, max(0.01 * largest[layer], least))
        if ours.isfinite().all()
        else math.inf
        for layer, ours, theirs in gradients
    ]


class Updates:
    """Both rules make some updates on the same gradients, before and after the rate changes."""

    def __init__(
        self,
        solver: SolverParameter,
        graph: Graph,
        module: nn.Module,
        make: Callable[..., Any],
        tolerance: float = TOLERANCE,
    ) -> None:
        self._solver, self._module, self._make, self._tolerance = solver, module, make, tolerance
        self._multipliers: dict[Tensor, tuple[float, float]] = {
            tensor_of(x): (x.lr_mult, x.decay_mult) for x in graph.parameters
        }
        self.expected = _caffe_factors(solver)
        first = self.expected[0] or 1
        change = next((at for at, x in self.expected.items() if not 0.7 < x / first < 1.4), 0)
        starts = 0, max(change, _UPDATES)
        self._factors = [_factor(solver, at + later) for at in starts for later in range(_UPDATES)]
        with self._shrunk():
            self.optimizer, self.scheduler = self._made()
        self.group_of = {x: dict(y) for y in self.optimizer.param_groups for x in y["params"]}

    def mistakes(self, pairs: Sequence[WeightPair]) -> tuple[list[UpdateMistake], bool]:
        """Those that it finds, and whether the updates agree once their remedies are applied."""
        differing = self._differing(pairs, regroup=False)
        changes = [(pair, x) for pair in differing for x in self._in_numbers(pair, pairs)]
        left = self._differing(differing)
        if learning := [pair for pair in left if pair.theirs.requires_grad]:
            changes += [(learning[0], x) for x in self._in_rule(learning[0])]
            left = self._differing(left, use_caffes=True)
        if differing and not changes:
            changes = [(differing[0], self._unknown())]
        title = type(self.optimizer).__name__
        found = [UpdateMistake(x.step, *change, f"{x.name} under {title}") for x, change in changes]
        is_mended = not left and all(mistake.cause for mistake in found)
        with self._shrunk():
            return [*self._in_schedule(pairs[0].step), *found] if pairs else [], is_mended

    def _in_schedule(self, step: Step) -> Iterator[UpdateMistake]:
        """The updates are all made at Caffe's rates, which is this mistake's remedy."""
        groups = self.optimizer.param_groups
        rates = [(group, rate) for group in groups if (rate := _stated(group)["lr"])]
        for at in range(max(self.expected) + 1 if self.scheduler else 0):
            for group, rate in rates if at in self.expected else ():
                factor = float(group["lr"]) * group.get("lr_mult", 1) / rate
                if not math.isclose(factor, self.expected[at], rel_tol=1e-3):
                    text = (
                        f"At iteration {at} the port's rate is {factor:.4g} times its first, and "
                        f"Caffe's {self.expected[at]:.4g} times. The scheduler was stepped once an "
                        "iteration."
                    )
                    remedy = f'Follow lr_policy "{self._solver.lr_policy}".'
                    place = type(self.scheduler).__name__
                    yield UpdateMistake(step, "rate schedule", text, remedy, place)
                    return
            self.scheduler.step()

    def _in_numbers(self, pair: WeightPair, pairs: Sequence[WeightPair]) -> Iterator[_Change]:
        ours, theirs = self._numbers(pair), self._ports_numbers(pair)
        names = ["lr", "weight_decay", "momentum", *RULE_FIELDS[self._solver.type]]
        for name in dict.fromkeys(names if ours["lr"] and theirs["lr"] else ["lr"]):
            if math.isclose(found := theirs.get(name, ours[name]), own := ours[name], rel_tol=1e-6):
                continue
            if name in _MULTIPLIERS:
                whole, part = _MULTIPLIERS[name]
                both = ((self._numbers(x), self._ports_numbers(x)) for x in pairs)
                is_everywhere = own and all(
                    math.isclose(b[name], a[name] * found / own, rel_tol=1e-6)
                    for a, b in both
                    if a["lr"]
                )
                text = f"Its {name} is {found:g}, and Caffe's {whole} times {part} is {own:g}."
                remedy = f"Put it into a group with {name}={own:g}."
                yield whole if is_everywhere else part, text, remedy
            else:
                cause = "Adam epsilon" if name == "delta" and self._solver.type == "Adam" else name
                text = f"The port has {found:g} where Caffe's {name} is {own:g}."
                yield cause, text, f"Make it {own:g}."

    def _in_rule(self, pair: WeightPair) -> list[_Change]:
        """The fewest departures from one of Caffe's rules, the solver's own if that will do."""
        own, remedy = self._solver.type, "Use caffelike.nn.optim.CaffeOptimizer."
        choices = [x for count in range(4) for x in combinations(_DEPARTURES, count)]
        for kind, causes in product(dict.fromkeys([own, *RULES]), choices):
            if kind != "Adam" and "Adam epsilon" in causes:
                continue
            if not self._differing([pair], kind=kind, without=causes):
                texts = {"solver type": f"The port follows {kind}, and Caffe {own}."}
                texts = (texts if kind != own else {}) | {x: _DEPARTURES[x] for x in causes}
                return [(cause, text, remedy) for cause, text in texts.items()]
        return [self._unknown()]

    def _unknown(self) -> _Change:
        return None, f"On the same gradients, its update is not that of {self._solver.type}.", ""

    def _numbers(self, pair: WeightPair) -> dict[str, float]:
        """Caffe's. A weight that only a test net has must stay as it is."""
        solver, (lr_mult, decay_mult) = self._solver, self._multipliers.get(pair.ours, (0, 0))
        numbers = {name: getattr(solver, name) for name in _KEYS if name != "lr"}
        rate = policies.base_rate(solver) * lr_mult
        return numbers | {"lr": rate, "weight_decay": solver.weight_decay * decay_mult}

    def _ports_numbers(self, pair: WeightPair) -> dict[str, float]:
        return _stated(self.group_of.get(pair.theirs, {}) if pair.theirs.requires_grad else {})

    def _differing(
        self,
        pairs: Sequence[WeightPair],
        *,
        regroup: bool = True,
        use_caffes: bool = False,
        kind: str = "",
        without: Collection[str] = (),
    ) -> list[WeightPair]:
        """Those that the port does not move as Caffe's rule, or that of another `kind`, does.

        With `regroup`, each has a group with Caffe's numbers. `without` names some departures.
        """
        if not pairs:
            return []
        zeros = {"Adam epsilon": "delta", "weight decay rule": "weight_decay"}
        removed = {name: 0.0 for cause, name in zeros.items() if cause in without}
        factors = [1.0] * len(self._factors) if "momentum rule" in without else self._factors
        groups = {x.theirs: _group(x.theirs, self._numbers(x) | removed) for x in pairs}
        rule, l1 = RULES[kind or self._solver.type], self._solver.regularization_type == "L1"
        copies = {x: _first_weights().requires_grad_() for x in groups}
        caffes = CaffeOptimizer([groups[x] | {"params": [copies[x]]} for x in groups], rule, l1=l1)
        ours = _moves(caffes, copies.values(), factors)
        with self._shrunk():
            if use_caffes:
                optimizer = CaffeOptimizer(list(groups.values()), rule, l1=l1)
            else:
                optimizer = self._made()[0]
                own = {x: self.group_of.get(x, optimizer.defaults) | groups[x] for x in groups}
                optimizer.param_groups = list(own.values()) if regroup else optimizer.param_groups
            theirs = _moves(optimizer, self._module.parameters(), factors)

        def agrees(found: Tensor, expected: Tensor) -> bool:
            allowed = self._tolerance * expected.abs().amax(0) + 1e-12 * _SIZES
            return bool(((found - expected).abs() <= allowed).all())

        return [
            x
            for x in pairs
            if not agrees(theirs.get(x.theirs, torch.zeros(())), ours[copies[x.theirs]])
        ]

    def _made(self) -> tuple[Any, Any]:
        takes_parameters = "param" in next(iter(inspect.signature(self._make).parameters), "")
        made = self._make(self._module.parameters() if takes_parameters else self._module)
        parts: list[Any] = [*made, None] if isinstance(made, tuple | list) else [made, None]
        require(hasattr(parts[0], "param_groups"), "it must return an optimizer")
        return parts[0], parts[1]

    @contextmanager
    def _shrunk(self) -> Iterator[None]:
        """Within the block, each parameter is a few doubles, which show even a rate of 1e-10."""
        before = {parameter: parameter.data for parameter in self._module.parameters()}
        try:
            for x in before:  # The number of axes stays, as groups often go by it.
                x.grad, x.data = None, _first_weights().to(x.device).view(-1, *[1] * (x.ndim - 1))
            with user_code("the optimizer"), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            for x, content in before.items():
                x.grad, x.data = None, content


def _moves(optimizer: Any, weights: Iterable[Tensor], factors: list[float]) -> dict[Tensor, Tensor]:
    """For each weight, by update and value."""
    rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    paths = {weight: [_first_weights()] for weight in weights}
    for number, factor in enumerate(factors, 1):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * factor
        for x in paths:
            x.grad = _draw(number).to(x).view_as(x) if x.requires_grad else None
        optimizer.step()
        for x, path in paths.items():
            path.append(x.detach().flatten().to("cpu", copy=True))
    return {weight: torch.stack(path).diff(dim=0) for weight, path in paths.items()}


def _stated(group: dict[str, Any]) -> dict[str, float]:
    """The numbers that a group of the port's has, under Caffe's names."""
    group = group | dict(zip(["momentum", "momentum2"], group.get("betas", ()), strict=False))
    given = {key: float(x) for key, x in group.items() if isinstance(x, int | float | Tensor)}
    found = {name: given[key] for name, keys in _KEYS.items() for key in keys[::-1] if key in given}
    return {"weight_decay": 0} | found | {"lr": found.get("lr", 0) * given.get("lr_mult", 1)}


def _group(weight: Tensor, numbers: dict[str, float]) -> dict[str, Any]:
    named = {key: numbers[name] for name, keys in _KEYS.items() for key in keys}
    betas = numbers["momentum"], numbers["momentum2"]
    return named | {"params": [weight], "lr_mult": 1, "betas": betas}


def _caffe_factors(solver: SolverParameter) -> dict[int, float]:
    """The factor on base_lr at iterations all over the run, and on both sides of each step."""
    end = max(solver.max_iter, 1)
    steps = [*solver.stepvalue, *range(0, end, solver.stepsize or end)[:_CHECKPOINTS]]
    points = {
        *range(0, end, max(1, end // _CHECKPOINTS)),
        *(at + d for at in steps for d in (-1, 0)),
    }
    return {at: _factor(solver, at) for at in sorted(points) if 0 <= at < end}


def _factor(solver: SolverParameter, iteration: int) -> float:
    iteration = min(iteration, max(0, solver.max_iter - 1))
    passed = sum(value <= iteration for value in solver.stepvalue)
    step = (
        passed
        if solver.lr_policy == "multistep"
        else policies.current_step_at(solver, iteration, 0)
    )
    return policies.rate_factor(solver, iteration, step)


def _draw(seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (1 + torch.rand(_SIZES.shape, generator=generator, dtype=torch.float64)) * _SIZES


def _first_weights() -> Tensor:
    """Large enough for their decay to show beside the gradients."""
    return 100 * _draw(0)
