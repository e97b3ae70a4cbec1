"""Two runs' solvers and nets, compared by meaning."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import compress
from typing import Literal

from caffelike import glog
from caffelike.errors import InputError
from caffelike.formats import fields, prototxt
from caffelike.formats.differences import (
    INPUT,
    WiredLayer,
    WiredNet,
    differing_fields,
    pair_layers,
    wired,
)
from caffelike.formats.fields import Field
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TEST, TRAIN, NetParameter, NetState, SolverParameter, copy_of
from caffelike.formats.spelling import unread_fields
from caffelike.formats.upgrade import SOLVER_TYPES, upgrade_net
from caffelike.graph.rules import is_included
from caffelike.logs.echo import Echo
from caffelike.logs.parsed import LoggedRun
from caffelike.solvers import policies

# Settings that leave the updates alone. The patterns also cover forks' fields.
_HARMLESS_IN_SOLVER = re.compile(
    r"test|snapshot|display|debug|device|solver_mode|random_seed|average_loss|layer_wise_reduce"
    r"|engine|^(train_)?net$|^weights$|^train_state|^eval_type|^ap_version|^show_"
)
_HARMLESS_IN_LAYER = re.compile(r"engine|backend|prefetch|^force_(nd|back)|cudnn|threads|^cache")
_PATH = re.compile(r"source|file|folder|(^|_)(dir|path)")
_FIELDS_OF_SOLVER_TYPE = {
    "SGD": (),
    "Nesterov": (),
    "AdaGrad": ("delta",),
    "RMSProp": ("delta", "rms_decay"),
    "AdaDelta": ("delta",),
    "Adam": ("delta", "momentum2"),
}
_MOST_NAMED = 2
_GPUS = "the number of GPUs (each adds a batch)"
SOLVER, TRAIN_NET = "solver", "train net"


@dataclass(frozen=True)
class Change:
    # The solver, one of its nets, or the run.
    part: str
    field: str
    a: str
    b: str
    # Whether it changes what is learnt or measured. If not, it is only noted.
    matters: bool
    kind: Literal["setting", "layers", "shape", "gpus", "weights"] = "setting"
    # Of the kind "layers": how many only one net has.
    count: int = 1
    layer: str | None = None
    is_of_test_net: bool = False

    @property
    def place(self) -> str:
        return self.part if self.layer is None else f'{self.part}, layer "{self.layer}"'

    @property
    def name(self) -> str:
        """Of the field, without the blocks around it."""
        return self.field.rpartition(".")[2]

    def __str__(self) -> str:
        verb = "are" if self.count > 1 else "is"
        return f"{self.place}: {self.field} {verb} {self.a} in A, {self.b} in B"


def title_of_test_net(number: int) -> str:
    return f"test net #{number}" if number else "test net"


def echoes_of(run: LoggedRun) -> dict[str, Echo | None]:
    """By their titles. None stands for one that the log should have, but does not show."""
    first = title_of_test_net(0) if run.command == "test" else TRAIN_NET
    solver = {SOLVER: run.solver} if run.command == "train" else {}
    tests = {title_of_test_net(number): net for number, net in sorted(run.test_nets.items())}
    return solver | {first: run.train_net} | tests


class SetUpComparison:
    """Collects the changes between pairs of runs, and notes on what could not be compared."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.notes: list[str] = []
        # What is there, and could not be read.
        self.read_errors: list[str] = []
        # The titles of the parts that both sides show.
        self.compared: list[str] = []
        self._seen: set[tuple[Echo, Echo]] = set()

    @property
    def differences(self) -> list[Change]:
        return [change for change in self.changes if change.matters]

    def compare_runs(self, a: LoggedRun, b: LoggedRun) -> None:
        self.compare_parts(echoes_of(a), echoes_of(b))
        if not (a.train_net and b.train_net and a.train_net.is_whole and b.train_net.is_whole):
            self.changes += _shape_changes(a, b)
        self.changes += _start_changes(a, b)
        self._compare_gpus(a, b)
        self.changes = list(dict.fromkeys(self.changes))

    def compare_parts(self, a: Mapping[str, Echo | None], b: Mapping[str, Echo | None]) -> None:
        for part in {**a, **b}:
            phase = TRAIN if part in (SOLVER, TRAIN_NET) else TEST
            self.compare_echoes(part, a.get(part), b.get(part), phase)

    def _compare_gpus(self, a: LoggedRun, b: LoggedRun) -> None:
        shows_batch = (a.train_net and b.train_net) or (a.shapes and b.shapes)
        # Where other ranks write to the log too, one device does not mean one batch.
        x, y = (0 if run.has_other_ranks and run.gpus == 1 else run.gpus for run in (a, b))
        if a.command != "train" or max(x, y) <= 1:
            return
        if not (x and y):
            self.notes.append(
                f"{'A' if x else 'B'} has {x or y} GPUs, and the other log does not say how many "
                "it has, so their effective batches are not compared"
            )
            return
        if not shows_batch and (a.divides_batch or b.divides_batch):
            self.notes.append("NVCaffe divides the batch among its GPUs, so they count as one")
            x, y = (1 if run.divides_batch else run.gpus for run in (a, b))
        if x != y:
            self.changes.append(Change("run", _GPUS, str(x), str(y), matters=True, kind="gpus"))

    def weigh_batch(self, *train_nets: Echo | None) -> None:
        """GPUs, batch_size and iter_size may make up for each other. Call this last."""
        factors = list(filter(is_batch_factor, self.changes))
        ratios = {(c.name, Fraction(int(c.b), int(c.a))) for c in factors}
        if len(ratios) < 2 or len(dict(ratios)) < len(ratios):  # Or a factor changes in two ways.
            return
        ratio = math.prod(dict(ratios).values())
        name = "the effective batch (GPUs x batch_size x iter_size)"
        if ratio != 1:
            self.notes.append(f"{name} of B is {float(ratio):g} times that of A")
            return
        note = f"{name} is the same in A and B"
        if "batch_size" in dict(ratios) and any(map(_depends_on_batch_size, train_nets)):
            note += ", but BatchNorm or a loss that is not normalized sees only batch_size"
            factors = [change for change in factors if change.name != "batch_size"]
        self.notes.append(note)
        self.changes = [replace(c, matters=False) if c in factors else c for c in self.changes]

    def compare_echoes(self, part: str, a: Echo | None, b: Echo | None, phase: int) -> None:
        if not (a and b):
            whose = "neither A nor B shows" if a is b else f"{'B' if a else 'A'} does not show"
            self.notes.append(f"{whose} the {part}, so its settings are not compared")
            return
        if (a, b) in self._seen:
            return
        self._seen.add((a, b))
        for label, echo in ("A", a), ("B", b):
            if echo.damage:
                self.read_errors.append(f"{label}: the {part} is damaged at {echo.damage[:200]!r}")
        try:
            if a != b:
                found = _solvers(a, b) if part == SOLVER else _nets(part, a, b, phase)
                # A test net need not repeat what the train net has shown.
                known = {(c.layer, c.field, c.a, c.b): c.matters for c in self.changes}
                self.changes += [
                    replace(c, is_of_test_net=phase == TEST)
                    for c in found
                    if known.get((c.layer, c.field, c.a, c.b)) not in (True, c.matters)
                ]
        except InputError as error:
            self.read_errors.append(f"the {part} cannot be read: {error}")
            return
        if part not in self.compared:
            self.compared.append(part)
        if not all(echo.is_whole or echo.damage for echo in (a, b)):
            self.notes.append(f"the logged {part} is cut short, so only its start is compared")


def is_batch_factor(change: Change) -> bool:
    """Whether it changes one of the numbers whose product is the effective batch."""
    is_named = change.kind == "gpus" or change.name in ("iter_size", "batch_size")
    are_counts = all(re.fullmatch("[1-9][0-9]{0,9}", text) for text in (change.a, change.b))
    return is_named and are_counts and not change.is_of_test_net


def _depends_on_batch_size(net: Echo | None) -> bool:
    text = net.text if net else ""
    norms = re.findall(r"""type:\s*["']?(?:BatchNorm|BN)\b""", text)
    frozen = re.findall(r"use_global_stats:\s*true", text)
    return len(norms) > len(frozen) or bool(re.search(r"normalization:\s*NONE", text))


def _start_changes(a: LoggedRun, b: LoggedRun) -> Iterator[Change]:
    if a.finetuned_from != b.finetuned_from:
        # pycaffe does not log the weights that it loads, and a resumed run has no need to.
        is_known = all(
            run.solver and run.from_command_line and not run.resumed_from for run in (a, b)
        )
        x, y = (run.finetuned_from or "the fillers" for run in (a, b))
        matters = is_known and not (a.finetuned_from and b.finetuned_from)
        yield Change("run", "source of the first weights", x, y, matters, kind="weights")


def _shape_changes(a: LoggedRun, b: LoggedRun) -> Iterator[Change]:
    """Only the first shape that differs, since the rest follow. Old Caffe pads shapes with 1s."""
    depths = [sum(map(_computes, run.shapes.items())) for run in (a, b)]
    if depths[0] != depths[1] and (a if depths[0] < depths[1] else b).has_every_shape:
        x, y = (
            str(depth) if run.has_every_shape else f"at least {depth}"
            for run, depth in zip((a, b), depths, strict=True)
        )
        yield Change(TRAIN_NET, "the number of layers", x, y, matters=True, kind="shape")
    for position, (name, shapes) in enumerate(a.shapes.items()):
        pair = shapes, b.shapes.get(name, ())
        counts = [[shape.rpartition(" ")[2] for shape in tops] for tops in pair]
        if any(x != y for x, y in zip(*counts, strict=False)):
            ours, theirs = ([top.partition(" (")[0] for top in tops] for tops in pair)
            (batch_a, *item_a), (batch_b, *item_b) = ours[0].split(" "), theirs[0].split(" ")
            if batch_a == batch_b or item_a != item_b:
                x, y = " and ".join(ours), " and ".join(theirs)
                yield Change(TRAIN_NET, "the output shape", x, y, True, "shape", layer=name)
            elif not position:  # In mid-net it is a test net's batch, after a cut in the log.
                yield Change(TRAIN_NET, "batch_size", batch_a, batch_b, matters=True, layer=name)
            return


def _computes(layer: tuple[str, tuple[str, ...]]) -> bool:
    """False for the Splits that Caffe adds, and for layers whose tops are all scalars."""
    name, tops = layer
    return not name.endswith("_split") and any(not top.endswith("(1)") for top in tops)


def _unknown_fields(solver: SolverParameter, echo: Echo) -> Iterator[str]:
    """Fields are echoed by number, so those after a cut are not known, nor one that is damaged."""
    last = max((each.number for each, _ in solver.ListFields()), default=0)
    for each in () if echo.is_whole else solver.DESCRIPTOR.fields:
        is_cut = each.number > last or (each.number == last and each.is_repeated)
        if is_cut or (echo.damage and (each.is_repeated or not solver.HasField(each.name))):
            yield each.name


def _solvers(echo_a: Echo, echo_b: Echo) -> Iterator[Change]:
    (a, forks_a), (b, forks_b) = (echo.parse(SolverParameter) for echo in (echo_a, echo_b))
    for name in [*_unknown_fields(a, echo_a), *_unknown_fields(b, echo_b)]:
        a.ClearField(name)
        b.ClearField(name)
    for solver in a, b:
        if solver.HasField("solver_type"):
            solver.type = SOLVER_TYPES[solver.solver_type]
        solver.clip_gradients = -1 if solver.clip_gradients < 0 else solver.clip_gradients
        # Nets have echoes of their own, and `caffe train` always sets a state.
        for name in "solver_type", "net_param", "train_net_param", "test_net_param":
            solver.ClearField(name)
        solver.train_state.stage[:] = list(filter(None, solver.train_state.stage))
    idle = _idle_fields(a) | _idle_fields(b)
    found = list(fields.differing(a, b))
    if echo_a.is_whole and echo_b.is_whole:
        own = ([field for field in forks if not field.blocks] for forks in (forks_a, forks_b))
        found += fields.differing_settings(*(fields.fork_settings(forks, 0) for forks in own))
    for field in found:
        harmless = field.path in idle or _HARMLESS_IN_SOLVER.search(field.path)
        yield Change(SOLVER, field.path, field.a, field.b, not harmless)


def _idle_fields(solver: SolverParameter) -> set[str]:
    """The fields that have no effect on the updates of this solver."""
    idle = policies.unread_fields(solver)
    if idle and solver.lr_policy != "poly":  # A fork's own policy may read any.
        idle.add("max_iter")
    idle |= unread_fields(_FIELDS_OF_SOLVER_TYPE, solver.type)
    return idle | (set() if solver.weight_decay else {"regularization_type"})


def _layers(echo: Echo, phase: int) -> tuple[WiredNet, dict[str, str]]:
    """The layers, and the settings of the whole net."""
    net, unknown = echo.parse(NetParameter)
    by_position = defaultdict(list)
    for field in unknown:
        by_position[field.blocks[0][1] if field.blocks else None].append(field)
    echoed = len(net.layer) + len(net.layers)
    upgrade_net(net)
    selected = [True] * len(net.layer) if echo.state is None else _selected(net, echo.state)
    positions = compress(range(echoed - len(net.layer), echoed), selected)
    layers = wired(compress(net.layer, selected), phase)
    for position, layer in zip(positions, layers.values(), strict=True):
        layer.fork_settings.update(fields.fork_settings(by_position[position], 1))
    own = fields.fork_settings(by_position[None], 0)
    return layers, own | {"force_backward": str(net.force_backward).lower()}


def _selected(net: NetParameter, text: str) -> list[bool]:
    state = copy_of(net.state)
    state.MergeFrom(prototxt.parse(text, NetState, "the state"))
    with glog.collected_warnings():  # Caffe logs each layer that it leaves out.
        return [is_included(layer, state) for layer in net.layer]


def _nets(part: str, echo_a: Echo, echo_b: Echo, phase: int) -> Iterator[Change]:
    (a, forks_a), (b, forks_b) = _layers(echo_a, phase), _layers(echo_b, phase)
    partners = pair_layers(a, b, echo_a.is_whole and echo_b.is_whole)
    paired = set(partners.values())
    lost = {name: x for name, x in a.items() if name not in partners and echo_b.is_whole}
    added = {name: y for name, y in b.items() if name not in paired and echo_a.is_whole}
    yield from _on_one_side(part, list(lost.values()))
    yield from (replace(c, a=c.b, b=c.a) for c in _on_one_side(part, list(added.values())))
    for name in filter(partners.__contains__, a):
        x, y = a[name], b[partners[name]]
        if x.name != y.name:
            yield Change(part, "name", f'"{x.name}"', f'"{y.name}"', matters=False, layer=name)
        # A layer that is put in or left out changes the next one's input too. Say it once.
        follows = any(w in lost for w, _ in x.inputs) or any(w in added for w, _ in y.inputs)
        for field in differing_fields(x, y, partners):
            if not (follows and field.path == INPUT):
                matters = _matters(field, x, phase)
                yield Change(part, field.path, field.a, field.b, matters, layer=name)
    if echo_a.is_whole and echo_b.is_whole:
        for field in fields.differing_settings(forks_a, forks_b):
            matters = not _HARMLESS_IN_LAYER.search(field.name)
            yield Change(part, field.path, field.a, field.b, matters)


def _on_one_side(part: str, layers: list[WiredLayer]) -> Iterator[Change]:
    """The changes for layers that only one net has, worded as if that were A."""
    acting = list(filter(_affects_results, layers))
    if len(acting) > _MOST_NAMED:
        counts = Counter(layer.type for layer in acting).most_common()
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts)
        field = f'{len(acting)} layers from "{acting[0].name}" to "{acting[-1].name}"'
        yield Change(part, field, kinds, "absent", matters=True, kind="layers", count=len(acting))
        layers = [layer for layer in layers if not _affects_results(layer)]
    for x in layers:
        yield Change(part, f'layer "{x.name}"', x.type, "absent", _affects_results(x), "layers")


def _affects_results(layer: WiredLayer) -> bool:
    kind = kind_of(layer.settings)
    return not (kind.is_metric or kind.is_sink)


def _matters(field: Field, layer: WiredLayer, phase: int) -> bool:
    if _HARMLESS_IN_LAYER.search(field.name) or not _affects_results(layer):
        return False
    if _PATH.search(field.name):
        return field.name == "mean_file" and not field.is_in_both
    # A test net takes its weights from the train net, and its batches add up to one mean.
    return phase == TRAIN or not re.search(r"^param\[|filler|batch_size|dropout", field.path)
