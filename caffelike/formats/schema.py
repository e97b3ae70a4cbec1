"""Message classes, from the descriptor set compiled out of proto/.

`pool` holds BVLC's schema. The classes here are those of `superset`, which adds the forks' fields
under numbers that BVLC Caffe skips. Both pools are private, so that real pycaffe can be imported
into the same process.
"""

import copyreg
import re
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# See proto/forks.proto.
FIRST_FORK_FIELD, FIRST_TUNING_FIELD = 60000, 61000


def _merge(ours: Any, theirs: Any) -> None:
    """Add messages or enums to a list of them, each to its namesake if it has one."""
    by_name = {item.name: item for item in ours}
    for item in theirs:
        if item.name not in by_name:
            ours.append(item)
        elif hasattr(item, "value"):
            by_name[item.name].value.extend(item.value)
        else:
            by_name[item.name].field.extend(item.field)
            _merge(by_name[item.name].enum_type, item.enum_type)


def _pools() -> tuple[Any, Any]:
    compiled = files("caffelike.formats").joinpath("schema.binpb").read_bytes()
    caffe, caffelike, *forks = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    plain, extended = descriptor_pool.DescriptorPool(), descriptor_pool.DescriptorPool()
    plain.AddSerializedFile(caffe.SerializeToString())
    for fork in forks:
        for message in fork.message_type:
            for field in message.field:
                if field.type_name:
                    field.type_name = re.sub(r"^[.a-z_]+\.", ".caffe.", field.type_name)
        _merge(caffe.message_type, fork.message_type)
        _merge(caffe.enum_type, fork.enum_type)
    for file in (caffe, caffelike):
        extended.AddSerializedFile(file.SerializeToString())
    return plain, extended


pool, superset = _pools()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(superset.FindMessageTypeByName(name))


def _unpickle(name: str, content: bytes) -> Any:
    return _message(name).FromString(content)


def _reduce(message: Any) -> tuple[Any, ...]:
    return _unpickle, (message.DESCRIPTOR.full_name, message.SerializePartialToString())


def _make_picklable(descriptors: Iterable[Any]) -> None:
    """Pickle looks for a message's class in a generated module, which a private pool lacks."""
    for descriptor in descriptors:
        copyreg.pickle(message_factory.GetMessageClass(descriptor), _reduce)
        _make_picklable(descriptor.nested_types)


for _name in ("caffe.NetParameter", "caffelike.RunState"):
    _make_picklable(superset.FindFileContainingSymbol(_name).message_types_by_name.values())

AnnotatedDatum: Any = _message("caffe.AnnotatedDatum")
BlobProto: Any = _message("caffe.BlobProto")
Datum: Any = _message("caffe.Datum")
FillerParameter: Any = _message("caffe.FillerParameter")
ImageDataParameter: Any = _message("caffe.ImageDataParameter")
LabelMap: Any = _message("caffe.LabelMap")
LayerParameter: Any = _message("caffe.LayerParameter")
NetParameter: Any = _message("caffe.NetParameter")
NetState: Any = _message("caffe.NetState")
NetStateRule: Any = _message("caffe.NetStateRule")
ParamSpec: Any = _message("caffe.ParamSpec")
SolverParameter: Any = _message("caffe.SolverParameter")
SolverState: Any = _message("caffe.SolverState")
TransformationParameter: Any = _message("caffe.TransformationParameter")
V0LayerParameter: Any = _message("caffe.V0LayerParameter")
V1LayerParameter: Any = _message("caffe.V1LayerParameter")
WindowDataParameter: Any = _message("caffe.WindowDataParameter")

LayerState: Any = _message("caffelike.LayerState")
PackedBlob: Any = _message("caffelike.PackedBlob")
RandomState: Any = _message("caffelike.RandomState")
RunIdentity: Any = _message("caffelike.RunIdentity")
RunState: Any = _message("caffelike.RunState")
StoredState: Any = _message("caffelike.StoredState")

PHASES = {value.name: value.number for value in pool.FindEnumTypeByName("caffe.Phase").values}
TRAIN, TEST = PHASES["TRAIN"], PHASES["TEST"]


def copy_of(message: Any) -> Any:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate
