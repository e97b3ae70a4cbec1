"""The port's README: how to use it, and where it differs from Caffe."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from caffelike.export.port.library import LIBRARY, packages_for
from caffelike.export.port.model import Model
from caffelike.export.project import Phase, Project
from caffelike.formats.blobs import describe
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import SolverParameter
from caffelike.layers.sources import Source
from caffelike.tables import first_few

_MOST_NAMES = 6
_SPACE = r"\x20"
# Of the definitions that a port copies: those that TorchScript compiles, and those that choose
# by a tensor's values, which torch.export cannot follow.
_SCRIPTABLE = (
    "Bias BiasedEmbedding Normalize Scale TransposedLinear clip_between crop_like "
    "is_above leaky_relu6 logarithm power_of reduction reindex reorg reshape scale_by "
    "shift_by shuffle_channels swish"
)
_UNEXPORTABLE = ["DetectionOutput", "Proposal", "YoloOutput", "roi_pool"]
_USE = """\
```python
import torch
from model import Net

net = Net().eval()
net.load_state_dict(torch.load("weights.pt", weights_only=True))
```"""
_PREDICTING = """\
```python
from preprocess import LABELS, preprocess

scores = net(preprocess("a.jpg", "b.jpg"))
```"""
_TRAINING = """\
```sh
python train.py                          # from weights.pt
python train.py --fill                   # from new draws of the fillers
python train.py --snapshot FILE.state    # go on from a snapshot
```"""


def readme(project: Project, model: Model, sources: Mapping[str, str], is_trained: bool) -> str:
    plan = model.deploy.plan
    origin = "the Caffe model's weights" if is_trained else "first weights to train from"
    blobs = [("Input", value.name, value) for value in plan.inputs]
    blobs += [("Output", name, value) for name, value in plan.outputs.items()]
    parts = [
        f"# {model.title}",
        _wrapped(
            f"A port from Caffe. It needs `pip install {' '.join(packages_for(sources))}`. "
            f"`model.py` has the deploy net, and `weights.pt` {origin}."
        ),
        _USE,
        "| In order | Blob | Shape in the prototxt |\n|---|---|---|\n"
        + "\n".join(f"| {role} | {_quoted(n)} | {describe(v.shape)} |" for role, n, v in blobs),
        _wrapped(" ".join(_interface(model))),
    ]
    if (expected := project.expected).is_known:
        text = f"`Net` takes {expected.preprocessing.describe(expected.shape)}. "
        text += "`preprocess` makes those of image files, or of arrays as `cv2.imread` gives."
        if expected.preprocessing.lacks_size:
            text += " The size before the crop is not known, so check `RESIZE` in `preprocess.py`."
        if omitted := expected.preprocessing.omitted:
            text += (
                f" It leaves out: {', '.join(_quoted(x).replace(_SPACE, ' ') for x in omitted)}."
            )
        if isinstance(mean := expected.preprocessing.mean, str):
            text += f" Save the mean image {_quoted(mean)}, which was not found, as mean_image.npy."
        text += " `LABELS` has the names of the classes, if they are known."
        parts += ["## Images", _wrapped(text), _PREDICTING]
    if unknown := _listed(value.name for value in plan.inputs[expected.is_known :]):
        text = (
            f"The preprocessing of {unknown} is not known to this port, and `Net` does none. "
            "Take it from the data layer or the script that fed the Caffe model."
        )
        parts += ["## Preprocessing", _wrapped(text)]
    if "test_port.py" in sources:
        parts += ["## Testing", "`python test_port.py` checks it on the input in `example.npz`."]
    if project.phases:
        advice = _wrapped(
            "The data is looked for under `ROOT` in `train.py`. Snapshots go to `snapshots/`, and "
            "Ctrl-C or SIGTERM writes one before the run ends."
        )
        parts += ["## Training", _TRAINING, advice]
    differences = [_wrapped(f"- {text}", "  ") for text in _differences(project, model)]
    parts += ["## Where it differs from Caffe", "\n".join(differences) or "Only in rounding."]
    parts += _blocks(model)
    return "\n\n".join(parts) + "\n"


def _interface(model: Model) -> Iterator[str]:
    if len(fields := model.output_names()) > 1:
        yield f"The outputs are a named tuple of {_listed(fields, len(fields))}."
    if model.head:
        head = _quoted(model.head.module.step.name)
        meanings = {"logits": "the scores before any Softmax", "features": f"the input of {head}"}
        yield from (f"`net.{name}(x)` gives {meanings[x]}." for x, name in model.exposed.items())
        if model.classes:
            yield (
                f"{head} is a new, untrained head for {model.classes} classes. To take its weights "
                f"back to Caffe, set its `num_output` to {model.classes} in the prototxt."
            )
    copied = {
        s: x.__name__ for s, x in model.code.targets.items() if x.__name__ in LIBRARY.definitions
    }
    obstacles = {
        "torch.jit.script": [
            step for step, name in copied.items() if name not in _SCRIPTABLE.split()
        ],
        "torch.export": [step for step, name in copied.items() if name in _UNEXPORTABLE],
    }
    plugins = _listed(x.step.name for x in model.code.modules.values() if x.plugin)
    proviso = f", if it takes the code of {plugins}" if plugins else ""
    for tool, steps in obstacles.items():
        names = _listed(step.name for step in steps)
        yield (
            f"`{tool}` fails on the code of {names}."
            if steps
            else f"`{tool}` takes the net{proviso}."
        )


def _blocks(model: Model) -> list[str]:
    rows = []
    for module in model.code.modules.values():
        if module.path != module.name and module.parameters:
            layers = [module.step.name, *(slot.step.name for slot in module.slots)]
            rows.append(f"| {_listed(layers)} | `{module.path}` |")
    table = "\n".join(["| Caffe's layers | Module |", "|---|---|", *rows])
    return ["## The layers inside blocks", table] if rows else []


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, subsequent_indent=indent, break_long_words=False)


def _quoted(name: str) -> str:
    escaped = re.sub(r"[`|<> ]", lambda match: f"\\x{ord(match[0]):02x}", ascii(name)[1:-1])
    return f"`{escaped or ' '}`"


def _listed(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    return first_few([_quoted(name) for name in dict.fromkeys(names)], most)


def in_place_differences(project: Project) -> Iterator[str]:
    """The layers whose gradients are not Caffe's."""
    graph = project.graphs[0]
    altered = {
        step: stale.lost
        for step, stale in reversed(graph.overwrites.gradients.items())
        if step.runs_backward or not project.phases
    }
    altered |= {s: False for s in graph.steps if graph.overwrites.inputs.keys() & set(s.bottoms)}
    for lost, cause in [
        (False, "an in-place layer writes over values that these layers read for their gradients"),
        (True, "a Flatten lets no gradient reach these layers"),
    ]:
        if names := _listed((step.name for step in altered if altered[step] == lost), len(altered)):
            yield f"In Caffe, {cause}. The port has the true gradients. ({names})"


def _differences(project: Project, model: Model) -> Iterator[str]:
    steps = [step for routine in model.code.routines for step in routine.plan.steps]
    if names := _listed(step.name for step in steps if step.layer.draws):
        yield f"These layers draw masks from torch's generator, so they are not Caffe's. ({names})"
    yield from in_place_differences(project)
    if model.untied:
        names = _listed(module.step.name for module in model.untied)
        yield f"These layers have copies of weights that they share in Caffe. ({names})"
    if project.solver and project.phases:
        yield from _training_differences(project.solver.solver, project.phases)
    elif any(module.has_statistics for module in model.code.modules.values()):
        yield (
            "In training, Caffe's BatchNorm keeps a weighted mean of the batches so far, while "
            "torch's moves from the stored statistics by a fixed share."
        )


def _training_differences(solver: SolverParameter, phases: list[Phase]) -> Iterator[str]:
    layers = [layer for phase in phases for layer in phase.feeds.values()]
    yield "`--fill` draws from the fillers' distributions, but not Caffe's very numbers."
    if names := _listed(layer.spec.name for layer in layers if _draws(layer)):
        yield f"Random crops, mirrors, orders and dummy values are not Caffe's draws. ({names})"
    if names := _listed(layer.spec.name for layer in layers if kind_of(layer.spec).is_input):
        yield f"Input layers give zeros until you feed them in `train_batches`. ({names})"
    uses = [
        use for entry in phases[0].net.graph.parameters if not entry.lr_mult for use in entry.uses
    ]
    if solver.clip_gradients >= 0 and (names := _listed(u.step.name for u in uses if u.learns)):
        yield f"Caffe counts these frozen layers' gradients towards the clipped norm. ({names})"
    yield "Snapshots are torch files. `caffelike export` makes a `.caffemodel` of one."
    for field in ("debug_info", "snapshot_diff"):
        if getattr(solver, field):
            yield f"The solver's `{field}` is not carried over."


def _draws(layer: Source) -> bool:
    spec, transform = layer.spec, layer.spec.transform_param
    return bool(
        transform.mirror
        or (transform.crop_size and layer.in_train_phase)
        or spec.image_data_param.shuffle
        or spec.image_data_param.rand_skip
        or spec.hdf5_data_param.shuffle
        or any(filler.type != "constant" for filler in spec.dummy_data_param.data_filler)
    )
