"""The messages and enums of BVLC's caffe.proto and the forks', under protoc's names for them."""

from typing import TYPE_CHECKING, Any

from google.protobuf import message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from caffelike.formats import schema

DESCRIPTOR = schema.superset.FindMessageTypeByName("caffe.NetParameter").file

for _name, _descriptor in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = message_factory.GetMessageClass(_descriptor)
    globals()[f"_{_name.upper()}"] = _descriptor

for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = EnumTypeWrapper(_enum)
    globals().update({value.name: value.number for value in _enum.values})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
