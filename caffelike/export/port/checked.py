"""Writing a port, which appears only once its code has been run against our own."""

import builtins
import io
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffelike import glog
from caffelike.errors import CaffelikeError, error_context, require
from caffelike.export.agreement import TOLERANCE, Agreement, check, forget_state, require_dependence
from caffelike.export.axes import Axes
from caffelike.export.plan import Plan
from caffelike.export.port.code import Code, Routine
from caffelike.export.port.example import example_files, preprocess_files
from caffelike.export.port.functions import needed_for, spelled
from caffelike.export.port.learning import LearningCheck, check_dropout
from caffelike.export.port.library import formatted
from caffelike.export.port.model import Model
from caffelike.export.port.readme import in_place_differences, readme
from caffelike.export.port.state import state_of
from caffelike.export.port.training import function_names, require_portable, training_files
from caffelike.export.project import Project
from caffelike.export.samples import Sample, randomise_weights, recorded_samples, samples
from caffelike.files import write_whole
from caffelike.formats.blobs import Array
from caffelike.graph.model import Value


def require_room(
    folder: str, names: Iterable[str] = ("model.py", "weights.pt", "README.md")
) -> None:
    for name in names:
        path = os.path.join(folder, name)
        require(not os.path.lexists(path), f"{path} already exists; choose another folder")


def translate(project: Project) -> Code:
    return Code([*(phase.plan() for phase in project.phases), project.plan()])


@torch.no_grad()
def write_port(
    project: Project,
    folder: str,
    *,
    is_trained: bool,
    tolerance: float = TOLERANCE,
    classes: int | None = None,
) -> Agreement:
    """The check spoils the nets in `project`. Unless `is_trained`, it runs on random ones."""
    if project.solver and project.phases:
        require_portable(project.solver, project.phases)
    model = Model(translate(project), classes)
    if classes:
        project.expected.preprocessing = replace(project.expected.preprocessing, labels=None)
    sources, files = {"model.py": model.source()}, {}
    if project.solver and project.phases:
        model.require_tied()
        scripts = training_files(project.solver, project.phases, model, sources["model.py"], folder)
        sources = scripts | sources
        for name, array in model.code.arrays.items():
            np.save(content := io.BytesIO(), array)
            files[name] = content.getvalue()
    files |= {name: text.encode() for name, text in sources.items()}
    if project.expected.is_known:
        files |= preprocess_files(project.expected.preprocessing, project.expected.shape)
    if is_trained and not classes:
        files |= example_files(project)
    sources = formatted({name: x.decode() for name, x in files.items() if name.endswith(".py")})
    files |= {name: text.encode() for name, text in sources.items()}
    files["README.md"] = readme(project, model, sources, is_trained).encode()
    scope = _load(sources, folder, model.code.arrays)
    state = state_of(model.code) | (_new_head(model, scope["Net"]) if classes else {})
    torch.save(state, weights := io.BytesIO())
    files["weights.pt"] = weights.getvalue()
    require_room(folder, files)

    # A net that is yet to be trained may start from weights of zero.
    if is_trained or (project.request.weights and not project.phases):
        require_dependence(project, tolerance)
    differences = list(in_place_differences(project))
    agreement = _check(project, model, scope, is_trained, tolerance)
    for difference in differences:
        glog.warn(difference)
    with error_context(folder):
        os.makedirs(folder, exist_ok=True)
    require_room(folder, files)
    write_whole({os.path.join(folder, name): [content] for name, content in files.items()})
    return agreement


def _new_head(model: Model, net_class: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """torch's own first weights, since a deploy net's fillers mostly give zeros."""
    assert model.head
    module, plan = model.head.module, model.deploy.plan
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        try:
            port = net_class().eval()
            found = port(*samples(Axes(plan))[0].values()).shape
        except (RuntimeError, ValueError):
            found = ()
    require(
        model.classes in found[1:],
        f"{module.step.place}: this layer does not give one value for each class, so --classes "
        "cannot replace it; change num_output in the prototxt",
    )
    return port.get_submodule(module.path).state_dict(prefix=f"{module.path}.")


def _check(
    project: Project, model: Model, scope: Mapping[str, Any], is_trained: bool, tolerance: float
) -> Agreement:
    """The deploy net at two batch sizes, and then the solver's nets, with losses and gradients."""
    code, nets = model.code, [*(phase.net for phase in project.phases), project.net]
    axes = [Axes(routine.plan) for routine in code.routines]
    inputs = [samples(each) for each in axes]
    recorded = recorded_samples(project, axes[-1])
    if not is_trained:
        _require_finite_weights(project)
        for each, drawn in zip(axes[::-1], inputs[::-1], strict=True):
            randomise_weights(each, drawn[0])
    port = scope["Net"](model.head.op.args[1]) if model.head and model.classes else scope["Net"]()
    port.load_state_dict(state_of(code))

    def run(index: int, function: Callable[..., Any], drawn: Sequence[Sample]) -> Agreement:
        routine = code.routines[index]
        _stop_draws(routine.plan, port.train(routine.plan.graph.is_train), code)
        runner = _Runner(code, routine, port, function, scope)
        if model.folding.paths:
            runner.require_same_calls(drawn[0])
        return check(nets[index], routine.plan, runner, drawn, tolerance)

    # The train net comes last, since it moves BatchNorm's statistics.
    names = list(enumerate(function_names(project.phases)))[::-1] if project.phases else []
    check_dropout(code, port, tolerance)
    agreement = run(-1, lambda net, *tensors: net(*tensors), inputs[-1] + recorded)
    errors = [run(at, scope[f"{name}_outputs"], inputs[at][-1:]).error for at, name in names]
    if project.solver and project.phases and tolerance < math.inf:
        learning = LearningCheck(nets[0], code, port, scope, tolerance)
        learning.gradients(inputs[0][-1])
        learning.updates(project.solver.solver)
    error = max([agreement.error, *errors])
    return Agreement(error, agreement.shapes, not is_trained, len(recorded))


def _require_finite_weights(project: Project) -> None:
    """A check on random weights would not notice."""
    for step in project.graphs[0].steps:
        require(
            all(blob.isfinite().all() for blob in step.blobs()),
            f"{step.place}: its weights are not finite; nothing is written",
        )


def _load(sources: Mapping[str, str], folder: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Run the files, which import one another without being on disk. Return all of their names."""
    modules: dict[str, ModuleType] = {}

    def importing(name: str, *arguments: Any) -> ModuleType:
        if (file := f"{name}.py") not in sources:
            return __import__(name, *arguments)
        if name not in modules:
            modules[name] = module = ModuleType("port")
            module.__file__ = os.path.join(folder, file)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": importing}
            exec(compile(sources[file], file, "exec"), vars(module))
            if name == "dataloader":
                vars(module)["load_tensor"] = lambda path: torch.tensor(arrays[path.name])
        return modules[name]

    names = [name for name in ("losses", "model", "train") if f"{name}.py" in sources]
    return {key: value for name in names for key, value in vars(importing(name)).items()}


def _stop_draws(plan: Plan, port: nn.Module, code: Code) -> None:
    """Random layers cannot agree, so on both sides they act as in testing."""
    for step in plan.steps:
        if step.layer.draws:
            step.module.eval()
    for module in code.modules.values():
        if module.step.layer.draws:
            port.get_submodule(module.path).eval()


@dataclass
class _Runner:
    code: Code
    routine: Routine
    port: nn.Module
    function: Callable[..., Any]
    scope: Mapping[str, Any]

    def outputs(self, sample: Sample) -> Sequence[Tensor]:
        forget_state(self.port)
        try:
            result = self.function(self.port, *sample.values())
        except (RuntimeError, ValueError, IndexError):
            self.values(sample)  # To name the layer.
            raise
        if isinstance(result, list):
            return [output.value for output in result if output.name is not None]
        return [result] if isinstance(result, Tensor) else list(result)

    def require_same_calls(self, sample: Sample) -> None:
        """In the folded code, each module must get the very inputs that the statements give it.

        The outputs alone would not do, since those of a detector may be empty.
        """
        sums: dict[nn.Module, list[int]] = {}

        def note(module: nn.Module, inputs: Sequence[Tensor]) -> None:
            sums.setdefault(module, []).extend(
                zlib.crc32(x.detach().numpy().tobytes()) for x in inputs
            )

        steps = {
            self.port.get_submodule(m.path): m.step for m in self.code.modules.values() if m.op
        }
        hooks = [module.register_forward_pre_hook(note) for module in steps]
        with torch.random.fork_rng([]):  # A plug-in may draw in any mode.
            self.outputs(sample)
        folded, sums = sums, {}
        self.values(sample)
        for hook in hooks:
            hook.remove()
        for module, step in steps.items():
            if sums.get(module) != folded.get(module):
                raise CaffelikeError(
                    f"{step.place}: folding the blocks has changed its input; nothing is written"
                )

    def values(self, sample: Sample) -> Mapping[Value, Tensor]:
        """From the statements, run one by one."""
        forget_state(self.port)
        tokens, plan = self.routine.tokens, self.routine.plan
        steps = {
            tokens[top]: operation.step for operation in plan.operations for top in operation.tops
        }
        scope = {**self.scope, "net": self.port} | {tokens[v]: t for v, t in sample.items()}
        for statement in needed_for(self.routine.statements, self.routine.results):
            expression = spelled(self.code, statement.expression, "net", {})
            try:
                exec(f"{', '.join(statement.targets)} = {expression}", scope)
            except (RuntimeError, ValueError, IndexError) as error:
                place = steps.get(statement.targets[0], plan.steps[0]).place
                raise CaffelikeError(
                    f"{place}: its port fails, so nothing is written: {error}"
                ) from None
        return {value: scope[token] for value, token in tokens.items() if token in scope}
