"""Nets written in Python: `caffe.NetSpec`, `caffe.layers` and `caffe.params`."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffelike.errors import did_you_mean
from caffelike.pycaffe.proto import caffe_pb2


class UnknownTopError(AttributeError, KeyError):
    """A top is looked up both as an attribute and as an item."""


class Function:
    """A layer that is not yet named. `params` holds its fields."""

    def __init__(self, type_name: str, inputs: Iterable["Top"], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


@dataclass(eq=False, repr=False)
class Top:
    """Top number `n` of the layer `fn`."""

    fn: Function
    n: int

    def to_proto(self) -> Any:
        return to_proto(self)


class NetSpec:
    """Tops get the names of the attributes, or the items, that they are assigned to."""

    tops: OrderedDict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getattr__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})  # There are none yet while it is being copied.
        if name not in tops:
            raise UnknownTopError(f"the net has no top {name!r}{did_you_mean(name, tops)}")
        return tops[name]

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __delattr__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    __getitem__, __setitem__, __delitem__ = __getattr__, __setattr__, __delattr__

    # These three are SSD's, and its model_libs relies on them.

    def keys(self) -> list[str]:
        return list(self.tops)

    def vals(self) -> list[Top | Function]:
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Set more fields of the layer that makes a top."""
        top = self[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def to_proto(self) -> Any:
        return _write(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top) -> Any:
    """The NetParameter that computes the tops, with names such as Convolution1."""
    return _write(tops, {})


def _write(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> Any:
    net, numbers = caffe_pb2.NetParameter(), Counter[str]()
    written: dict[Function, Any] = {}

    def name_of(thing: Top | Function, kind: str) -> str:
        if thing not in names:
            numbers[kind] += 1
            names[thing] = f"{kind}{numbers[kind]}"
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


def _in_order(ends: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer after those that it reads. Without recursion, since nets can be very deep."""
    done: set[Function] = set()
    for end in ends:
        if not isinstance(end, Top | Function):
            raise TypeError(f"a name stands for one top of a layer, not for {end!r}")
        waiting = [end.fn if isinstance(end, Top) else end]
        while waiting:
            missing = [top.fn for top in waiting[-1].inputs if top.fn not in done]
            if missing:
                waiting.append(missing[0])
            elif (function := waiting.pop()) not in done:
                done.add(function)
                yield function


def param_name_dict() -> dict[str, str]:
    """By layer type, the name of its block of settings, without the _param."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.name.endswith("_param")
    }


_BLOCKS = param_name_dict() | {"Deconvolution": "convolution"}  # As RefineDet has it.


def _holder(layer: Any, kind: str, field: str) -> Any:
    """The type's own block if that has the field, and otherwise the layer."""
    block = getattr(layer, f"{_BLOCKS[kind]}_param") if kind in _BLOCKS else layer
    return block if field in block.DESCRIPTOR.fields_by_name else layer


def assign_proto(proto: Any, name: str, val: Any) -> None:
    """Set a field from a value, a dict or a list. A repeated field also takes a single one."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise AttributeError(
            f"{proto.DESCRIPTOR.name} has no field {name!r}{did_you_mean(name, fields)}"
        )
    field, target = fields[name], getattr(proto, name)
    if field.is_repeated:
        for item in val if isinstance(val, list | tuple | range | np.ndarray) else [val]:
            if field.message_type:
                _fill(target.add(), item)
            else:
                target.append(_scalar(field, item))
    elif field.message_type:
        _fill(target, val)
    else:
        setattr(proto, name, _scalar(field, val))


def _fill(message: Any, content: Any) -> None:
    if isinstance(content, Mapping):
        for name, value in content.items():
            assign_proto(message, name, value)
    else:
        message.MergeFrom(content)


def _scalar(field: Any, value: Any) -> Any:
    """Today's protobuf is stricter about types than that for which the scripts were written."""
    value = value.item() if isinstance(value, np.generic) else value
    if field.enum_type and isinstance(value, str):
        return field.enum_type.values_by_name[value].number
    if isinstance(value, int | float) and value % 1 == 0:
        return bool(value) if field.type == field.TYPE_BOOL else int(value)
    return value


class Layers:
    """Any attribute makes layers of that type: from the bottoms, and the fields by name."""

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind.startswith("__"):
            raise AttributeError(kind)

        def make(*bottoms: Top, **fields: Any) -> Top | Function | tuple[Top, ...]:
            function = Function(kind, bottoms, fields)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return make


class Parameters:
    """The enums of each layer type, as in `params.Pooling.MAX`."""

    def __getattr__(self, kind: str) -> Any:
        return getattr(caffe_pb2, f"{kind}Parameter")


layers, params = Layers(), Parameters()
