"""What an export or a port starts from: a net or solver file, made into nets that run."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from caffelike import glog
from caffelike.check.inspection import build_without_user_code, inspect_net
from caffelike.check.preprocessing import ExpectedInput, find_deploy
from caffelike.errors import InputError, error_context, require, require_none
from caffelike.export.baking import Baking, bake, left_to_do
from caffelike.export.plan import Absorbs, Plan, is_affine_part, make_plan, measures_batches
from caffelike.formats import binary
from caffelike.formats.blobs import Shape
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TEST, LayerParameter
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph, Step
from caffelike.layers.base import LAYER_TYPES
from caffelike.layers.sources import Input, Source
from caffelike.net import weights
from caffelike.net.module import Net
from caffelike.net_source import NetSource
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness
from caffelike.solvers.definition import SolverDefinition
from caffelike.solvers.resume import find_model

MODEL_ALONE = "--model ports the net without training"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Request(NetSource):
    """What to export. A `definition` that has been read takes the place of the file."""

    outputs: Sequence[str] = ()
    # Whether the `weights` may leave layers out.
    keep_fillers: bool = False
    baking: Baking = field(default_factory=Baking)
    definition: NetDefinition | None = None


@dataclass
class Phase:
    """A train or test net. Its data layers need not have found their data."""

    net: Net
    # The steps that supply its inputs, each with the data layer as it is written.
    feeds: dict[Step, Source]

    def plan(self) -> Plan:
        outputs = [value.name for value in self.net.graph.outputs]
        return make_plan(self.net.graph, list(self.feeds), outputs, is_affine_part)


@contextmanager
def quietly() -> Iterator[None]:
    """Building nets logs Caffe's set-up lines. Keep only the warnings, once each."""
    with glog.collected_warnings() as warnings:
        yield
    for warning in dict.fromkeys(warnings):
        glog.warn(warning)


class Project:
    """Has the deploy net's graph. `build` gives it weights, and adds the solver's nets."""

    net: Net

    def __init__(self, request: Request) -> None:
        self.request, self.recording = request, request.recording
        self.solver: SolverDefinition | None = None
        self.phases: list[Phase] = []
        if definition := request.definition:
            definition.state.phase = TEST
        else:
            definition, self.solver = request.read_tested()
        self.definition: NetDefinition = definition
        if definition.fitted and not (request.outputs or request.shapes):
            _require_runnable(definition)
        self.deploy, known = find_deploy(
            definition, request.shapes, request.outputs, request.weights, request.recording
        )
        with error_context(definition.source):
            self.pixel_inputs = bake(self.deploy, request.baking, known, definition.paths)
        self._preprocessing = left_to_do(known, request.baking)
        self._connect()
        if measuring := [step for step in self.graph.steps if measures_batches(step.layer)]:
            glog.warn(
                f"{measuring[0].place}: this BatchNorm uses each batch's own statistics even in "
                "TEST, as in Caffe; for the stored ones, remove use_global_stats: false"
            )

    def _connect(self) -> None:
        self.graph = build_without_user_code(self.deploy.definition(self.definition))
        self.expected = ExpectedInput(
            self.graph, self._preprocessing, self.request.outputs, not self.deploy.guessed
        )

    def reshape(self, inputs: Mapping[str, Shape]) -> None:
        """Give all inputs other shapes, before `build`."""
        for spec in self.deploy.net.layer:
            for name, shape in zip(spec.top, spec.input_param.shape, strict=False):
                shape.dim[:] = inputs[name]
        self._connect()

    def require_size(self) -> None:
        self.deploy.require_size(self.definition.source)

    def plan(self, absorbs: Absorbs = is_affine_part) -> Plan:
        feeds = [step for step in self.graph.steps if kind_of(step.spec).is_input]
        return make_plan(self.graph, feeds, self.deploy.outputs, absorbs)

    def build(self, *, with_phases: bool = False, fills: bool = True) -> None:
        """With a solver's seed, and its data at hand, the first weights are Caffe's."""
        for step in self.graph.user_code_steps:
            raise InputError(
                f"{step.place}: a Python layer's code is not imported, so the net cannot run; "
                "--outputs can end the net before it"
            )
        seed = self.solver.solver.random_seed if self.solver else 0
        randomness = Randomness(seed if seed >= 0 else secrets.randbits(31))
        if self.solver and with_phases:
            tests = map(self.solver.test_net, range(len(self.solver.solver.test_iter)))
            self.phases = [
                self._phase(net, randomness) for net in (self.solver.train_net(), *tests)
            ]
        self.net = Net(self.graph, randomness, _CPU, fills=fills)
        graphs = self.graphs
        for graph in graphs[1:-1]:
            weights.share(graphs[0], graph)
        if self.phases:
            weights.share(graphs[1 if graphs[2:] else 0], self.graph)

    @property
    def graphs(self) -> list[Graph]:
        """The train net's first, and the deploy net's last."""
        return [*(phase.net.graph for phase in self.phases), self.graph]

    def _phase(self, definition: NetDefinition, randomness: Randomness) -> Phase:
        inspection = inspect_net(definition, self.request.shapes)
        require_none(inspection.findings.texts("error"))
        # A data layer that is still in the deploy net, and is no input, gives constants.
        sources = [step for step in self.graph.steps if not step.bottoms]
        constants = {step.name for step in sources if not kind_of(step.spec).is_input}
        feeds = {}
        for step in inspection.graph.steps:
            require(
                not step.layer.needs_user_code,
                f"{step.place}: train.py cannot run a Python layer; {MODEL_ALONE}",
            )
            if step in inspection.unknown:
                raise InputError(next(str(x) for x in inspection.findings if x.layer == step.name))
            if isinstance(step.layer, Source) and step.name not in constants:
                feeds[step] = step.layer
                if step.layer not in inspection.opened:
                    stand_in = LayerParameter(name=step.name, type="Input", top=step.spec.top)
                    step.layer = Input(stand_in, definition.state.phase, definition.paths)
        return Phase(Net(inspection.graph, randomness, _CPU), feeds)

    def lacking(self, loaded: set[Step]) -> str:
        """The names of the layers that have only their fillers' values."""
        graph = self.graphs[0]
        return weights.unloaded(graph, loaded.union(s for s in graph.steps if s.spec.blobs))


def _require_runnable(definition: NetDefinition) -> None:
    """A train net often has a Python or fork's layer between its predictions and its losses."""
    computed, ends, first = set(definition.fitted), list[str](), None
    for spec in definition.net.layer:
        known, kind = LAYER_TYPES.get(spec.type), kind_of(spec)
        if not spec.bottom or any(spec.loss_weight) or kind.is_loss:
            continue
        if computed.issuperset(spec.bottom):
            computed.update(spec.top)
        elif (known is None or known.needs_user_code) and not kind.is_metric:
            read = [x for x in spec.bottom if x in computed and x not in definition.fitted]
            ends, first = ends + read, first or (spec if read else None)
    if first:
        raise InputError(
            f"{definition.source}: layer {first.name!r} is a {first.type} layer that needs the "
            f"training data; end the net before it with --outputs {','.join(dict.fromkeys(ends))}"
        )


def model_of_snapshot(written: str, paths: Paths) -> str:
    with error_context("snapshot"):
        path = paths.find(written)
    state, _ = binary.read_state(path)
    with error_context(f"{path}: learned_net"):
        return find_model(path, state.learned_net, paths)
