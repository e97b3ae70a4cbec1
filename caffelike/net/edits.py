"""A net whose modules the user has replaced or edited, in Caffe's terms again."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from caffelike.errors import InputError, error_context, require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import TEST, LayerParameter, copy_of
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph, Parameter, Step, Use
from caffelike.graph.rules import is_included
from caffelike.layers.base import LAYER_TYPES, Layer, listed
from caffelike.layers.normalization import TORCH_NORMS
from caffelike.names import Names
from caffelike.nn.dense import Scale
from caffelike.nn.normalization import stored_statistics

_WIRING = ("bottom", "top", "loss_weight", "propagate_down", "include", "exclude")


class Edits:
    """`graph` has Caffe's layers for the modules as they are now, on the very same tensors.

    It serves to store and load them, and does not run. It lacks the layers in `errors`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = self._original = graph
        self.errors: dict[str, InputError] = {}
        self._parts: dict[Step, list[Step]] = {}
        # Stand-ins for torch's batch normalisation, which has no count.
        self._norms: list[Step] = []
        split = {use.step for entry in graph.parameters if _is_untied(entry) for use in entry.uses}
        if not split and not any(step.is_edited for step in graph.steps):
            return
        layers = graph.definition.net.layer
        self._names = Names(name for spec in layers for name in (spec.name, *spec.top))
        shapes = {top: top.shape for step in graph.steps for top in step.tops}
        for step in graph.steps:
            given = [shapes[value] for value in step.bottoms]
            try:
                with error_context(step.place):
                    tops = self._add(step, given, step in split)
                shapes.update(zip(step.tops, tops, strict=False))
            except InputError as error:
                self.errors[step.name] = error
                self._parts[step] = []
        steps = [part for step in graph.steps for part in self._parts.get(step, [step])]
        self.graph = replace(graph, steps=steps, parameters=self._share(steps))

    def whole(self) -> Graph:
        for error in self.errors.values():
            raise error
        return self.graph

    def definition(self) -> NetDefinition:
        """With the layers of all phases. Those of other phases follow their namesakes."""
        self.whole()
        definition, seen = self._original.definition, Counter[str]()
        net = copy_of(definition.net)
        del net.layer[:]
        for spec in definition.net.layer:
            steps = [step for step in self._original.steps if step.name == spec.name]
            if is_included(spec, definition.state):
                steps = steps[seen[spec.name] :]
                seen[spec.name] += 1
            else:
                steps = [step for step in steps if step.bottoms and step.spec.type == spec.type]
            parts = self._parts.get(steps[0]) if steps else None
            net.layer.extend(_wired([part.spec for part in parts], spec) if parts else [spec])
        return definition._replace(net=net)

    def require_loadable(self, names: Collection[str]) -> None:
        for name in self.errors.keys() & names:
            raise InputError(f"{self.errors[name]}; load the weights before you edit it")
        for step, parts in self._parts.items():
            stored = {id(x) for x in (*step.module.parameters(), *step.module.buffers())}
            for part in (part for part in parts if part.name in names and part not in self._norms):
                require(
                    all(id(part.parameter(blob)) in stored for blob in part.layer.declared),
                    f"{step.place}: its weights are computed from others, so none can be loaded; "
                    "load them before you prune or parametrize it",
                )

    def finish_loading(self) -> None:
        for step in self._norms:
            mean, variance, count = step.blobs()
            torch._foreach_copy_(
                [mean, variance], stored_statistics(mean, variance, count.to(mean))
            )
            count.fill_(1)

    def _add(self, step: Step, shapes: list[Shape], is_untied: bool) -> list[Shape]:
        """Return the shapes of its tops."""
        if step.is_edited or is_untied:
            with _evaluating(step.module):
                if not step.keeps_fields:
                    return self._read(step, shapes)
                tensors = [getattr(step.module, blob.name) for blob in step.layer.declared]
            self._parts[step] = [_stand_in(step, copy(step.layer), tensors)]
        if shapes == [value.shape for value in step.bottoms]:
            return [value.shape for value in step.tops]
        return step.layer.reshape(*shapes)

    def _read(self, step: Step, shapes: list[Shape]) -> list[Shape]:
        title = " ".join(repr(step.module).split())
        require(len(shapes) == len(step.tops) == 1, f"Caffe has no layer for {title} in its place")
        like = next(step.module.parameters(), torch.empty(0))
        x = 4 * torch.randn(shapes[0], generator=torch.Generator().manual_seed(0)).to(like)
        expected = step.adapt([x.clone()])[0]
        modules, parts = list(_leaves(step.module)), []
        if expected.shape != x.shape and not isinstance(modules[0][1], nn.Linear):
            modules = [("flat", nn.Flatten(expected.ndim - 1)), *modules]
        if isinstance(modules[-1][1], nn.Flatten):  # Caffe's shares its bottom's memory.
            modules.append(("copy", nn.Identity()))
        for index, (label, module) in enumerate(modules):
            # An InnerProduct flattens its bottom by itself.
            spec = _spec_of(module, tuple((x if index else expected).shape), step)
            spec.name = self._names.claim(f"{step.name}_{label}") if label else step.name
            spec.bottom.append(step.spec.bottom[0])
            spec.top.append(step.spec.top[0] if step.is_in_place(0) else "")
            parts.append(part := self._connect(step, spec, module, tuple(x.shape)))
            x = _forward(part, x)
        try:
            for _, module in _leaves(step.module, split_norms=False):
                expected = module.forward(expected)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{title} fails on a bottom of {listed(shapes)}: {error}") from None
        require(
            x.shape == expected.shape
            and torch.allclose(x, expected, 1e-3, 1e-4 * float(x.nan_to_num().abs().max()), True),
            f"Caffe has no layer that gives the results of {title}",
        )
        for part, spec in zip(parts, _wired([p.spec for p in parts], step.spec), strict=True):
            part.layer.spec = spec
        self._parts[step] = parts
        return [tuple(x.shape)]

    def _connect(self, step: Step, spec: LayerParameter, module: nn.Module, shape: Shape) -> Step:
        layer = LAYER_TYPES[spec.type](spec, TEST, step.layer.paths)
        layer.configure()
        layer.declared = layer.declare(shape)
        require(
            layer.runs_in_place or not step.is_in_place(0),
            f"it runs in place, which in Caffe this {spec.type} cannot",
        )
        if isinstance(module, TORCH_NORMS):
            tensors: list[Any] = [module.running_mean, module.running_var, torch.ones(1)]
        else:
            tensors = [getattr(module, blob.name) for blob in layer.declared]
        for blob, tensor in zip(layer.declared, tensors, strict=True):
            require(
                tuple(tensor.shape) == blob.shape or (tensor.numel() == 1 and not blob.shape),
                f"its {blob.name} is {describe(tensor.shape)}, but a bottom of {describe(shape)} "
                f"needs {describe(blob.shape)}",
            )
        for index, blob in enumerate(layer.declared if not spec.param else []):
            if olds := [at for at, old in enumerate(step.layer.declared) if old.name == blob.name]:
                spec.param.extend(step.spec.param[olds[0] : olds[0] + 1])
            if len(spec.param) == index and step.spec.param:
                spec.param.add()
        part = _stand_in(step, layer, tensors)
        if isinstance(module, TORCH_NORMS):
            self._norms.append(part)
        return part

    def _share(self, steps: Sequence[Step]) -> list[Parameter]:
        """Blobs of one param name stay shared only if they are still one tensor."""
        entries: dict[object, Parameter] = {}
        names, taken = dict[object, str](), Names()
        originals = set(self._original.steps)
        for step in sorted(steps, key=lambda step: step not in originals):
            for index, blob in enumerate(step.layer.declared):
                name = step.spec.param[index].name if index < len(step.spec.param) else ""
                key = (name, id(step.parameter(blob))) if name else id(blob)
                entries.setdefault(key, Parameter([])).uses.append(Use(step, blob, False))
                if name and key not in names:
                    names[key] = taken.claim(name)
                if name and step not in originals:
                    step.spec.param[index].name = names[key]
        for entry in entries.values():
            entry.uses.sort(key=lambda use: steps.index(use.step))
        return list(entries.values())


def require_unedited(graph: Graph) -> None:
    """A solver's history, test nets and snapshots are those of the net as it was read."""
    advice = "write the net with save_prototxt and save_weights, and load a solver for those"
    for step in graph.steps:
        if step.is_edited or any(getattr(step.module, n) is not x for n, x in step.given.items()):
            raise InputError(f"{step.place}: a Solver cannot train an edited layer; {advice}")
    for entry in graph.parameters if graph.is_train else []:
        step, blob = entry.uses[0].step, entry.uses[0].blob
        if step.parameter(blob).requires_grad != any(use.learns for use in entry.uses):
            raise InputError(f"{step.place}: a Solver goes by lr_mult, and not by requires_grad")


def _is_untied(entry: Parameter) -> bool:
    return len({id(use.step.module._parameters.get(use.blob.name)) for use in entry.uses}) > 1


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        for part in modes:
            for hook in part._forward_pre_hooks.values():
                # Pruning and the older weight_norm bring their weights up to date only here.
                if type(hook).__module__.startswith("torch.nn.utils"):
                    hook(part, ())
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _leaves(
    module: nn.Module, label: str = "", *, split_norms: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """A module for each of Caffe's layers, with what is added to the name of that layer."""
    if type(module) is nn.Sequential:
        for name, child in module._modules.items() or [("", nn.Identity())]:
            assert child is not None
            yield from _leaves(child, f"{label}_{name}".strip("_"), split_norms=split_norms)
        return
    yield label, module
    if split_norms and isinstance(module, TORCH_NORMS) and module.affine:
        scale = Scale(0)
        vars(scale).update(weight=module.weight, bias=module.bias)
        yield f"{label}_scale".lstrip("_"), scale


def _spec_of(module: nn.Module, shape: Shape, step: Step) -> LayerParameter:
    kind = type_before_parametrizations(module)
    # A user's subclass may do anything. Ours are only faster, or draw from Caffe's stream.
    is_ours = kind.__module__.startswith("caffelike.") and "nn" not in kind.__module__.split(".")
    kinds = set(kind.__mro__) if is_ours else {kind}
    for name, layer_type in LAYER_TYPES.items():
        if kinds.intersection(vars(layer_type).get("modules_read", ())):
            block = layer_type.blocks[:1]
            fields = dict.fromkeys(block, layer_type.fields_of(module, shape))
            spec = LayerParameter(type=name, **{key: v for key, v in fields.items() if v})
            if not step.is_replaced and step.spec.HasField("phase"):
                spec.phase = step.spec.phase
            for field, value in getattr(step.spec, block[0]).ListFields() if block else ():
                if field.name.endswith("filler"):
                    getattr(getattr(spec, block[0]), field.name).CopyFrom(value)
                elif field.name == "use_global_stats" and not step.is_replaced:
                    spec.batch_norm_param.use_global_stats = value
            return spec
    raise InputError(f"its module, {kind.__name__}, cannot be written as a layer of Caffe's")


def _stand_in(step: Step, layer: Layer, tensors: Sequence[Tensor]) -> Step:
    layer.spec = copy_of(layer.spec)
    holder = nn.Module()
    vars(holder).update(zip((blob.name for blob in layer.declared), tensors, strict=True))
    part = Step(layer, [], step.tops, step.place)
    part.hold(holder)
    return part


def _forward(part: Step, x: Tensor) -> Tensor:
    """What the layer that will be written makes of `x`."""
    part.layer.reshape(tuple(x.shape))
    op = part.layer.lower(tuple(x.shape))
    with torch.device("meta"):
        module = op.build().eval()
    x = op.before.target(x, *op.before.args) if op.before else x
    blobs = {blob.name: blob.seen_in(part.module).to(x) for blob in part.layer.declared}
    top: Tensor = torch.func.functional_call(module, blobs, (x,))
    return top


def _wired(parts: Sequence[LayerParameter], old: LayerParameter) -> list[LayerParameter]:
    """A chain of layers in the place of `old`."""
    specs = [copy_of(part) for part in parts]
    for index, spec in enumerate(specs):
        for field in _WIRING:
            spec.ClearField(field)
            getattr(spec, field).extend(getattr(old, field))
        if index:
            spec.bottom[:] = specs[index - 1].top
        if index < len(specs) - 1:
            spec.ClearField("loss_weight")
            spec.top[:] = old.top if old.top == old.bottom else [f"{spec.name}_top"]
    return specs
