"""A port's gradients against Caffe's, and its optimizer against Caffe's solver.

`compare` reports what this finds in a hand port, and `port` writes nothing if it finds anything.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product, starmap
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caffelike.distances import norm, norm_error
from caffelike.errors import require
from caffelike.export.agreement import TOLERANCE
from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph, Step
from caffelike.layers.user_code import user_code
from caffelike.net.weights import tensor_of
from caffelike.nn.optim import CaffeOptimizer, RuleSettings, add_decay_
from caffelike.solvers import policies
from caffelike.solvers.rules import RULES

# So many updates are made at the start, and again after the rate has changed.
_UPDATES = 3
# Each parameter becomes so many values, from far below Adam's epsilon to far above it.
_SIZES = torch.logspace(-10, -1, 32, dtype=torch.float64)
_CHECKPOINTS = 300
# On the tolerance of outputs. Gradients sum many more rounded terms than those do.
GRADIENT_LEEWAY = 10


class _Rule(NamedTuple):
    lr: float
    weight_decay: float
    momentum: float
    momentum2: float
    rms_decay: float
    delta: float
    solver_type: str
    l1: bool
    # The ways in which torch's optimizers depart from Caffe's.
    rate_outside: bool = False
    late_epsilon: bool = False
    decoupled: bool = False


# What a parameter group may call the numbers of a rule. Adam's has the two momenta as `betas`.
_KEYS = {
    "lr": ["lr"],
    "weight_decay": ["weight_decay"],
    "momentum": ["momentum", "rho"],
    "momentum2": ["momentum2"],
    "rms_decay": ["alpha", "rms_decay"],
    "delta": ["eps", "delta"],
}
_MULTIPLIERS = {"lr": ("base_lr", "lr_mult"), "weight_decay": ("weight_decay", "decay_mult")}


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
    """The port's optimizer makes some updates at the start, and some after the rate has changed.

    Between them only its scheduler is stepped.
    """

    def __init__(
        self,
        solver: SolverParameter,
        graph: Graph,
        pairs: Sequence[WeightPair],
        module: nn.Module,
        make: Callable[..., Any],
        tolerance: float = TOLERANCE,
    ) -> None:
        self._solver, self._graph, self._pairs = solver, graph, pairs
        self._module, self._make, self._tolerance = module, make, tolerance
        self.expected = _caffe_factors(solver)
        # The first iteration with another rate than Caffe's, and the port's factor there.
        self._departure: tuple[int, float] | None = None
        # Each parameter's values after each update.
        self._paths: dict[Tensor, list[Tensor]] = {x: [] for x in module.parameters()}
        # Warnings are about the order of the two steps.
        with _shrunk(module), user_code("the optimizer"), warnings.catch_warnings(action="ignore"):
            self.optimizer, self.scheduler = self._made()
            groups = [
                dict(group, lr=float(group.get("initial_lr", group["lr"])), factors=[])
                for group in self.optimizer.param_groups
            ]
            self._run(groups)
        self.group_of = {weight: group for group in groups for weight in group["params"]}
        # For each pair: Caffe's rule, and the one that the port follows, if it is a known one.
        self._rules = list(self._recognised())

    def _made(self) -> tuple[Any, Any]:
        takes_parameters = "param" in next(iter(inspect.signature(self._make).parameters), "")
        made = self._make(self._module.parameters() if takes_parameters else self._module)
        optimizer, scheduler, *_ = *(made if isinstance(made, tuple | list) else [made]), None
        require(hasattr(optimizer, "param_groups"), "it must return an optimizer")
        return optimizer, scheduler

    def _run(self, groups: list[dict[str, Any]]) -> None:
        first_rate = self.expected[0] or 1
        changes = (at for at, x in self.expected.items() if not 0.7 < x / first_rate < 1.4)
        start = max(next(changes, 0), _UPDATES)
        updating = [*range(_UPDATES), *range(start, start + _UPDATES)]
        pairs = list(zip(groups, self.optimizer.param_groups, strict=True))
        for at in range(max(*updating, *self.expected) + 1) if self.scheduler else updating:
            if self.scheduler is None:
                for first, group in pairs:
                    group["lr"] = first["lr"] * _factor(self._solver, at)
            elif at in self.expected and not self._departure:
                found = (float(group["lr"]) / first["lr"] for first, group in pairs if first["lr"])
                wrong = (x for x in found if not math.isclose(x, self.expected[at], rel_tol=1e-3))
                self._departure = next(((at, factor) for factor in wrong), None)
            if at in updating:
                for first, group in pairs:
                    first["factors"].append(float(group["lr"]) / (first["lr"] or 1))
                self._update(_draw(updating.index(at) + 1))
            if self._departure and at >= updating[-1]:
                break
            if self.scheduler:
                self.scheduler.step()

    def _update(self, gradient: Tensor) -> None:
        for parameter in self._paths:
            if parameter.requires_grad:
                parameter.grad = gradient.to(parameter, copy=True).view_as(parameter)
        self.optimizer.step()
        for parameter, path in self._paths.items():
            path.append(parameter.detach().flatten().to("cpu", copy=True))

    def _recognised(self) -> Iterator[tuple[WeightPair, _Rule, _Rule | None]]:
        multipliers = {tensor_of(x): (x.lr_mult, x.decay_mult) for x in self._graph.parameters}
        known: dict[object, _Rule | None] = {}
        for pair in self._pairs:
            # A weight that only a test net has must stay as it is.
            ours = _rule_of(self._solver, *multipliers.get(pair.ours, (0, 0)))
            group, path = self.group_of.get(pair.theirs), self._paths.get(pair.theirs)
            if not (group and path):
                yield pair, ours, ours._replace(lr=0)
                continue
            if (key := (ours, id(group), *path[-1].tolist())) not in known:
                rules = _variants(ours, group)
                fitting = (x for x in rules if _follows(x, group, path, self._tolerance))
                known[key] = next(fitting, None)
            yield pair, ours, known[key]

    def mistakes(self) -> Iterator[UpdateMistake]:
        if self._departure and self._pairs:
            at, factor = self._departure
            text = (
                f"At iteration {at} the port's rate is {factor:.4g} times its first, and Caffe's "
                f"{self.expected[at]:.4g} times. The scheduler was stepped once an iteration."
            )
            remedy = f'Follow lr_policy "{self._solver.lr_policy}".'
            place = type(self.scheduler).__name__
            yield UpdateMistake(self._pairs[0].step, "rate schedule", text, remedy, place)
        learning = [(ours, theirs) for _, ours, theirs in self._rules if theirs and ours.lr]
        for pair, ours, theirs in self._rules:
            place = f"{pair.name} under {type(self.optimizer).__name__}"
            for change in _changes(ours, theirs, learning):
                yield UpdateMistake(pair.step, *change, place)

    def mended(self) -> "Updates":
        """With the remedies applied: only Caffe's blobs learn, with Caffe's numbers and rates."""

        def make(module: nn.Module) -> Any:
            optimizer, rule = self._made()[0], self._rules[0][1]
            # The fields after the numbers say which optimizer it is.
            if any(x and x[len(_KEYS) :] != rule[len(_KEYS) :] for *_, x in self._rules):
                everything = [{"params": list(module.parameters())}]
                optimizer = CaffeOptimizer(everything, RULES[rule.solver_type], l1=rule.l1)
            own = {weight: group for group in optimizer.param_groups for weight in group["params"]}
            groups = {
                pair.theirs: own.get(pair.theirs, optimizer.defaults) | _group(pair.theirs, ours)
                for pair, ours, _ in self._rules
            }
            optimizer.param_groups = list(groups.values())
            return optimizer

        return Updates(self._solver, self._graph, self._pairs, self._module, make)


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
def _shrunk(module: nn.Module) -> Iterator[None]:
    """Within the block, each parameter is a few doubles, which show even a rate of 1e-10."""
    before = {parameter: parameter.data for parameter in module.parameters()}
    try:
        for x in before:  # The number of axes stays, as groups often go by it.
            x.grad, x.data = None, _first_weights().to(x.device).view(-1, *[1] * (x.ndim - 1))
        yield
    finally:
        for x, content in before.items():
            x.grad, x.data = None, content


def _rule_of(s: SolverParameter, lr_mult: float, decay_mult: float) -> _Rule:
    rate, decay = policies.base_rate(s) * lr_mult, s.weight_decay * decay_mult
    l1 = s.regularization_type == "L1"
    return _Rule(rate, decay, s.momentum, s.momentum2, s.rms_decay, s.delta, s.type, l1)


def _group(weight: Tensor, rule: _Rule) -> dict[str, Any]:
    numbers = {key: getattr(rule, name) for name, keys in _KEYS.items() for key in keys}
    betas = rule.momentum, rule.momentum2
    return numbers | {"params": [weight], "initial_lr": rule.lr, "lr_mult": 1, "betas": betas}


def _variants(ours: _Rule, group: dict[str, Any]) -> list[_Rule]:
    """Caffe's rule with some of the port's own settings, those with the fewest changes first."""
    group = group | dict(zip(["momentum", "momentum2"], group.get("betas", ()), strict=False))
    numbers = {key: x for key, x in group.items() if isinstance(x, int | float)}
    stated: dict[str, list[Any]] = {
        name: [numbers[key] for key in keys if key in numbers] for name, keys in _KEYS.items()
    }
    stated["lr"] += [group["lr"] * group.get("lr_mult", 1), 0]
    stated["weight_decay"] += [0]
    kind = "Adam" if "betas" in group else "Nesterov" if group.get("nesterov") else "SGD"
    stated |= {"solver_type": [kind], "l1": [False], "rate_outside": [True], "decoupled": [True]}
    stated["late_epsilon"] = [True] if "Adam" in (ours.solver_type, kind) else []
    choices = [
        [own, *dict.fromkeys(x for x in stated[name] if not _is_same(x, own))]
        for name, own in ours._asdict().items()
    ]
    return sorted(starmap(_Rule, product(*choices)), key=lambda rule: sum(map(ne, rule, ours)))


def _is_same(first: Any, second: Any) -> bool:
    return first == second if isinstance(second, str) else math.isclose(first, second, rel_tol=1e-6)


def _follows(rule: _Rule, group: dict[str, Any], path: list[Tensor], tolerance: float) -> bool:
    """Whether the rule leads along the port's `path`."""
    kind, before, decay = RULES[rule.solver_type], _first_weights(), rule.weight_decay
    # The port's own rounding of the decay shows where that nearly cancels a gradient.
    decay = group["weight_decay"] if _is_same(group.get("weight_decay", math.nan), decay) else decay
    history = [[torch.zeros_like(before)] for _ in range(kind.histories)]
    for number, (factor, after) in enumerate(zip(group["factors"], path, strict=True), 1):
        gradients, rate = [_draw(number)], rule.lr * factor
        add_decay_(gradients, [before], 0 if rule.decoupled else decay, rule.l1)
        delta = rule.delta * (math.sqrt(1 - rule.momentum2**number) if rule.late_epsilon else 1)
        lr = (1 if rule.rate_outside else rate) * kind.correction(
            rule.momentum, rule.momentum2, number
        )
        settings = RuleSettings(lr, rule.momentum, rule.momentum2, rule.rms_decay, delta)
        amount = kind.amounts(settings, gradients, *history)[0] * (rate if rule.rate_outside else 1)
        amount = amount + (rate * decay * before if rule.decoupled else 0)
        if (
            (before - after - amount).abs() > tolerance * amount.abs() + 1e-15 * before.abs()
        ).any():
            return False
        before = after
    return True


def _changes(
    ours: _Rule, theirs: _Rule | None, learning: list[tuple[_Rule, _Rule]]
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
    for name in _KEYS:
        if (found := getattr(theirs, name)) == (own := getattr(ours, name)):
            continue
        if name in _MULTIPLIERS:
            whole, part = _MULTIPLIERS[name]
            numbers = [(getattr(a, name), getattr(b, name)) for a, b in learning]
            is_everywhere = own and all(_is_same(b, a * found / own) for a, b in numbers)
            text = f"Its {name} is {found:g}, and Caffe's {whole} times {part} is {own:g}."
            remedy = f"Put it into a group with {name}={own:g}."
            yield whole if is_everywhere else part, text, remedy
        else:
            cause = "Adam epsilon" if name == "delta" and ours.solver_type == "Adam" else name
            text = f"The port has {found:g} where Caffe's {name} is {own:g}."
            yield cause, text, f"Make it {own:g}."
