"""A skeleton of a plug-in for each layer type that is unknown, or has fields that are."""

import keyword
import math
import os
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from caffelike import glog
from caffelike.check.inspection import Inspection
from caffelike.check.project import Report
from caffelike.check.summary import show_shape
from caffelike.errors import InputError, require
from caffelike.files import write_whole
from caffelike.formats import binary
from caffelike.formats.blobs import StoredLayer
from caffelike.formats.fork_fields import Fields, argument_name, fork_blocks, known_blocks
from caffelike.formats.kinds import kind_of
from caffelike.formats.own_caffe import declared_defaults, own_caffes
from caffelike.graph.model import Step
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.layers.plugin import is_caffes_own
from caffelike.names import Names

_MOST_EXAMPLES = 4
_HEAD = '''"""Layer types for caffelike. Fill in each class, and give this file to --plugin."""

import torch
from torch import nn
from torch.utils.data import Dataset

import caffelike
'''

Uses = list[tuple[Inspection, Step]]


def write_stubs(report: Report, path: str) -> None:
    if not (types := _lacking_types(report.nets)):
        glog.note(f"No layer needs a plug-in, so {path} is not written")
        return
    require(not os.path.isfile(path), f"{path} is there already, and may hold your work")
    model = binary.read_model(report.model) if report.model else []
    write_whole({path: [_source(types, model).encode()]})
    glog.note(f"Wrote {path}, with a skeleton for {', '.join(types)}")


def _lacking_types(nets: Sequence[Inspection]) -> dict[str, Uses]:
    """A plug-in takes over all layers of its type, also those without a fork's fields."""
    uses: dict[str, Uses] = defaultdict(list)
    for net in nets:
        for step in net.graph.steps:
            uses[step.spec.type].append((net, step))
    return {
        kind: each
        for kind, each in uses.items()
        if kind and not LAYER_TYPES.get(kind, Layer).takes_fork_fields
        if kind not in LAYER_TYPES or any(_has_fork_fields(step) for _, step in each)
    }


def _has_fork_fields(step: Step) -> bool:
    """An unfilled template needs no plug-in."""
    with suppress(InputError):
        return bool(fork_blocks(step.spec))
    return False


def _source(types: dict[str, Uses], model: Sequence[StoredLayer]) -> str:
    shapes = {
        layer.name: [blob.shape for blob in layer.blobs if blob] for layer in model if layer.blobs
    }
    names = Names(["torch", "nn", "Dataset", "caffelike", *keyword.kwlist])
    classes = [
        "\n".join(_class(kind, names.claim(_identifier(kind, "Layer")), uses, shapes, bool(model)))
        for kind, uses in types.items()
    ]
    return _HEAD + "".join(f"\n\n{text}\n" for text in classes)


def _identifier(name: str, fallback: str) -> str:
    word = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return word if word.isidentifier() else f"{fallback}{word}"


def _class(
    kind: str, name: str, uses: Uses, shapes: dict[str, list[Any]], has_model: bool
) -> Iterator[str]:
    steps = [step for _, step in uses]
    is_data = not any(step.bottoms for step in steps)
    options = [ascii(kind)]
    if kind_of(steps[0].spec).is_loss:
        options.append("loss=True")
    if is_caffes_own(kind):
        options.append("replace=True")
    yield f"@caffelike.register_layer({', '.join(options)})"
    yield f"class {name}({'Dataset' if is_data else 'nn.Module'}):"
    folder = uses[0][0].graph.definition.paths.folder
    for file in (file for caffe in own_caffes(folder) for file in caffe.files_of(kind)):
        yield f"    # The fork's source is {os.path.relpath(file)!a}."
    examples = dict.fromkeys(_example(*use, shapes) for use in uses)
    yield from (f"    # {line}" for line in list(examples)[:_MOST_EXAMPLES])
    parameters = dict(_parameters(steps, folder, {"batch_size", "shuffle"} if is_data else set()))
    yield from ("", "    def __init__(", "        self,", "        *,")
    yield f"        {'phase' if is_data else 'bottom_shapes'},"
    yield from (f"        {text}" for text in parameters.values())
    yield from ("    ):", "        super().__init__()")
    yield from (f"        self.{_attribute(field)} = {field}" for field in parameters)
    unwritten = f"        raise NotImplementedError({f'{kind} is not written yet'!a})"
    if is_data:
        yield from ("", "    def __len__(self):", unwritten)
        yield from ("", "    def __getitem__(self, index):")
        yield f"        # Return one item of each top: {', '.join(map(ascii, steps[0].spec.top))}."
    else:
        stored = next((shapes[step.name] for step in steps if step.name in shapes), [])
        if stored:
            yield "        # The model's blobs, in its order. blob_order lets some be buffers."
        elif not has_model:
            yield "        # Any blobs go here, as parameters. With --weights, check writes them."
        for index, shape in enumerate(stored):
            yield f"        self.blob{index} = nn.Parameter(torch.zeros({shape}))"
        yield from ("", f"    def forward({', '.join(['self', *_bottoms(uses[0][0], steps)])}):")
        yield f"        # Return a tensor for each top: {', '.join(map(ascii, steps[0].spec.top))}."
    yield unwritten


def _attribute(field: str) -> str:
    """A module's own attributes, such as `type` and `train`, must stay."""
    return f"{field}_" if hasattr(nn.Module, field) or field == "training" else field


def _example(net: Inspection, step: Step, shapes: dict[str, list[Any]]) -> str:
    bottoms = ", ".join(show_shape(net.shape(value)) for value in step.bottoms)
    blobs = ", ".join(map(show_shape, shapes.get(step.name, [])))
    facts = [f"{name} {text}" for name, text in (("bottoms", bottoms), ("blobs", blobs)) if text]
    return f"As in layer {step.name!a}{': ' if facts else ''}{'; '.join(facts)}."


def _bottoms(net: Inspection, steps: Sequence[Step]) -> list[str]:
    counts = {len(step.bottoms) for step in steps}
    if len(counts) > 1:
        return ["*bottoms"]
    # The written layer has the bottoms' names from before the Splits.
    key = steps[0].name, steps[0].spec.type
    layers = net.graph.definition.net.layer
    written = next(spec for spec in layers if (spec.name, spec.type) == key)
    names = Names(["self", "torch", "nn", *keyword.kwlist])
    return [names.claim(_identifier(name, "bottom")) for name in written.bottom]


def _parameters(
    steps: Sequence[Step], folder: str | None, left_out: set[str]
) -> Iterator[tuple[str, str]]:
    """A field that some layer leaves out defaults to None, unless the fork's caffe.proto tells."""
    layers = [_flat(step) for step in steps]
    defaults = dict(ChainMap(*(declared_defaults(step.spec, folder) for step in steps)))
    for name in dict.fromkeys(name for fields in (*layers, defaults) for name in fields):
        if name not in {"phase", "bottom_shapes", *left_out}:
            values = [fields[name] for fields in layers if name in fields]
            is_list = any(isinstance(value, list) for value in (*values, defaults.get(name)))
            default = ""
            if name in defaults or len(values) < len(layers):
                default = f"{' = ' if is_list else '='}{_literal(defaults.get(name))}"
            seen = ", ".join(list(dict.fromkeys(map(ascii, values)))[:_MOST_EXAMPLES])
            yield name, f"{name}{': list' * is_list}{default},  # {seen[:200] or 'Not set.'}"


def _literal(value: Any) -> str:
    is_odd = isinstance(value, float) and not math.isfinite(value)
    return f'float("{value}")' if is_odd else ascii(value)


def _flat(step: Step) -> Fields:
    """A block that shares a field's name with an earlier one is passed whole."""
    blocks = known_blocks(step.spec)
    with suppress(InputError):
        blocks |= fork_blocks(step.spec)
    blocks.get("", {}).pop("type", None)  # Of a `layers` block.
    flat: Fields = {}
    for block, fields in blocks.items():
        named = {argument_name(field): value for field, value in fields.items()}
        flat |= named if flat.keys().isdisjoint(named) or not block else {block: fields}
    return flat
