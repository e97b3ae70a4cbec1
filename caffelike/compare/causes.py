"""From the blobs that a port lacks to the first layer that differs, and why."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.compare import mistakes
from caffelike.compare.alignment import Alignment, layouts, mixes
from caffelike.compare.blocks import Block, CaffeSlot, converted
from caffelike.compare.matching import Matching, Pair, is_close
from caffelike.compare.mistakes import Context, Mistake
from caffelike.compare.report import Difference, Mend
from caffelike.compare.trace import MIXING, Call, skipped
from caffelike.distances import value_error
from caffelike.errors import InputError
from caffelike.formats.blobs import describe
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.nn.dense import shift_by

# A mistake may lie this many layers behind the first blob that the port lacks, as where it has
# folded or swapped layers.
_SUSPECTS = 6
_UNLESS = "Remove that, or if it is meant, give this cause to --allow."
_COLUMN_MAJOR = (
    "That is right for a port that takes the image transposed, and has transposed kernels; "
    "its own weights, as --state, would show that."
)
TRANSPOSED = "transposed image"
INPUT_CAUSES = ("input mean", "input scale", "channel order")
# A mistake, and the tops that it would give.
_Candidate = tuple[Context, Mistake, dict[Step, Tensor]]


@torch.no_grad()
def first_difference(
    alignment: Alignment, matching: Matching, needed: Sequence[Value] = ()
) -> Difference | None:
    """The port must return the alignment's outputs, and have the `needed` blobs somewhere."""
    missing = alignment.missing(needed)
    end = alignment.steps.index(missing[0]) if missing else len(alignment.steps)
    for pair in matching.pairs:  # These count even where this batch hardly shows them.
        if alignment.steps.index(pair.caffe.first.step) <= end and (found := _in_norm(pair)):
            return _with_like_norms(found, matching)
    if missing:
        return _explain(alignment, matching, missing)
    for value in alignment.outputs:
        if alignment.returned.isdisjoint(alignment.found[value]):
            return _after_the_end(alignment, value)
    return None


def _explain(alignment: Alignment, matching: Matching, missing: list[Step]) -> Difference:
    contexts = [_context_of(alignment, step) for step in missing[:_SUSPECTS] if step.tops]
    partly = None
    for context, mistake, tops in _candidates(alignment, contexts):
        blobs, is_whole = alignment.try_out(tops)
        call = next(iter(blobs), None)
        # A changed bottom that the port's own weights get is a mistake, whatever else differs.
        if not call and context is contexts[0] and mixes(context.step):
            call = next((x for x in context.calls if x.mixes and mistake.call in x.inputs), None)
            call = call if mistake.cause != "extra operation" else None
        if call:
            found = _difference(alignment, context, mistake, call, blobs)
            if is_whole:
                return found
            # Almost any pooling nearby is this one with another window.
            partly = partly or (None if mistake.cause == "pooling window" else found)
    if read := _in_dropout(alignment, contexts[0]) or _in_weights(alignment, matching, missing[0]):
        return read
    if partly:
        text = f"{partly.explanation} That is not all that differs here."
        return replace(partly, explanation=text)
    return _unexplained(alignment, matching, contexts[0], missing)


def _context_of(alignment: Alignment, step: Step) -> Context:
    bottoms = [alignment.tensors[value] for value in step.bottoms]
    names = [_maker(alignment, value).name for value in step.bottoms]
    return Context(step, bottoms, names, alignment.calls_after(step), alignment.has_size)


def _maker(alignment: Alignment, value: Value) -> Step:
    step = alignment.writers[value]
    return _maker(alignment, step.bottoms[0]) if kind_of(step.spec).is_split else step


def _candidates(alignment: Alignment, contexts: list[Context]) -> Iterator[_Candidate]:
    """The more specific come first."""
    contexts = [
        s for s in contexts if s is contexts[0] or not mixes(s.step) or alignment.find(s.bottoms[0])
    ]
    for source in (mistakes.in_layer, partial(_before_layer, alignment)):
        for context in contexts:
            yield from _tried(context, source(context))
    # One activation after a Concat stands for those of all its branches.
    activations = [s for s in contexts if mistakes.is_activation(s.step)]
    alike = [s for s in activations if alignment.found[s.step.bottoms[0]]]
    if len(alike) > 1 and activations[0] is contexts[0]:
        for row in zip(*map(mistakes.in_layer, alike), strict=False):
            yield alike[0], row[0], {s.step: x.result() for s, x in zip(alike, row, strict=True)}
    yield from _tried(contexts[0], _other_bottoms(alignment, contexts[0]))


def _tried(context: Context, candidates: Iterator[Mistake]) -> Iterator[_Candidate]:
    for mistake in candidates:
        with suppress(InputError, RuntimeError):  # The mistake does not fit these shapes.
            yield context, mistake, {context.step: mistake.result()}


def _before_layer(alignment: Alignment, context: Context) -> Iterator[Mistake]:
    """What a port may do to a bottom before a layer that is itself right."""
    for at, (x, name) in enumerate(zip(context.bottoms, context.names, strict=True)):
        if not alignment.found[context.step.bottoms[at]]:
            continue
        for title, cause, y in _extras(context, x):
            if calls := alignment.find_new(y):
                text = f"The port applies {title} to the output of {name}, and Caffe does not."
                yield Mistake(cause, text, "Remove it.", context.feeding(at, y), calls[0])
        image = _unflattened(alignment, context.step.bottoms[at])
        _, *orders = permutations(range(1, 4))
        for order in orders if image.ndim == 4 and mixes(context.step) else []:
            axes = ", ".join(["", "channel", "height", "width"][axis] for axis in order)
            if calls := alignment.find(y := image.permute(0, *order).reshape(x.shape)):
                text = f"The port flattens {name} by {axes}, and Caffe by channel, height, width."
                remedy = "Flatten it as N x C x H x W."
                words = "flattening order", text, remedy
                if order == (1, 3, 2) and not _maker(alignment, context.step.bottoms[at]).bottoms:
                    words = TRANSPOSED, f"The port swaps the height and width of {name}.", _UNLESS
                elif order == (1, 3, 2):
                    words = words[0], f"{text} {_COLUMN_MAJOR}", remedy
                yield Mistake(*words, context.feeding(at, y), calls[0])
        yield from _rescaled(alignment, context, at)


def _extras(context: Context, x: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """The functions that a port may apply needlessly, each with the cause and its result."""
    is_second = kind_of(context.step.spec).squash == "softmax"
    for softmax in (torch.softmax, torch.log_softmax):
        cause = "second softmax" if is_second else "extra activation"
        yield softmax.__name__, cause, softmax(x, min(1, x.ndim - 1))
    for name, function in mistakes.activations(context).items():
        yield name, "extra activation", function(x)


def _unflattened(alignment: Alignment, value: Value) -> Tensor:
    step = alignment.writers[value]
    is_flat = len(value.shape) < 4 and (step.layer.shares_memory or kind_of(step.spec).drops)
    return _unflattened(alignment, step.bottoms[0]) if is_flat else alignment.tensors[value]


def _rescaled(alignment: Alignment, context: Context, at: int) -> Iterator[Mistake]:
    """A factor and a shift for each channel, fitted to the port's tensors."""
    x, name = context.bottoms[at], context.names[at]
    is_input = not _maker(alignment, context.step.bottoms[at]).bottoms
    calls = [call for call in context.calls if call.output.numel() == x.numel() and not call.mixes]
    for call in reversed(calls[:12] if x.ndim > 1 else []):
        for y in layouts(call.output, x):
            for flips in (False, True) if is_input and x.shape[1] > 1 else (False,):
                if fit := _fit(x.flip(1) if flips else x, y, alignment.tolerance):
                    found = _in_input(flips, *fit) if is_input else _in_scale(name, *fit)
                    yield Mistake(*found[:3], context.feeding(at, y), call, found[3])


def _fit(x: Tensor, y: Tensor, tolerance: float) -> tuple[Tensor, Tensor] | None:
    """One line for all channels if that fits, and otherwise one for each."""
    for count in (1, x.shape[1]):
        xs, ys = (z.transpose(0, 1).reshape(count, -1).double() for z in (x, y))
        centred = xs - xs.mean(1, keepdim=True)
        factor = ((centred * ys).sum(1) / centred.square().sum(1)).nan_to_num(1)
        shift = ys.mean(1) - factor * xs.mean(1)
        if xs.shape[1] > 8 and value_error(factor[:, None] * xs + shift[:, None], ys) <= tolerance:
            return factor, torch.where(shift.abs() > 1e-6 * ys.abs().max(), shift, 0)
    return None


def _listed(values: Tensor) -> str:
    numbers = [f"{x:.6g}" for x in values.tolist()]
    if len(set(numbers)) == 1:
        return numbers[0]
    return ",".join(numbers[:4]) + (",..." if len(numbers) > 4 else "")


def _in_input(flips: bool, factor: Tensor, shift: Tensor) -> tuple[str, str, str, Mend]:
    mean, scale = _listed(-shift / factor), _listed(factor)
    steps = [
        (flips, "channel order", "reverses the channels, as from RGB to BGR", "--rgb"),
        (shift.any(), "input mean", f"subtracts {mean}", f"--mean {mean}"),
        (scale != "1", "input scale", f"multiplies by {scale}", f"--scale {scale}"),
    ]
    _, causes, words, flags = zip(*([x for x in steps if x[0]] or steps[-1:]), strict=True)
    values = {"rgb": True, "mean": (-shift / factor).float(), "scale": factor.float()}
    return (
        causes[0],
        f"Before this layer the port {', then '.join(words)}. Caffe's net takes its input as it "
        "comes.",
        f"Remove that, or if the port is meant to take raw images, give {' '.join(flags)}.",
        Mend(flags={name: x for name, x in values.items() if f"--{name}" in " ".join(flags)}),
    )


def _in_scale(name: str, factor: Tensor, shift: Tensor) -> tuple[str, str, str, None]:
    added = f" and adds {_listed(shift)}" if shift.any() else ""
    text = f"The port multiplies the output of {name} by {_listed(factor)}{added}"
    return "extra scaling", f"{text}, and Caffe does not.", "Remove that.", None


def _other_bottoms(alignment: Alignment, context: Context) -> Iterator[Mistake]:
    """The layer is right, but is given another of the port's tensors."""
    earlier = alignment.steps[: alignment.steps.index(context.step)]
    tops = [v for step in earlier if not kind_of(step.spec).is_split for v in step.tops]
    for at, (x, name) in enumerate(zip(context.bottoms, context.names, strict=True)):
        values = [v for v in tops if alignment.tensors[v].shape == x.shape and alignment.found[v]]
        for value in values[:-9:-1]:
            text = f"The port gives it the output of {alignment.writers[value].name}."
            feeding = context.feeding(at, alignment.tensors[value])
            if not torch.equal(alignment.tensors[value], x):
                yield Mistake("wrong bottom", text, f"Give it that of {name}.", feeding)
        calls = [call for call in context.calls if call.output.numel() == x.numel()]
        for call in reversed(calls[:8]):
            text = f"The layer is right, but the port changes the output of {name} before it."
            feeding = context.feeding(at, call.output.reshape(x.shape))
            if not call.drops:
                yield Mistake("extra operation", text, "Caffe has no such step.", feeding, call)


def _difference(
    alignment: Alignment, context: Context, mistake: Mistake, call: Call, blobs: dict[Call, Tensor]
) -> Difference:
    theirs, place = mistake.result(), (mistake.call or call).place
    error = value_error(theirs, alignment.tensors[context.step.tops[0]])
    if not mistake.call and (before := alignment.find(theirs)) and before[0] in alignment.explained:
        place = f"after {before[0].place}"  # The port does nothing here.
    return Difference.at(context.step, *mistake[:3], place, error, mend=mistake.mend or Mend(blobs))


def _in_dropout(alignment: Alignment, context: Context) -> Difference | None:
    for call in context.calls:
        if call.drops and call.inputs[0] in alignment.explained:
            before = _maker(alignment, context.step.bottoms[0])
            step = before if kind_of(before.spec).drops else context.step
            text = "The port drops values even after eval()."
            remedy = "Pass training=self.training, or use nn.Dropout."
            mend = Mend(edits={call: skipped})
            return Difference.at(step, "Dropout at test time", text, remedy, call.place, mend=mend)
    return None


def _with_like_norms(found: Difference, matching: Matching) -> Difference:
    """A net has many BatchNorms, and a port makes one mistake in all of them."""
    others = ((pair, _in_norm(pair)) for pair in matching.pairs)
    edits = {
        call: partial(_normalised, pair.caffe, found.cause == "BatchNorm eps")
        for pair, other in others
        if other and other.explanation == found.explanation
        for call in pair.port.calls
        if call.name == "batch_norm"
    }
    more = f" The same holds for {len(edits) - 1} more." if len(edits) > 1 else ""
    return replace(found, explanation=found.explanation + more, mend=Mend(edits=edits))


def _normalised(caffe: Block[CaffeSlot], is_eps: bool, call: Call) -> Tensor:
    """The port's own batch_norm, with Caffe's eps or mode."""
    settings = call.settings
    settings |= {"eps": caffe.eps} if is_eps else {"training": caffe.by_batch}
    given = {key: x.tensor.to("cpu", torch.float32, copy=True) for key, x in call.weights.items()}
    mean, variance, scale, shift = map(given.get, ("running_mean", "running_var", "weight", "bias"))
    by_batch = bool(settings.get("training")) or mean is None
    return F.batch_norm(
        call.inputs[0].output, mean, variance, scale, shift, by_batch, 0, settings["eps"]
    )


def _in_norm(pair: Pair) -> Difference | None:
    caffe, port = pair.caffe, pair.port
    if "variance" not in caffe.slots or port.eps is None or caffe.eps is None or not pair.fits:
        return None
    step, place = caffe.slots["variance"].step, list(port.slots.values())[-1].place
    if caffe.by_batch != port.by_batch:
        kinds = ["its stored statistics", "the batch's own statistics"]
        text = f"The port uses {kinds[port.by_batch]}, and Caffe {kinds[caffe.by_batch]}."
        remedy = f"Keep this module in {'train' if caffe.by_batch else 'eval'}() mode."
        return Difference.at(step, "BatchNorm mode", text, remedy, place)
    if math.isclose(port.eps, caffe.eps, rel_tol=0.01):
        return None
    if "variance" in port.slots and not caffe.by_batch:  # A converter may move eps into it.
        ours, theirs = caffe.read()["variance"], port.read()["variance"]
        is_moved = is_close(theirs + port.eps, ours + caffe.eps)
        if is_moved and not torch.allclose(theirs, ours, 1e-6, 0):
            return None
    text = f"The port's eps is {port.eps:g}, and Caffe's {caffe.eps:g}."
    return Difference.at(step, "BatchNorm eps", text, f"Give it eps={caffe.eps:g}.", place)


def _in_weights(alignment: Alignment, matching: Matching, step: Step) -> Difference | None:
    block = matching.block_of(step)
    if block is None or step.name in matching.unsure_layers:
        return None
    if (partner := matching.partners.get(block)) is None:
        for call in alignment.calls_after(step):
            if block.mixes and call.name in MIXING and len(call.inputs) == 1 and not call.weights:
                text = "The port's weights here are no parameter or buffer, so they stay its own."
                remedy = "Give Caffe's model as --weights, or register them as a buffer."
                return Difference.at(step, "constant weights", text, remedy, call.place)
        text = "The port has no weights of its shape here."
        found = Difference.at(step, "missing layer", text, "Add it.")
        return None if alignment.trace.error else found
    first = partner.first
    is_shared = "slope" in block.slots and first.tensor.numel() == 1 < block.first.tensor.numel()
    if is_shared or not Pair(block, partner).fits:
        theirs, ours = describe(first.tensor.shape), describe(block.first.tensor.shape)
        text = f"{first.name} is {theirs}, and Caffe's weights are {ours}."
        remedy = f"Use {mistakes.module_of(step)}."
        edits = {partner.calls[0]: lambda call: step.run([call.inputs[0].output])[0]}
        mend = Mend(edits=edits) if is_shared else None
        return Difference.at(step, "weight shape", text, remedy, first.place, mend=mend)
    expected, lost = converted(block, partner)
    if block.by_batch and not partner.by_batch and "mean" in block.slots.keys() - partner.slots:
        text = "It uses the batch's own statistics, so it cannot be folded."
        step = block.slots["mean"].step
        return Difference.at(step, "missing layer", text, "Add it.", first.place)
    if lost:
        cause = "missing bias" if lost[0] in ("bias", "shift") else "missing layer"
        text = f"The port has no place for its {lost[0]}."
        slot = block.slots[lost[0]]
        edits = {partner.calls[0]: lambda call: shift_by(call.output, slot.tensor.flatten())}
        mend = Mend(edits=edits if lost[0] == "bias" else {})
        return Difference.at(slot.step, cause, text, "Add it.", first.place, mend=mend)
    if alignment.trace.is_transposed:
        expected = {role: x.mT if x.ndim == 4 else x for role, x in expected.items()}
    for role, values in partner.read().items():
        if not is_close(values, expected[role]):
            wrong = _miscopies(alignment, Pair(block, partner), role, expected[role])
            other = "weights", f"does not hold Caffe's {role}", "Copy it from Caffe's model again."
            cause, text, remedy = next((words for x, words in wrong if is_close(values, x)), other)
            # Those mistakes concern several arrays.
            roles = expected if "BatchNorm" in cause or remedy == "Swap them." else [role]
            mend = Mend(weights=[(partner.slots[x].tensor, expected[x]) for x in roles])
            mend = Mend(flags={"rgb": True}) if cause == "channel order" else mend
            owner = block.slots.get("mean" if "BatchNorm" in cause else role, block.first).step
            name, place = partner.slots[role].name, partner.slots[role].place
            return Difference.at(owner, cause, f"{name} {text}.", remedy, place, mend=mend)
    return None


def transposed_image(matching: Matching) -> Difference | None:
    """A net that was fed from MATLAB has learnt on transposed images, and ports undo that."""
    kernels = [
        (pair, ours)
        for pair in matching.pairs
        if pair.fits and pair.caffe.mixes and pair.port.first.tensor.ndim == 4
        if (ours := converted(pair.caffe, pair.port)[0]["weight"]).ndim == 4
        if not is_close(ours, ours.mT)
    ]
    if not kernels or not all(is_close(x.port.read()["weight"], ours.mT) for x, ours in kernels):
        return None
    pair = kernels[0][0]
    text = "All of the port's kernels have height and width swapped, so its input must have too."
    remedy = "Give it the transposed image. If it is meant so, give this cause to --allow."
    return Difference.at(pair.caffe.first.step, TRANSPOSED, text, remedy, pair.port.first.place)


def _miscopies(
    alignment: Alignment, pair: Pair, role: str, right: Tensor
) -> Iterator[tuple[Tensor, tuple[str, str, str]]]:
    """What a conversion may have put in the place of the `right` array, with the words for it."""
    block, as_it_is = pair.caffe, "Copy the blob as it is."

    def copied(**changes: Any) -> Tensor:
        return converted(replace(block, **changes), pair.port)[0][role]

    if count := block.slots.get("count"):
        text = f"comes of the blobs as stored, which are {float(count.tensor):g} times too large"
        words = "BatchNorm scale factor", text, "Divide the first two blobs by the third."
        yield copied(slots={key: x for key, x in block.slots.items() if x is not count}), words
    for eps in (1e-5, 1e-3, 1e-4, 2e-5, 0) if block.eps is not None else ():
        text = f"was folded with an eps of {eps:g}, and Caffe's is {block.eps:g}"
        yield copied(eps=eps), ("BatchNorm eps", text, "Fold it again.")
    if role == "weight":
        image = _unflattened(alignment, block.first.step.bottoms[0])
        if right.ndim == 4:
            text = "has its input channels reversed, as for RGB"
            remedy = "If the port is meant to take RGB, give --rgb."
            yield right.flip(1), ("channel order", text, remedy)
        elif image.ndim == 4 and image[0].numel() == right[0].numel():
            text = "is ordered by height, width, channel, but the port flattens as Caffe does"
            reordered = right.reshape(-1, *image.shape[1:]).movedim(1, -1)
            yield reordered, ("flattening order", text, as_it_is)
        yield right.mT, ("weights", "holds Caffe's weights transposed", as_it_is)
        yield right.flip(-1, -2), ("weights", "holds Caffe's weights flipped", as_it_is)
    for other, values in block.read().items():
        if other != role:
            yield values, ("weights", f"holds Caffe's {other}, and not its {role}", "Swap them.")


def _after_the_end(alignment: Alignment, value: Value) -> Difference:
    """The port has an output, but returns something else."""
    step, x = alignment.writers[value], alignment.tensors[value]
    calls = alignment.unexplained_after(alignment.found[value])
    context = Context(step, [x], [step.name], calls, alignment.has_size)
    mend = Mend(afterwards={alignment.found[value][0]: lambda trace, x: trace.returned.append(x)})
    for title, cause, y in _extras(context, x):
        if set(found := alignment.find(y)).intersection(alignment.trace.returned):
            text = f"The port applies {title} to this output, and Caffe does not."
            return Difference.at(step, cause, text, "Remove it.", found[0].place, mend=mend)
    place, text = (calls or alignment.found[value])[0].place, "The port computes this output"
    if error := alignment.trace.error:
        return Difference.at(step, None, f"{text}. It then fails in {error}", "", place)
    if not calls:
        return Difference.at(step, None, f"{text}. It returns something else.", "", place)
    text += f", where Caffe's net ends, and goes on with {calls[0].name}."
    remedy = "Return this output, or if the rest is meant, give this cause to --allow."
    return Difference.at(step, "extra layers", text, remedy, place, mend=mend)


def _unexplained(
    alignment: Alignment, matching: Matching, context: Context, missing: list[Step]
) -> Difference:
    ours = alignment.tensors[context.step.tops[0]]
    alike = [
        (value_error(y, ours), c)
        for c in context.calls
        if c.output.numel() == ours.numel()
        for y in layouts(c.output, ours)
    ]
    first = next(iter(context.calls), None)
    error, call = min(alike, key=lambda pair: pair[0], default=(None, first))
    text = (
        f"The inputs of {context.step.name} match, but no tensor of the port matches its output "
        f"of {describe(ours.shape)}."
    )
    block = next(filter(None, map(matching.block_of, missing)), None)
    if failure := alignment.trace.error:
        text += f" The pass fails in {failure}"
    elif block and block not in matching.partners:
        text += f" The port also has no weights for the later layer {block.first.name}."
    return Difference.at(context.step, None, text, "", call.place if call else "", error)
