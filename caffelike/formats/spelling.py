"""Layers rewritten so that two spellings of one meaning become equal."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TEST, LayerParameter, copy_of

_FILLER_FIELDS = {
    "constant": ("value",),
    "uniform": ("min", "max"),
    "gaussian": ("mean", "std", "sparse"),
    "xavier": ("variance_norm",),
    "msra": ("variance_norm",),
    "positive_unitball": (),
    "bilinear": (),
}
_WINDOW_DEFAULTS = {"kernel_size": 0, "stride": 1, "pad": 0, "dilation": 1}
_OLD_AXIS_NAMES = {"concat_param": "concat_dim", "slice_param": "slice_dim"}


def unread_fields(fields_by_choice: dict[str, tuple[str, ...]], choice: str) -> set[str]:
    """The fields that only other choices read. A fork's own choice may read any."""
    every = {name for names in fields_by_choice.values() for name in names}
    return every.difference(fields_by_choice.get(choice, every))


def respelled(layers: Iterable[LayerParameter], phase: int) -> list[LayerParameter]:
    """Copies, in which each setting has one spelling."""
    copies = list(map(copy_of, layers))
    users = Counter(param.name for layer in copies for param in layer.param if param.name)
    shared = [name for name, count in users.items() if count > 1]
    for layer in copies:
        for param in layer.param:  # A name only says which blobs are shared.
            param.name = f"shared blob {shared.index(param.name)}" if param.name in shared else ""
        _simplify_layer(layer, layer.phase if layer.HasField("phase") else phase)
    return copies


def _simplify_layer(layer: LayerParameter, phase: int) -> None:
    for name in "include", "exclude", "phase":
        layer.ClearField(name)
    kind = kind_of(layer)
    if not layer.loss_weight and kind.is_loss:
        layer.loss_weight.append(1)
    while layer.loss_weight[-1:] == [0] and not kind.is_loss:
        del layer.loss_weight[-1]
    if kind.has_statistics:
        layer.ClearField("param")
        if not layer.batch_norm_param.HasField("use_global_stats"):
            layer.batch_norm_param.use_global_stats = phase == TEST
    if layer.type == "Scale" and not layer.scale_param.HasField("filler"):
        layer.scale_param.filler.value = 1
    if layer.type == "PReLU" and not layer.prelu_param.HasField("filler"):
        layer.prelu_param.filler.value = 0.25
    if kind.is_loss and not layer.loss_param.HasField("normalization"):
        loss = layer.loss_param
        by_count = loss.normalize if loss.HasField("normalize") else kind.squash != "sigmoid"
        loss.normalization = loss.VALID if by_count else loss.BATCH_SIZE
    if len(set(layer.transform_param.mean_value)) == 1:
        del layer.transform_param.mean_value[any(layer.transform_param.mean_value) :]
    if set(layer.eltwise_param.coeff) == {1}:
        layer.eltwise_param.ClearField("coeff")
    for field, block in layer.ListFields():
        if field.message_type and not field.is_repeated:
            _simplify_block(field.name, block)


def _simplify_block(name: str, block: Any) -> None:
    if name == "loss_param":
        block.ClearField("normalize")
    if name in _OLD_AXIS_NAMES and block.HasField(_OLD_AXIS_NAMES[name]):
        block.axis = min(getattr(block, _OLD_AXIS_NAMES[name]), 2**31 - 1)
        block.ClearField(_OLD_AXIS_NAMES[name])
    if name in ("convolution_param", "pooling_param"):
        _simplify_window(block)
    if not getattr(block, "bias_term", True):
        block.ClearField("bias_filler")
    for field, filler in block.ListFields():
        if field.name.endswith("filler") and not field.is_repeated:
            for unread in unread_fields(_FILLER_FIELDS, filler.type):
                filler.ClearField(unread)


def _simplify_window(block: Any) -> None:
    """`kernel_size: 3`, the same twice, and `kernel_h: 3 kernel_w: 3` are one window."""
    fields = block.DESCRIPTOR.fields_by_name
    for name in _WINDOW_DEFAULTS.keys() & fields.keys():
        sides = [
            side for axis in "hw" if (side := f"{name.removesuffix('_size')}_{axis}") in fields
        ]
        given = [getattr(block, side) for side in sides] if any(map(block.HasField, sides)) else []
        if fields[name].is_repeated:
            given = given or list(getattr(block, name)) or [_WINDOW_DEFAULTS[name]]
            getattr(block, name)[:] = given[:1] if len(set(given)) == 1 else given
        elif len(set(given)) == 1:
            setattr(block, name, given[0])
        else:
            continue
        for side in sides:
            block.ClearField(side)
