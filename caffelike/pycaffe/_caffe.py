"""The names of pycaffe's compiled module, which some scripts reach into."""

from caffelike.formats.schema import TEST as TEST
from caffelike.formats.schema import TRAIN as TRAIN
from caffelike.layers.arrays import ArrayBlob as Blob  # noqa: F401
from caffelike.layers.arrays import BlobVec  # noqa: F401
from caffelike.pycaffe.layer import Layer as Layer
from caffelike.pycaffe.nccl import NCCL as NCCL
from caffelike.pycaffe.net import Net as Net
from caffelike.pycaffe.process import *  # noqa: F403
from caffelike.pycaffe.solver import *  # noqa: F403

BoolVec = DtypeVec = IntVec = LayerVec = NetVec = RawBlobVec = StringVec = list
