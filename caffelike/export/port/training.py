"""train.py, as far as it differs from project to project, and the files that it imports."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from caffelike import glog
from caffelike.check.settings import RULE_FIELDS
from caffelike.errors import error_context, require, require_none
from caffelike.export.plan import measures_batches
from caffelike.export.port.code import Routine, attribute
from caffelike.export.port.functions import Body
from caffelike.export.port.library import LIBRARY, NN_FILES, TEMPLATES, Library, definitions_in
from caffelike.export.port.loaders import batch_lines, filler_call
from caffelike.export.port.model import Model
from caffelike.export.port.plugins import refilling
from caffelike.export.port.syntax import Source, call, indented, literal
from caffelike.export.project import MODEL_ALONE, Phase
from caffelike.formats.dialect import added_fields
from caffelike.formats.schema import SolverParameter
from caffelike.net.weights import tensor_of
from caffelike.solvers import policies, rules
from caffelike.solvers.definition import SolverDefinition, setting_errors

_DATA_FILES = (f"{TEMPLATES}/errors.py", "formats/blobs.py", "data/__init__.py")
_LEVELDB_FILES = [f"data/leveldb/{name}.py" for name in ("coding", "table", "log", "reader")]
_OPTIMIZER = Library("nn/optim.py", "nn/schedules.py")
_UTILS = Library(f"{TEMPLATES}/utils.py")
_DATA = Library(
    *_DATA_FILES,
    "data/images.py",
    "data/lists.py",
    "lazily.py",
    "data/transform.py",
    f"{TEMPLATES}/dataloader.py",
)
# The modules beside train.py, each with its docstring. Each is imported only by earlier ones.
MODULES = {
    "optimizer": (_OPTIMIZER, "Caffe's update rule and learning rate policy."),
    "utils": (_UTILS, "Caffe's log, snapshots and fillers."),
    "dataloader": (_DATA, "Caffe's data layers as data sets."),
    "losses": (LIBRARY, "What the train and test nets need beside model.py."),
    "leveldb_reader": (
        Library(*_DATA_FILES, *_LEVELDB_FILES),
        "Reads a LevelDB's files directly, since LevelDB's library would lock and rewrite them.",
    ),
}
_TRAIN = Library(*NN_FILES, f"{TEMPLATES}/dataloader.py", f"{TEMPLATES}/train.py")

_LR_FACTORS = {
    "fixed": "1",
    "plateau": "1",  # With a plateau_winsize, it is refused.
    "step": "step_policy(iteration, gamma={gamma}, stepsize={stepsize})",
    "multistep": "multistep_policy(bisect_right(MILESTONES, iteration), gamma={gamma})",
    "exp": "exp_policy(iteration, gamma={gamma})",
    "inv": "inv_policy(iteration, gamma={gamma}, power={power})",
    "poly": "poly_policy(iteration, power={power}, max_iter=MAX_ITER)",
    "sigmoid": "sigmoid_policy(iteration, gamma={gamma}, stepsize={stepsize})",
}
# train.py keeps only the branches that these constants choose.
_DECIDING = """ITER_SIZE CLIP_GRADIENTS MILESTONES HAS_TESTS HAS_BATCH_NORM TEST_COMPUTE_LOSS
    SNAPSHOT_AFTER_TRAIN"""


def function_names(phases: Sequence[Phase]) -> list[str]:
    """The stems of each net's two functions."""
    tests = len(phases) - 1
    return ["train", *(["test"] if tests == 1 else [f"test{index}" for index in range(tests)])]


def require_portable(definition: SolverDefinition, phases: Sequence[Phase]) -> None:
    with error_context(definition.source):
        require_none(setting_errors(definition.solver))
        require(definition.solver.HasField("max_iter"), "max_iter is missing")
        require_none([*rules.errors(definition.solver), *policies.errors(definition.solver, 1)])
        foreign = added_fields(definition.solver)
        if definition.solver.lr_policy not in _LR_FACTORS:
            foreign.append(f"lr_policy {definition.solver.lr_policy!r}")
        require(not foreign, f"train.py has no {', '.join(foreign)}; {MODEL_ALONE}")
    graph = phases[0].net.graph
    require(
        any(entry.lr_mult for entry in graph.parameters),
        f"{graph.source}: the net has no weights to train; {MODEL_ALONE}",
    )
    require_none(error for phase in phases for error in _errors(phase))


def _errors(phase: Phase) -> Iterator[str]:
    for step, layer in phase.feeds.items():
        if layer.ported() is None:
            spec = layer.spec
            fields = ", ".join(added_fields(spec.data_param) + added_fields(spec.transform_param))
            what = f"type {spec.type!r} with {fields}" if fields else f"type {spec.type!r}"
            yield f"{step.place}: {what} has no data loader in train.py; {MODEL_ALONE}"
    for step in phase.net.graph.steps:
        shapes = [top.shape for top in step.tops if measures_batches(step.layer)]
        if any(math.prod(shape[:1] + shape[2:]) == 1 for shape in shapes):
            yield f"{step.place}: torch cannot normalise one value per channel; {MODEL_ALONE}"


def training_files(
    definition: SolverDefinition,
    phases: Sequence[Phase],
    model: Model,
    model_text: str,
    folder: str,
) -> dict[str, str]:
    """The source files, each before those that it imports."""
    solver = definition.solver
    constants = _constants(definition, folder) | {
        "NET_NAME": glog.one_line(phases[0].net.graph.name),
        "MULTIPLIERS": _multipliers(phases[0], model),
        "HAS_TESTS": bool(solver.test_iter),
        "HAS_BATCH_NORM": any(module.has_statistics for module in model.code.modules.values()),
    }
    parts = {name: f"{name} = {literal(value)}" for name, value in constants.items()}
    parts |= _nets(solver, phases, model) | _optimization(solver)
    parts["fill_weights"] = "@torch.no_grad()\n" + _function(
        "fill_weights(net: Net) -> None", '"""The fillers."""', *_filling(model)
    )
    in_model = {"model": [n for x in definitions_in(model_text) if not x.path for n in x.names]}
    imported = ("dataloader", "losses", "utils", "optimizer")
    beside = {module: MODULES[module][0].definitions for module in imported}
    train = _TRAIN.write(
        f"Trains {model.title} as its Caffe solver does, and logs as Caffe does.",
        'if __name__ == "__main__":\n    main()',
        replaced=parts,
        conditions={name: constants[name] for name in _DECIDING.split()},
        beside=beside | in_model,
    )
    sources = {"train.py": train}
    imports = {"losses": in_model, "dataloader": {"leveldb_reader": ["LevelDB"]}}
    for module, (library, docstring) in MODULES.items():
        if wanted := re.findall(rf"(?m)^from {module} import (\w+)$", "\n".join(sources.values())):
            sources[f"{module}.py"] = library.write(
                docstring,
                wanted=wanted,
                beside=imports.get(module, {}),
                callers=train if module == "losses" else "",
            )
    return sources


def _optimization(solver: SolverParameter) -> dict[str, str]:
    fields = {name: (getattr(solver, name), None) for name in RULE_FIELDS[solver.type]}
    rule, is_l1 = Source(solver.type.upper()), solver.regularization_type == "L1"
    numbers = {name: literal(getattr(solver, name)) for name in ("gamma", "stepsize", "power")}
    return {
        "make_optimizer": _function(
            "make_optimizer(net: Net) -> CaffeOptimizer",
            "groups = parameter_groups(net, BASE_LR, WEIGHT_DECAY, MULTIPLIERS)",
            "return " + call("CaffeOptimizer", Source("groups"), rule, **fields, l1=(is_l1, False)),
        ),
        "lr_factor": _function(
            "lr_factor(iteration: int) -> float",
            "return " + _LR_FACTORS[solver.lr_policy].format(**numbers),
        ),
    }


def _function(signature: str, *lines: str) -> str:
    return "\n".join([f"def {signature}:", *indented(lines)])


def _constants(definition: SolverDefinition, folder: str) -> dict[str, object]:
    solver = definition.solver
    milestones: list[int] = []
    for value in solver.stepvalue if solver.lr_policy == "multistep" else []:
        # Caffe cuts at most once in an iteration.
        milestones.append(max(value, milestones[-1] + 1 if milestones else 0))
    name = os.path.basename(definition.snapshot_prefix) or "net"
    fields = (field for field in solver.DESCRIPTOR.fields_by_name if field.upper() in _TRAIN.names)
    return {field.upper(): getattr(solver, field) for field in fields} | {
        "ROOT": _root(Path(folder).resolve()),
        "SEED": solver.random_seed if solver.random_seed >= 0 else None,
        "USE_GPU": solver.solver_mode == solver.GPU,
        "MILESTONES": milestones,
        "SNAPSHOT_PREFIX": Source(f'HERE / "snapshots" / {literal(name)}'),
    }


def _root(folder: Path) -> Source:
    """A port inside the project moves with it."""
    if folder.is_relative_to(root := Path.cwd().resolve()):
        return Source("HERE" + ".parent" * len(folder.relative_to(root).parts))
    return call("Path", str(root))


def _multipliers(train: Phase, model: Model) -> dict[str, tuple[float, float]]:
    """Weights that only test nets have are not trained."""
    table = {tensor_of(e): (e.lr_mult, e.decay_mult) for e in train.net.graph.parameters}
    return {
        key: multipliers
        for module in model.code.modules.values()
        for slot in module.slots
        if not slot.is_buffer
        and (multipliers := table.get(slot.parameter, (0, 0))) != (1, 1)
        and (key := module.key(slot)) not in model.owners
    }


def _filling(model: Model) -> Iterator[str]:
    """Tensors with the same filler are filled in one loop. Inline blobs stay as they are."""
    targets, norms, refills = defaultdict(list), [], list[str]()
    for module in model.code.modules.values():
        if module.plugin:
            if module.slots and not module.step.spec.blobs:
                refills += refilling(module.plugin, module.path)
            continue
        for slot in module.slots:
            if not slot.step.spec.blobs and module.key(slot) not in model.owners:
                target = attribute(f"net.{module.key(slot)}")
                target += ".T" if slot.blob.transposed_in_port else ""
                targets[filler_call(slot.blob.filler, "{}")].append(target)
        if module.has_statistics and not module.step.spec.blobs:
            norms.append(attribute(f"net.{module.path}"))
    if refills:
        yield from ["fresh = Net()", *refills]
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
    names, functions = function_names(phases), []
    for name, phase, routine in zip(names, phases, model.code.routines, strict=False):
        body = batch_lines(phase.feeds.values(), model.code.store)
        functions.append(_function(f"{name}_batches() -> Batches", *body))
        functions.append(_outputs(f"{name}_outputs", routine, model))
    tests = [
        Source(f"Test({name}_outputs, {name}_batches(), iterations={iterations})")
        for name, iterations in zip(names[1:], solver.test_iter, strict=True)
    ]
    functions.append(_function("make_tests() -> list[Test]", f"return {literal(tests)}"))
    batches, outputs, *testing = functions
    return {
        "train_batches": batches,
        "train_outputs": outputs,
        "make_tests": "\n\n\n".join(testing),
    }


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
