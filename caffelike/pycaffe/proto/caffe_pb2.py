"""The messages and enums of BVLC's caffe.proto and the forks', under protoc's names for them."""

from __future__ import absolute_import, division

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from ..support import SCHEMA, message_class

DESCRIPTOR = SCHEMA

for _name, _descriptor in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = message_class(_descriptor)
    globals()["_" + _name.upper()] = _descriptor

for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = EnumTypeWrapper(_enum)
    globals().update({value.name: value.number for value in _enum.values})

MYPY = False
if MYPY:
    from typing import Any

    def __getattr__(name):
        # type: (str) -> Any
        pass
