"""The check that two runs with one seed and one set-up have the same first loss."""

import math
import re
from collections.abc import Iterator, Sequence

from caffelike.errors import InputError
from caffelike.formats import schema
from caffelike.logs.curves import Curves
from caffelike.logs.findings import Finding
from caffelike.logs.records import Run
from caffelike.logs.setups import Change, is_batch_factor

# JPEG decoders and resizers differ by a few levels of grey, and a database may hold JPEG files.
_GAP_OF_DECODERS = {"ImageData": 0.02, "WindowData": 0.02, "Data": 0.001}
_DRAWS_IN_PASS = re.compile(r'type: "(Dropout|DummyData)"|pool: STOCHASTIC')
_DRAWS_MASKS = re.compile(r'type: "Dropout"|pool: STOCHASTIC')
# The seed does not decide what data these layers give.
_UNSEEDED = re.compile(
    r'type: "(Python|MemoryData|Input)"|hdf5_data_param \{[^}]*shuffle: true|^layers \{', re.M
)


def first_loss(
    a: Curves, b: Curves, changes: Sequence[Change], tolerance: float, notes: list[str]
) -> Iterator[Finding]:
    if not all(len(curves.loss) and curves.loss.iteration[0] == 0 for curves in (a, b)):
        return
    runs = [curves.log.runs[min(curves.spans)] for curves in (a, b)]
    seeds, x, y = set(map(_seed, runs)), float(a.loss.value[0]), float(b.loss.value[0])
    if len(seeds) > 1 or None in seeds or any(change.matters for change in changes):
        return
    if math.isclose(x, y, rel_tol=tolerance) or not (math.isfinite(x) or math.isfinite(y)):
        return
    text = f"both runs have seed {seeds.pop()}, yet the first loss is {x:g} in A, {y:g} in B"
    nets = "".join(run.train_net.text for run in runs if run.train_net)
    decoders = [gap for kind, gap in _GAP_OF_DECODERS.items() if f'type: "{kind}"' in nets]
    reasons = [reason for run in runs for reason in _reasons_to_differ(run)]
    if _DRAWS_IN_PASS.search(nets) and any(c.is_of_test_net or "test" in c.field for c in changes):
        reasons.append("the tests differ, and draw from the same stream")
    if _DRAWS_MASKS.search(nets) and len(set(map(_mask_generator, runs))) > 1:
        reasons.append("the masks of Caffe's GPU mode are not those of its CPU mode")
    if any(map(is_batch_factor, changes)):
        reasons.append("the runs split the batch in different ways")
    if math.isclose(x, y, rel_tol=max(decoders, default=0)):
        reasons.append("two JPEG decoders may differ by that much")
    if reasons:
        notes.append(f"{text}; {reasons[0]}")
    else:
        yield Finding("train", "first loss", 0, text, f"other data or other first weights: {text}")


def _seed(run: Run) -> int | None:
    given = run.solver.integer("random_seed") if run.solver else None
    return run.picked_seed if given is None else given


def _mask_generator(run: Run) -> str:
    return run.masks or ("CPU" if run.on_cpu else "cuRAND")


def _reasons_to_differ(run: Run) -> Iterator[str]:
    """Why this run may draw other random numbers than another run with its seed."""
    solver, net = run.solver, run.train_net
    if not (solver and net and solver.is_whole) or not (net.is_whole or run.on_cpu):
        yield "a log does not show every layer that may draw random numbers"
        return
    if run.gpus > 1 or run.has_other_ranks:
        yield "several ranks share the data in their own way"
    if run.masks == "torch":
        yield "torch draws its own masks"
    if run.is_rounded:
        yield "one run computes with fewer digits than float32 has"
    if _UNSEEDED.search(net.text):
        yield "the seed does not settle this net's data"
    try:
        settings, unknown = solver.parse(schema.SolverParameter)
        layers, more = net.parse(schema.NetParameter)
    except InputError:
        return
    if unknown or more or _has_forks_fields(settings) or _has_forks_fields(layers):
        yield "a fork draws in its own way"


def _has_forks_fields(message: schema.NetParameter) -> bool:
    for field, value in message.ListFields():
        blocks = (value if field.is_repeated else [value]) if field.message_type else []
        if field.number >= schema.FIRST_FORK_FIELD or any(map(_has_forks_fields, blocks)):
            return True
    return False
