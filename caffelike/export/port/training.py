"""train.py: the parts of it that differ from project to project."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from caffelike import glog
from caffelike.errors import blame, require, require_none
from caffelike.export.plan import measures_batches
from caffelike.export.port.code import Routine
from caffelike.export.port.fillers import filler_call
from caffelike.export.port.functions import Body
from caffelike.export.port.library import LIBRARY, defined_in
from caffelike.export.port.loaders import LOADERS
from caffelike.export.port.model import Model
from caffelike.export.port.syntax import Source, call, indented, literal
from caffelike.export.project import MODEL_ALONE, Phase
from caffelike.forks.dialect import added_fields
from caffelike.formats.schema import SolverParameter
from caffelike.net.weights import tensor_of
from caffelike.solvers.definition import SolverDefinition, setting_faults

_RATE_FACTORS = {
    "fixed": "1",
    "step": "{gamma} ** (iteration // {stepsize})",
    "multistep": "{gamma} ** sum(iteration >= milestone for milestone in MILESTONES)",
    "exp": "{gamma} ** iteration",
    "inv": "(1 + {gamma} * iteration) ** -{power}",
    "poly": "max(0, 1 - iteration / MAX_ITER) ** {power}",
    "sigmoid": "0.5 + 0.5 * math.tanh({gamma} * (iteration - {stepsize}) / 2)",
}
# torch's own are used where their rule is Caffe's.
_OPTIMIZERS = {
    "SGD": "CaffeSGD(groups, momentum={momentum})",
    "Nesterov": "CaffeSGD(groups, momentum={momentum}, nesterov=True)",
    "AdaGrad": "torch.optim.Adagrad(groups, eps={delta})",
    "RMSProp": "torch.optim.RMSprop(groups, alpha={rms_decay}, eps={delta})",
    "AdaDelta": "torch.optim.Adadelta(groups, rho={momentum}, eps={delta})",
    "Adam": "CaffeAdam(groups, betas=({momentum}, {momentum2}), eps={delta})",
}
_NUMBERS = ("gamma", "stepsize", "power", "momentum", "momentum2", "rms_decay", "delta")
# Solver fields that become constants of the same name.
_CONSTANTS = (
    "max_iter",
    "base_lr",
    "lr_policy",
    "iter_size",
    "display",
    "average_loss",
    "test_interval",
    "test_initialization",
    "test_compute_loss",
    "snapshot",
    "snapshot_after_train",
)


def function_names(phases: Sequence[Phase]) -> list[str]:
    """The stems of each net's two functions."""
    tests = len(phases) - 1
    return ["train", *(["test"] if tests == 1 else [f"test{index}" for index in range(tests)])]


def require_portable(definition: SolverDefinition, phases: Sequence[Phase]) -> None:
    with blame(definition.source):
        require_none(setting_faults(definition.solver))
        require(definition.solver.HasField("max_iter"), "max_iter is missing")
        foreign = added_fields(definition.solver)
        require(not foreign, f"train.py has no {', '.join(foreign)}; {MODEL_ALONE}")
    graph = phases[0].net.graph
    require(
        any(entry.lr_mult for entry in graph.parameters),
        f"{graph.source}: the net has no weights to train; {MODEL_ALONE}",
    )
    require_none(fault for phase in phases for fault in _faults(phase))


def _faults(phase: Phase) -> Iterator[str]:
    for step, layer in phase.feeds.items():
        if not LOADERS.has(layer):
            spec = layer.spec
            fields = ", ".join(added_fields(spec.data_param) + added_fields(spec.transform_param))
            what = f"type {spec.type!r}" + f" with {fields}" * bool(fields)
            yield f"{step.place}: {what} has no {LOADERS.noun}; {MODEL_ALONE}"
    for step in phase.net.graph.steps:
        if measures_batches(step.layer) and _values_per_channel(step.tops[0].shape) == 1:
            yield f"{step.place}: torch cannot normalise one value per channel; {MODEL_ALONE}"


def _values_per_channel(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:1] + shape[2:])


def train_source(
    definition: SolverDefinition,
    phases: Sequence[Phase],
    model: Model,
    model_text: str,
    folder: str,
) -> str:
    solver = definition.solver
    numbers = {name: literal(getattr(solver, name)) for name in _NUMBERS}
    constants = _constants(definition, folder) | {
        "NET_NAME": glog.one_line(phases[0].net.graph.name),
        "MULTIPLIERS": _multipliers(phases[0], model),
    }
    parts = {name: f"{name} = {literal(value)}" for name, value in constants.items()}
    parts |= _nets(solver, phases, model)
    parts["build_net"] = _function("build_net() -> Net", *_building(model))
    parts["fill_weights"] = "@torch.no_grad()\n" + _function(
        "fill_weights(net: Net) -> None", '"""The fillers."""', *_filling(model)
    )
    parts["make_optimizer"] = _function(
        "make_optimizer(groups: list[dict[str, Any]]) -> torch.optim.Optimizer",
        "return " + _OPTIMIZERS[solver.type].format(**numbers),
    )
    parts["rate_factor"] = _function(
        "rate_factor(iteration: int) -> float",
        "return " + _RATE_FACTORS[solver.lr_policy].format(**numbers).replace("--", ""),
    )
    docstring = f"Trains {model.title} as its Caffe solver does, and logs as Caffe does."
    ending = 'if __name__ == "__main__":\n    main()'
    return LIBRARY.write(docstring, ending, parts, in_model=defined_in(model_text))


def _function(signature: str, *lines: str) -> str:
    return "\n".join([f"def {signature}:", *indented(lines)])


def _constants(definition: SolverDefinition, folder: str) -> dict[str, object]:
    solver, is_l1 = definition.solver, definition.solver.regularization_type == "L1"
    milestones: list[int] = []
    for value in solver.stepvalue if solver.lr_policy == "multistep" else []:
        # Caffe cuts at most once in an iteration.
        milestones.append(max(value, milestones[-1] + 1 if milestones else 0))
    name = os.path.basename(definition.snapshot_prefix) or "net"
    return {name.upper(): getattr(solver, name) for name in _CONSTANTS} | {
        "ROOT": _root(Path(folder).resolve()),
        "SEED": solver.random_seed if solver.random_seed >= 0 else None,
        "USE_GPU": solver.solver_mode == solver.GPU,
        "MILESTONES": milestones,
        "WEIGHT_DECAY": 0 if is_l1 else solver.weight_decay,
        "L1_DECAY": solver.weight_decay if is_l1 else 0,
        "CLIP_GRADIENTS": solver.clip_gradients if solver.clip_gradients >= 0 else None,
        "SNAPSHOT_PREFIX": Source(f'HERE / "snapshots" / {literal(name)}'),
    }


def _root(folder: Path) -> Source:
    """A port inside the project moves with it."""
    if folder.is_relative_to(root := Path.cwd().resolve()):
        return Source("HERE" + ".parent" * len(folder.relative_to(root).parts))
    return call("Path", str(root))


def _multipliers(train: Phase, model: Model) -> Source:
    """Weights that only test nets have are not trained."""
    table = {tensor_of(e): (e.lr_mult, e.decay_mult) for e in train.net.graph.parameters}
    entries = [
        f"{literal(key)}: {literal(multipliers)}"
        for module in model.code.modules.values()
        for slot in module.slots
        if not slot.blob.statistic
        and (multipliers := table.get(slot.parameter, (0, 0))) != (1, 1)
        and (key := module.key(slot)) not in model.owners
    ]
    return Source(f"{{{', '.join(entries)}}}")


def _building(model: Model) -> list[str]:
    if any(module.has_statistics for module in model.code.modules.values()):
        return ["net = Net()", "average_as_caffe(net)", "return net"]
    return ["return Net()"]


def _filling(model: Model) -> Iterator[str]:
    """Tensors with the same filler are filled in one loop. Inline blobs stay as they are."""
    targets, norms = defaultdict(list), []
    for module in model.code.modules.values():
        for slot in module.slots:
            if not slot.step.spec.blobs and module.key(slot) not in model.owners:
                target = f"net.{module.key(slot)}" + ".T" * (slot.layout == "transposed")
                targets[filler_call(slot.blob.filler, "{}")].append(target)
        if module.has_statistics and not module.step.spec.blobs:
            norms.append(f"net.{module.name}")
    for filling, tensors in targets.items():
        if len(tensors) == 1:
            yield filling.format(*tensors)
        else:
            yield f"for tensor in [{', '.join(tensors)}]:"
            yield "    " + filling.format("tensor")
    if norms:
        yield f"for norm in [{', '.join(norms)}]:"
        yield "    for statistic in norm.buffers():"
        yield "        statistic.zero_()"


def _nets(solver: SolverParameter, phases: Sequence[Phase], model: Model) -> dict[str, str]:
    parts, tests = {}, []
    names = function_names(phases)
    for name, phase, routine in zip(names, phases, model.code.routines, strict=False):
        sources = [Source(LOADERS.of(layer)(layer)) for layer in phase.feeds.values()]
        batches = sources[0] if len(sources) == 1 else call("joined_batches", *sources)
        parts[f"{name}_batches"] = _function(f"{name}_batches() -> Batches", f"return {batches}")
        parts[f"{name}_outputs"] = _outputs(f"{name}_outputs", routine, model)
    for name, iterations in zip(names[1:], solver.test_iter, strict=True):
        tests.append(Source(f"Test({name}_outputs, {name}_batches, iterations={iterations})"))
    functions = [
        parts.pop(f"{name}_{part}") for name in names[1:] for part in ("batches", "outputs")
    ]
    parts["TESTS"] = "\n\n\n".join([*functions, f"TESTS: list[Test] = {literal(tests)}"])
    return parts


def _outputs(name: str, routine: Routine, model: Model) -> str:
    plan = routine.plan
    weights = {name: weight for name, _, weight in plan.losses}
    entries: list[tuple[str | None, str, float]] = [
        (glog.one_line(name), routine.tokens[value], weights.get(name, 0))
        for name, value in plan.outputs.items()
    ]
    entries += [
        (None, routine.tokens[v], weight) for name, v, weight in plan.losses if name is None
    ]
    tokens = [token for _, token, _ in entries]
    body = Body(model.code, routine.inputs, model.statements(routine), tokens, "net")
    outputs = [
        call("Output", shown, Source(variable), loss_weight=(weight, 0))
        for (shown, _, weight), variable in zip(entries, body.results, strict=True)
    ]
    parameters = ", ".join(["net: Net", *(f"{name}: Tensor" for name in body.parameters)])
    signature = f"{name}({parameters}) -> list[Output]"
    return _function(signature, *body.lines, f"return {literal(outputs)}")
