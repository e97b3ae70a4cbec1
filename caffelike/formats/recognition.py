"""Recognising the forks that keep a type's name and change its meaning.

A fork declares its dialect with a sign, and says what a type means in it by `register_variant`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from caffelike.errors import require_choice

if TYPE_CHECKING:  # The command line reads the names, and must start quickly.
    from caffelike.formats.schema import LayerParameter, NetParameter

LayerSpec: TypeAlias = "LayerParameter"
Layers = Sequence[LayerSpec]
# What about a layer, among those of its net, only one fork runs.
Sign = Callable[[LayerSpec, Layers], str | None]

BVLC = "bvlc"
VARIABLE = "CAFFELIKE_DIALECT"
_chosen: ContextVar[str | None] = ContextVar("dialect", default=None)


class Inferred(str):
    """The reason for a dialect that a sign showed, and that nobody stated."""


class Dialect(NamedTuple):
    fork: str
    sign: Sign


# Of two that change the same type, the first wins.
DIALECTS: dict[str, Dialect] = {}
NAMES = [BVLC]


def declare_dialect(name: str, fork: str, sign: Sign = lambda layer, net: None) -> None:
    DIALECTS[name] = Dialect(fork, sign)
    NAMES.append(name)


def recognise(net: Layers) -> dict[str, str]:
    """The dialects that the layers show, each with its reason. A stated one comes first."""
    found: dict[str, str] = {}
    for layer in net:
        if layer.dialect:
            require_choice(f"layer {layer.name!r}: dialect", layer.dialect, NAMES)
            found.setdefault(layer.dialect, f"layer {layer.name!r} says so")
    for name, dialect in DIALECTS.items():
        for layer in net:
            if name not in found and (sign := dialect.sign(layer, net)):
                found[name] = Inferred(f"layer {layer.name!r} {sign}")
    return found


def without_needless_marks(net: "NetParameter") -> "NetParameter":
    """A net that shows its dialect anyway is written without our field, which no Caffe parses."""
    if not any(layer.dialect for layer in net.layer):
        return net
    bare = deepcopy(net)
    for layer in bare.layer:
        layer.ClearField("dialect")
    shown = next(iter(recognise(bare.layer)), BVLC)
    for marked, layer in zip(net.layer, bare.layer, strict=True):
        # A Crop with its offsets written out means the same in every dialect.
        if marked.dialect not in ("", shown) and not layer.HasField("crop_param"):
            layer.dialect = marked.dialect
    return bare


def chosen_dialect() -> str | None:
    """The user's choice. The variable reaches shims, scripts and their child processes."""
    if name := _chosen.get():
        return name
    if name := os.environ.get(VARIABLE):
        require_choice(VARIABLE, name, NAMES)
    return name or None


@contextmanager
def choosing_dialect(name: str | None) -> Iterator[None]:
    if name is not None:
        require_choice("dialect", name, NAMES)
    token = _chosen.set(name or _chosen.get())
    try:
        yield
    finally:
        _chosen.reset(token)
