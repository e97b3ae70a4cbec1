"""Reading a net: parsed, upgraded, and put into a state."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from caffelike import glog
from caffelike.data.preprocessing import read_record
from caffelike.errors import error_context, require
from caffelike.formats import binary, prototxt
from caffelike.formats.blobs import StoredLayer
from caffelike.formats.kinds import kind_of
from caffelike.formats.own_caffe import give_defaults
from caffelike.formats.recovery import recover_net
from caffelike.formats.schema import (
    FIRST_FORK_FIELD,
    LayerParameter,
    NetParameter,
    NetState,
    copy_of,
)
from caffelike.formats.upgrade import upgrade_net
from caffelike.graph.dialects import mark_dialects
from caffelike.graph.fitting import FittedShape, fit_inputs, weights_fit
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.paths import Paths

# The numbers of the blocks that Caffe added after its first forks.
_LATE_BLOCKS = range(130, FIRST_FORK_FIELD)


class NetDefinition(NamedTuple):
    """All that a graph is built from."""

    # In today's format, with the layers of every phase and stage.
    net: NetParameter
    state: NetState
    # The file, or the solver's field, for messages.
    source: str
    paths: Paths
    # The layers of a model that have settings of a fork, which cannot be read.
    incomplete: Collection[str] = ()
    # If `source` is a .caffemodel, and so has the weights too: its inputs' shapes, for absent data.
    is_model: bool = False
    fitted: Mapping[str, FittedShape] = {}
    # The forks whose meanings its layers have, each with the reason.
    dialects: Mapping[str, str] = {}
    # The type of the solver that names it, if one does.
    solver_type: str = ""


def read_net(
    path: str, state: NetState, paths: Paths, if_solver: str = "give the file of its net"
) -> NetDefinition:
    """From a prototxt, or from the definitions that a .caffemodel holds."""
    if binary.is_model(path):
        return _read_model(path, state, paths.named_by(path))
    text = prototxt.read_text(path)
    require(not prototxt.is_solver(text), f"{path} is a solver; {if_solver}")
    return define_net(prototxt.parse(text, NetParameter, path), state, path, paths.named_by(path))


def _read_model(path: str, state: NetState, paths: Paths) -> NetDefinition:
    net, incomplete = recover_net(path, state.phase)
    incomplete |= {layer.name for layer in net.layer if _has_foreign_block(layer)}
    give_defaults(net.layer, path)
    dialects, model = mark_dialects(net.layer, path), binary.read_model(path)
    incomplete |= _settle_rounding(net, model, path, paths)
    fitted = fit_inputs(net, model, paths)
    for layer in net.layer:
        lacks_shape = kind_of(layer).is_input and not layer.input_param.shape
        if lacks_shape and fitted.keys() >= {*layer.top}:
            for top in layer.top:
                layer.input_param.shape.add(dim=fitted[top].shape)
    return NetDefinition(net, copy_of(state), path, paths, incomplete, True, fitted, dialects)


def _settle_rounding(
    net: NetParameter, model: Sequence[StoredLayer], path: str, paths: Paths
) -> set[str]:
    """A fork's `ceil_mode` is stored like `round_mode`, and means the opposite.

    Take the reading that the weights fit. If both do, return the layers that cannot be read.
    """
    pools = [layer for layer in net.layer if layer.pooling_param.HasField("round_mode")]
    if not pools:
        return set()
    forks = copy_of(net)
    for param in (layer.pooling_param for layer in forks.layer):
        if param.HasField("round_mode"):
            param.round_mode = param.CEIL if param.round_mode == param.FLOOR else param.FLOOR
    size = (read_record(path, paths).shape or ())[1:]
    fits, fits_fork = (weights_fit(each, model, paths, size) for each in (net, forks))
    if fits != fits_fork:
        if fits_fork:
            glog.note(f"{path}: its weights show that {pools[0].name!r} has a fork's ceil_mode")
            net.CopyFrom(forks)
        unclear = set[str]()
    else:
        # Few write out a default, so a stored CEIL may well be `ceil_mode: false`.
        unclear = {layer.name for layer in pools if not layer.pooling_param.round_mode}
        if floored := [layer.name for layer in pools if layer.name not in unclear]:
            glog.warn(
                f"{path}: taking {floored[0]!r} to have round_mode: FLOOR. A fork stores "
                "ceil_mode: true as the same bytes; if the model is that fork's, give its prototxt"
            )
    for param in (layer.pooling_param for layer in net.layer):
        if param.HasField("round_mode") and param.round_mode == param.CEIL:
            param.ClearField("round_mode")  # Caffe 1.0 has no such field.
    return unclear


def _has_foreign_block(layer: LayerParameter) -> bool:
    """A fork's block passes for another type's, if Caffe has since given that one its number."""
    own = LAYER_TYPES.get(layer.type, Layer).blocks
    blocks = [field for field, _ in layer.ListFields() if field.number in _LATE_BLOCKS]
    return bool(own and blocks) and not any(field.name in own for field, _ in layer.ListFields())


def define_net(
    net: NetParameter, state: NetState, source: str, paths: Paths, dialects: Mapping[str, str] = {}
) -> NetDefinition:
    """Upgrade `net` in place. `state` overrides its phase and level, and adds to its stages."""
    with error_context(source):
        upgrade_net(net)
        give_defaults(net.layer, source)
        dialects = mark_dialects(net.layer, source, dialects)
    merged = copy_of(net.state)
    merged.MergeFrom(state)
    return NetDefinition(net, merged, source, paths, dialects=dialects)
