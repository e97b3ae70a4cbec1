"""Which layers belong to a net in a given state."""

from caffelike import glog
from caffelike.errors import require
from caffelike.formats.schema import LayerParameter, NetParameter, NetState, NetStateRule, copy_of


def select_layers(net: NetParameter, state: NetState) -> NetParameter:
    selected = copy_of(net)
    selected.state.CopyFrom(state)
    del selected.layer[:]
    selected.layer.extend([layer for layer in net.layer if is_included(layer, state)])
    return selected


def is_included(layer: LayerParameter, state: NetState) -> bool:
    require(
        not (layer.include and layer.exclude),
        f"layer {layer.name!r}: give include or exclude rules, not both",
    )
    for rule in layer.include or layer.exclude:
        mismatch = _mismatch(rule, state)
        if mismatch is None:
            return bool(layer.include)
        line, reason = mismatch
        text = f"The NetState {reason} specified by a rule in layer {layer.name}"
        glog.say(f"net.cpp:{line}", text)
    return not layer.include


def _mismatch(rule: NetStateRule, state: NetState) -> tuple[int, str] | None:
    """Why the rule does not hold, as Caffe's log has it (with "above" for either bound)."""
    if rule.HasField("phase") and rule.phase != state.phase:
        return 294, f"phase ({state.phase}) differed from the phase ({rule.phase})"
    if rule.HasField("min_level") and state.level < rule.min_level:
        return 304, f"level ({state.level}) is above the min_level ({rule.min_level})"
    if rule.HasField("max_level") and state.level > rule.max_level:
        return 314, f"level ({state.level}) is above the max_level ({rule.max_level})"
    for stage in rule.stage:
        if stage not in state.stage:
            return 330, f"did not contain stage '{stage}'"
    for stage in rule.not_stage:
        if stage in state.stage:
            return 345, f"contained a not_stage '{stage}'"
    return None
