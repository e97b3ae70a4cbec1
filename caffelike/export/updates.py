"""A port's gradients against Caffe's, and its optimizer against Caffe's solver.

`compare` reports what this finds in a hand port, and `port` writes nothing if it finds anything.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caffelike.distances import norm, norm_error
from caffelike.errors import require
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph, Step
from caffelike.layers.user_code import user_code
from caffelike.net.weights import tensor_of
from caffelike.nn.optim import RuleSettings, add_decay_
from caffelike.solvers import policies
from caffelike.solvers.rules import RULES

# So many updates are made at the start, and again after the rate has changed.
_UPDATES = 3
# Each parameter becomes so many values, from far below Adam's epsilon to far above it.
_SIZES = torch.logspace(-10, -1, 32, dtype=torch.float64)
_CHECKPOINTS = 300
_TOLERANCE = 1e-4
# On the tolerance of outputs. Gradients sum many more rounded terms than those do.
GRADIENT_LEEWAY = 10


class _Rule(NamedTuple):
    solver_type: str
    lr: float
    decay: float
    momentum: float
    momentum2: float
    rms_decay: float
    delta: float
    l1: bool
    # The ways in which torch's optimizers depart from Caffe's.
    rate_outside: bool = False
    late_epsilon: bool = False
    decoupled: bool = False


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


class _Outcome(NamedTuple):
    pair: WeightPair
    ours: _Rule
    # The rule that the port's optimizer follows for this array, if it is a known one.
    theirs: _Rule | None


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
    """The port's optimizer makes some updates at the start, and some after the rate has changed.

    Between them only its scheduler is stepped.
    """

    def __init__(
        self,
        solver: SolverParameter,
        module: nn.Module,
        make: Callable[..., Any],
        tolerance: float = _TOLERANCE,
    ) -> None:
        self.solver, self.expected = solver, _caffe_factors(solver)
        self._tolerance = tolerance
        first = self.expected[0] or 1
        change = next((at for at, x in self.expected.items() if not 0.7 < x / first < 1.4), 0)
        start = max(change, _UPDATES)
        self._iterations = [*range(_UPDATES), *range(start, start + _UPDATES)]
        self._paths: dict[Tensor, list[Tensor]] = {x: [] for x in module.parameters()}
        # The first iteration with another rate than Caffe's, and the port's factor there.
        self._departure: tuple[int, float] | None = None
        # Doubles show even a rate of 1e-10. The number of axes stays, as groups often go by it.
        small = {
            x: _first_weights().to(x.device).view(-1, *[1] * (x.ndim - 1)) for x in self._paths
        }
        # Warnings are about the order of the two steps.
        with _holding(small), user_code("the optimizer"), warnings.catch_warnings(action="ignore"):
            takes_parameters = "param" in next(iter(inspect.signature(make).parameters), "")
            made = make(module.parameters() if takes_parameters else module)
            parts: list[Any] = [*made, None] if isinstance(made, tuple | list) else [made, None]
            self.optimizer, self.scheduler = parts[:2]
            require(hasattr(parts[0], "param_groups"), "it must return an optimizer")
            self._groups: list[dict[str, Any]] = [
                dict(group, lr=float(group.get("initial_lr", group["lr"])), factors=[])
                for group in self.optimizer.param_groups
            ]
            self._run()
        self.group_of = {weight: group for group in self._groups for weight in group["params"]}

    def _run(self) -> None:
        pairs = list(zip(self._groups, self.optimizer.param_groups, strict=True))
        end = max(*self._iterations, *self.expected) + 1
        for at in range(end) if self.scheduler else self._iterations:
            if self.scheduler is None:
                for first, group in pairs:
                    group["lr"] = first["lr"] * _factor(self.solver, at)
            elif at in self.expected and not self._departure:
                found = (float(group["lr"]) / first["lr"] for first, group in pairs if first["lr"])
                wrong = (x for x in found if not math.isclose(x, self.expected[at], rel_tol=1e-3))
                self._departure = next(((at, factor) for factor in wrong), None)
            if at in self._iterations:
                for first, group in pairs:
                    first["factors"].append(float(group["lr"]) / (first["lr"] or 1))
                self._update(self._iterations.index(at) + 1)
            if self._departure and at >= self._iterations[-1]:
                break
            if self.scheduler:
                self.scheduler.step()

    def _update(self, number: int) -> None:
        gradient = _draw(number)
        for parameter in self._paths:
            if parameter.requires_grad:
                parameter.grad = gradient.to(parameter, copy=True).view_as(parameter)
        self.optimizer.step()
        for parameter, path in self._paths.items():
            path.append(parameter.detach().flatten().to("cpu", copy=True))

    def mistakes(self, graph: Graph, pairs: Iterable[WeightPair]) -> Iterator[UpdateMistake]:
        outcomes = list(self._outcomes(graph, pairs))
        if self._departure and outcomes:
            at, factor = self._departure
            text = (
                f"At iteration {at} the port's rate is {factor:.4g} times its first, and Caffe's "
                f"{self.expected[at]:.4g} times. The scheduler was stepped once an iteration."
            )
            remedy = f'Follow lr_policy "{self.solver.lr_policy}".'
            place = type(self.scheduler).__name__
            yield UpdateMistake(outcomes[0].pair.step, "rate schedule", text, remedy, place)
        for pair, ours, theirs in outcomes:
            place = f"{pair.name} under {type(self.optimizer).__name__}"
            for change in _changes(ours, theirs, outcomes):
                yield UpdateMistake(pair.step, *change, place)

    def _outcomes(self, graph: Graph, pairs: Iterable[WeightPair]) -> Iterator[_Outcome]:
        multipliers: dict[Tensor, tuple[float, float]] = {
            tensor_of(x): (x.lr_mult, x.decay_mult) for x in graph.parameters
        }
        known: dict[object, _Rule | None] = {}
        for pair in pairs:
            # A weight that only a test net has must stay as it is.
            ours = _rule_of(self.solver, *multipliers.get(pair.ours, (0, 0)))
            group = self.group_of.get(pair.theirs)
            path = self._paths.get(pair.theirs) or [_first_weights()] * len(self._iterations)
            key = ours, id(group), tuple(path[-1].tolist())
            if key not in known:
                factors = group["factors"] if group else [1.0] * len(path)
                rules = _variants(ours, group)
                fitting = (
                    x for x in rules if _follows(_exact(x, group), factors, path, self._tolerance)
                )
                known[key] = next(fitting, None)
            yield _Outcome(pair, ours, known[key])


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


@contextmanager
def _holding(contents: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Within the block, these parameters have other contents. They lose their gradients."""
    before = {parameter: parameter.data for parameter in contents}
    try:
        for parameter, content in contents.items():
            parameter.grad, parameter.data = None, content
        yield
    finally:
        for parameter, content in before.items():
            parameter.grad, parameter.data = None, content


def _rule_of(s: SolverParameter, lr_mult: float, decay_mult: float) -> _Rule:
    rate, decay = policies.base_rate(s) * lr_mult, s.weight_decay * decay_mult
    l1 = s.regularization_type == "L1"
    return _Rule(s.type, rate, decay, s.momentum, s.momentum2, s.rms_decay, s.delta, l1)


def _variants(ours: _Rule, group: dict[str, Any] | None) -> list[_Rule]:
    """Caffe's rule with some of the port's own settings, those with the fewest changes first."""
    if group is None:
        return [ours._replace(lr=0)] if ours.lr else [ours]
    first, second = group.get(
        "betas", (group.get("momentum", group.get("rho")), group.get("momentum2"))
    )
    sgd = "Nesterov" if group.get("nesterov") else "SGD"
    stated = {
        "lr": [group["lr"], group["lr"] * group.get("lr_mult", 1), 0],
        "decay": [group.get("weight_decay", 0)],
        "momentum": [first],
        "momentum2": [second],
        "rms_decay": [group.get("alpha")],
        "delta": [group.get("eps", group.get("delta"))],
        "solver_type": ["Adam" if "betas" in group else sgd],
        "l1": [False],
        "rate_outside": [True],
        "late_epsilon": [True] if "Adam" in ours.solver_type or "betas" in group else [],
        "decoupled": [True],
    }
    choices = [
        [own, *dict.fromkeys(x for x in stated[name] if x is not None and not _is_same(x, own))]
        for name, own in ours._asdict().items()
    ]
    rules = [_Rule(*fields) for fields in product(*choices)]
    return sorted(rules, key=lambda rule: sum(a != b for a, b in zip(rule, ours, strict=True)))


def _exact(rule: _Rule, group: dict[str, Any] | None) -> _Rule:
    """With the port's own rounding of the decay, which shows where it nearly cancels a gradient."""
    decay = (group or {}).get("weight_decay", 0)
    return rule._replace(decay=decay) if _is_same(decay, rule.decay) else rule


def _is_same(first: Any, second: Any) -> bool:
    return first == second if isinstance(second, str) else math.isclose(first, second, rel_tol=1e-6)


def _follows(rule: _Rule, factors: list[float], path: list[Tensor], tolerance: float) -> bool:
    """Whether the rule leads along the port's `path`."""
    kind, before = RULES[rule.solver_type], _first_weights()
    history = [[torch.zeros_like(before)] for _ in range(kind.histories)]
    for number, (factor, after) in enumerate(zip(factors, path, strict=True), 1):
        gradients, rate = [_draw(number)], rule.lr * factor
        add_decay_(gradients, [before], 0 if rule.decoupled else rule.decay, rule.l1)
        delta = rule.delta * (math.sqrt(1 - rule.momentum2**number) if rule.late_epsilon else 1)
        lr = (1 if rule.rate_outside else rate) * kind.correction(
            rule.momentum, rule.momentum2, number
        )
        settings = RuleSettings(lr, rule.momentum, rule.momentum2, rule.rms_decay, delta)
        amount = kind.amounts(settings, gradients, *history)[0] * (rate if rule.rate_outside else 1)
        amount = amount + (rate * rule.decay * before if rule.decoupled else 0)
        if (
            (before - after - amount).abs() > tolerance * amount.abs() + 1e-15 * before.abs()
        ).any():
            return False
        before = after
    return True


def _changes(
    ours: _Rule, theirs: _Rule | None, outcomes: list[_Outcome]
) -> Iterator[tuple[str | None, str, str]]:
    if theirs is None:
        yield None, f"On the same gradients, its update is not that of {ours.solver_type}.", ""
        return
    use = "Use caffelike.nn.optim.CaffeOptimizer"
    if theirs.solver_type != ours.solver_type:
        text = f"The port follows {theirs.solver_type}, and Caffe {ours.solver_type}."
        yield "solver type", text, f"{use}."
    if theirs.rate_outside:
        text = (
            "torch multiplies the whole momentum by the new rate, and Caffe only the new gradient. "
            "They part when the rate changes."
        )
        yield "momentum rule", text, f"{use}, which keeps the rate in the history."
    if theirs.late_epsilon:
        text = "torch adds epsilon after it corrects the root for bias, and Caffe before."
        yield "Adam epsilon", text, f"{use}. It matters only for gradients near epsilon."
    if theirs.decoupled or theirs.l1 != ours.l1:
        kind = "apart from the gradient, as AdamW does" if theirs.decoupled else "by L2"
        text = f"The port decays {kind}. Caffe adds an L{2 - ours.l1} term to the gradient."
        yield "weight decay rule", text, f"{use}."
    for name, whole, part in (
        ("lr", "base_lr", "lr_mult"),
        ("decay", "weight_decay", "decay_mult"),
    ):
        own, found = getattr(ours, name), getattr(theirs, name)
        if found != own:
            pairs = [(getattr(a, name), getattr(b, name)) for *_, a, b in outcomes if b and a.lr]
            is_everywhere = own and all(_is_same(b, a * found / own) for a, b in pairs)
            key = "lr" if name == "lr" else "weight_decay"
            text = f"Its {key} is {found:g}, and Caffe's {whole} times {part} is {own:g}."
            yield whole if is_everywhere else part, text, f"Put it into a group with {key}={own:g}."
    for name in ("momentum", "momentum2", "rms_decay", "delta"):
        own, found = getattr(ours, name), getattr(theirs, name)
        if found != own:
            cause = "Adam epsilon" if name == "delta" and ours.solver_type == "Adam" else name
            text = f"The port has {found:g} where Caffe's {name} is {own:g}."
            yield cause, text, f"Make it {own:g}."
