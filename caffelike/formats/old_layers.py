"""The two earlier formats of a net's layers: V0 (`layers { layer { } }`) and V1 (`layers`)."""

from itertools import zip_longest
from typing import Any

from caffelike import glog, hooks
from caffelike.errors import error_context, require, require_choice
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import FIRST_FORK_FIELD, LayerParameter, NetParameter
from caffelike.formats.unknown_fields import old_type, type_named

# A V0 type is its V1 type in lower case, but for these.
_SHORT_V0_TYPES = {
    "conv": "convolution",
    "innerproduct": "inner_product",
    "pool": "pooling",
    "images": "image_data",
}
_V0_TYPES = (
    *_SHORT_V0_TYPES,
    *("dropout", "lrn", "concat", "data", "hdf5_data", "hdf5_output", "infogain_loss"),
    *("window_data", "accuracy", "bnll", "euclidean_loss", "flatten", "im2col"),
    *("multinomial_logistic_loss", "relu", "sigmoid", "softmax", "softmax_loss", "split", "tanh"),
)
# Any other V1 type is today's name in upper case, with underscores.
_IRREGULAR_V1_TYPES = {"NONE": "", "SOFTMAX_LOSS": "SoftmaxWithLoss"}
_V0_SPELLINGS = {
    "biasterm": "bias_term",
    "kernelsize": "kernel_size",
    "batchsize": "batch_size",
    "meanfile": "mean_file",
    "cropsize": "crop_size",
    "shuffle_images": "shuffle",
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_BLOCKS_WITH_TRANSFORM = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}
# V1's parallel lists, and the field of a ParamSpec that each becomes.
_PARAM_LISTS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def upgrade_layers(net: NetParameter) -> None:
    require(not net.layer, "it has both 'layer' and 'layers' blocks; write them all as 'layer'")
    old_layers = list(net.layers)
    if any(old.HasField("layer") for old in old_layers):
        old_layers = [_from_v0(old) for old in _fold_padding(old_layers)]
    for old in old_layers:
        _from_v1(old, net.layer.add())
    net.ClearField("layers")


def _fold_padding(old_layers: list[Any]) -> list[Any]:
    """A V0 `padding` layer becomes the pad of the layers that read it."""
    kept: list[Any] = []
    paddings: dict[str, Any] = {}
    for old in old_layers:
        for padding in filter(None, map(paddings.get, old.bottom)):
            require(
                old.layer.type in ("conv", "pool")
                and len(old.bottom) == len(padding.bottom) == len(padding.top) == 1,
                f"layer {padding.layer.name!r}: padding must feed one blob to a conv or pool",
            )
            old.layer.pad, old.bottom[0] = padding.layer.pad, padding.bottom[0]
        is_padding = old.layer.type == "padding"
        paddings |= dict.fromkeys(old.top, old if is_padding else None)
        if not is_padding:
            kept.append(old)
    return kept


def _from_v0(old: Any) -> Any:
    v0, v1 = old.layer, type(old)(bottom=old.bottom, top=old.top)
    with error_context(f"layer {v0.name!r}"):
        require(old.HasField("layer"), "V0 and V1 layers cannot be mixed")
        require_choice("type", v0.type, _V0_TYPES)
    kind = _SHORT_V0_TYPES.get(v0.type, v0.type)
    v1.type = v1.LayerType.Value(kind.upper())
    block = getattr(v1, f"{kind}_param", None)
    fields = block.DESCRIPTOR.fields if block else ()
    settings = {field.name: field for field in fields if field.number < FIRST_FORK_FIELD}
    if kind == "hdf5_data":
        del settings["shuffle"]  # Caffe gives shuffle_images only to a list of images.
    for field, value in v0.ListFields():
        name = _V0_SPELLINGS.get(field.name, field.name.removeprefix("det_"))
        if name in ("name", "blobs", "blobs_lr", "weight_decay", f"{kind}_param"):
            _put(v1, name, value)
        elif name in _TRANSFORM_FIELDS:
            _put(v1.transform_param, name, value)
        elif name in settings:
            _put(block, name, [value] if settings[name].is_repeated else value)
        elif name != "type":
            glog.warn(f"layer {v0.name!r}: {field.name} has no effect, as in Caffe")
    return v1


def _from_v1(old: Any, layer: LayerParameter) -> None:
    for field, value in old.ListFields():
        if field.name == "type":
            kind = old.LayerType.Name(value)
            layer.type = _IRREGULAR_V1_TYPES.get(kind, type_named(kind))
        elif field.name not in _PARAM_LISTS:
            _put(layer, field.name, value)
    if fork_type := old_type(old):
        layer.type = fork_type
        if (name := type_named(fork_type)) and KINDS[name].is_plugin:
            layer.type = name
            layer.fork_field[:] = [text for text in old.fork_field if not text.startswith("type:")]
    elif dialect := hooks.V1_DIALECTS.get(layer.type):
        layer.dialect = dialect
    for settings in zip_longest(*(getattr(old, name) for name in _PARAM_LISTS)):
        layer.param.add(**dict(zip(_PARAM_LISTS.values(), settings, strict=True)))
    if layer.type in _BLOCKS_WITH_TRANSFORM:
        block = getattr(layer, _BLOCKS_WITH_TRANSFORM[layer.type])
        for name in filter(block.HasField, _TRANSFORM_FIELDS):
            _put(layer.transform_param, name, getattr(block, name))
            block.ClearField(name)


def _put(message: Any, name: str, value: Any) -> None:
    message.MergeFrom(type(message)(**{name: value}))
