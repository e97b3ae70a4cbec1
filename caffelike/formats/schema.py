"""Message classes, from the descriptor set compiled out of proto/.

The pool is private, so that real pycaffe can be imported into the same process.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

pool = descriptor_pool.DescriptorPool()
_compiled = files("caffelike.formats").joinpath("schema.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    pool.AddSerializedFile(_file.SerializeToString())


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


BlobProto: Any = _message("caffe.BlobProto")
Datum: Any = _message("caffe.Datum")
FillerParameter: Any = _message("caffe.FillerParameter")
ImageDataParameter: Any = _message("caffe.ImageDataParameter")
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
RunState: Any = _message("caffelike.RunState")
StoredState: Any = _message("caffelike.StoredState")

PHASES = {value.name: value.number for value in pool.FindEnumTypeByName("caffe.Phase").values}
TRAIN, TEST = PHASES["TRAIN"], PHASES["TEST"]


def copy_of(message: Any) -> Any:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate
