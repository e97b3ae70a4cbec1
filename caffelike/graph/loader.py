"""Reading a net: parsed, upgraded, and put into a state."""

from typing import NamedTuple

from caffelike.errors import error_context, require
from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter, NetState, copy_of
from caffelike.formats.upgrade import upgrade_net
from caffelike.paths import Paths


class NetDefinition(NamedTuple):
    """All that a graph is built from."""

    # In today's format, with the layers of every phase and stage.
    net: NetParameter
    state: NetState
    # The file, or the solver's field, for messages.
    source: str
    paths: Paths


def read_net(
    path: str, state: NetState, paths: Paths, if_solver: str = "give the file of its net"
) -> NetDefinition:
    text = prototxt.read_text(path)
    require(not prototxt.is_solver(text), f"{path} is a solver; {if_solver}")
    return define_net(prototxt.parse(text, NetParameter, path), state, path, paths.named_by(path))


def define_net(net: NetParameter, state: NetState, source: str, paths: Paths) -> NetDefinition:
    """Upgrade `net` in place. `state` overrides its phase and level, and adds to its stages."""
    with error_context(source):
        upgrade_net(net)
    merged = copy_of(net.state)
    merged.MergeFrom(state)
    return NetDefinition(net, merged, source, paths)
