"""Nets written in Python: `caffe.NetSpec`, `caffe.layers` and `caffe.params`."""

from __future__ import absolute_import, division

from collections import Counter, OrderedDict

import numpy as np

from .proto import caffe_pb2
from .support import did_you_mean

MYPY = False
if MYPY:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import Any


class UnknownTopError(AttributeError, KeyError):
    """A top is looked up both as an attribute and as an item."""


class Function(object):
    """A layer that is not yet named. `params` holds its fields."""

    def __init__(self, type_name, inputs, params):
        # type: (str, Iterable[Top], Mapping[str, Any]) -> None
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(
                    "{} input {} is not a Top (type is {})".format(type_name, index, type(bottom))
                )
        self.ntop = self.params.pop("ntop", 1)  # type: int
        self.in_place = self.params.pop("in_place", False)  # type: bool
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


class Top(object):
    """Top number `n` of the layer `fn`."""

    def __init__(self, fn, n):
        # type: (Function, int) -> None
        self.fn, self.n = fn, n

    def to_proto(self):
        # type: () -> Any
        return to_proto(self)


class NetSpec(object):
    """Tops get the names of the attributes, or the items, that they are assigned to."""

    def __init__(self):
        # type: () -> None
        vars(self)["tops"] = OrderedDict()

    def __getattr__(self, name):
        # type: (str) -> Any
        tops = vars(self).get("tops", {})  # There are none yet while it is being copied.
        if name not in tops:
            raise UnknownTopError(
                "the net has no top {!r}{}".format(name, did_you_mean(name, tops))
            )
        return tops[name]

    def __setattr__(self, name, top):
        # type: (str, Top | Function) -> None
        self.tops[name] = top

    def __delattr__(self, name):
        # type: (str) -> None
        del self.tops[name]

    def __contains__(self, name):
        # type: (str) -> bool
        return name in self.tops

    __getitem__, __setitem__, __delitem__ = __getattr__, __setattr__, __delattr__

    # These three are SSD's, and its model_libs relies on them.

    def keys(self):
        # type: () -> list[str]
        return list(self.tops)

    def vals(self):
        # type: () -> list[Top | Function]
        return list(self.tops.values())

    def update(self, name, params):
        # type: (str, Mapping[str, Any]) -> None
        """Set more fields of the layer that makes a top."""
        top = self[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def to_proto(self):
        # type: () -> Any
        return _write(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops):
    # type: (*Top) -> Any
    """The NetParameter that computes the tops, with names such as Convolution1."""
    return _write(tops, {})


def _write(ends, names):
    # type: (Iterable[Top | Function], dict[Top | Function, str]) -> Any
    net, numbers = caffe_pb2.NetParameter(), Counter()  # type: Any, Counter[str]
    written = {}  # type: dict[Function, Any]

    def name_of(thing, kind):
        # type: (Top | Function, str) -> str
        if thing not in names:
            numbers[kind] += 1
            names[thing] = kind + str(numbers[kind])
        return names[thing]

    for function in _in_order(ends):
        kind = function.type_name
        bottoms = [written[top.fn].top[top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [name_of(top, kind) for top in function.tops]
        name = name_of(function.tops[0] if function.tops else function, kind)
        tops = [] if kind == "Silence" else tops  # RefineDet's scripts leave out its ntop=0.
        written[function] = layer = net.layer.add(name=name, type=kind, bottom=bottoms, top=tops)
        for field, value in function.params.items():
            assign_proto(_holder(layer, kind, field), field, value)
    return net


def _in_order(ends):
    # type: (Iterable[Top | Function]) -> Iterator[Function]
    """Each layer after those that it reads. Without recursion, since nets can be very deep."""
    done = set()  # type: set[Function]
    for end in ends:
        if not isinstance(end, (Top, Function)):
            raise TypeError("a name stands for one top of a layer, not for {!r}".format(end))
        waiting = [end.fn if isinstance(end, Top) else end]
        while waiting:
            missing = [top.fn for top in waiting[-1].inputs if top.fn not in done]
            if missing:
                waiting.append(missing[0])
                continue
            function = waiting.pop()
            if function not in done:
                done.add(function)
                yield function


def param_name_dict():
    # type: () -> dict[str, str]
    """By layer type, the name of its block of settings, without the _param."""
    return {
        field.message_type.name[: -len("Parameter")]: field.name[: -len("_param")]
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.name.endswith("_param")
    }


_BLOCKS = dict(param_name_dict(), Deconvolution="convolution")  # As RefineDet has it.


def _holder(layer, kind, field):
    # type: (Any, str, str) -> Any
    """The type's own block if that has the field, and otherwise the layer."""
    block = getattr(layer, _BLOCKS[kind] + "_param") if kind in _BLOCKS else layer
    return block if field in block.DESCRIPTOR.fields_by_name else layer


def assign_proto(proto, name, val):
    # type: (Any, str, Any) -> None
    """Set a field from a value, a dict or a list. A repeated field also takes a single one."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise AttributeError(
            "{} has no field {!r}{}".format(proto.DESCRIPTOR.name, name, did_you_mean(name, fields))
        )
    field, target = fields[name], getattr(proto, name)
    if hasattr(target, "extend"):  # It is repeated.
        for item in val if isinstance(val, (list, tuple, type(range(0)), np.ndarray)) else [val]:
            if field.message_type:
                _fill(target.add(), item)
            else:
                target.append(_scalar(field, item))
    elif field.message_type:
        _fill(target, val)
    else:
        setattr(proto, name, _scalar(field, val))


def _fill(message, content):
    # type: (Any, Any) -> None
    if hasattr(content, "items"):
        for name, value in content.items():
            assign_proto(message, name, value)
    else:
        message.MergeFrom(content)


def _scalar(field, value):
    # type: (Any, Any) -> Any
    """Today's protobuf is stricter about types than that for which the scripts were written."""
    value = value.item() if isinstance(value, np.generic) else value
    if field.enum_type and isinstance(value, str):
        return field.enum_type.values_by_name[value].number
    if isinstance(value, (int, float)) and value % 1 == 0:
        return bool(value) if field.type == field.TYPE_BOOL else int(value)
    return value


class Layers(object):
    """Any attribute makes layers of that type: from the bottoms, and the fields by name."""

    def __getattr__(self, kind):
        # type: (str) -> Callable[..., Any]
        if kind.startswith("__"):
            raise AttributeError(kind)

        def make(*bottoms, **fields):
            # type: (*Top, **Any) -> Top | Function | tuple[Top, ...]
            function = Function(kind, bottoms, fields)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return make


class Parameters(object):
    """The enums of each layer type, as in `params.Pooling.MAX`."""

    def __getattr__(self, kind):
        # type: (str) -> Any
        return getattr(caffe_pb2, kind + "Parameter")


layers, params = Layers(), Parameters()
