"""Write nets with NetSpec, and edit one as a message."""

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.coord_map import coord_map_from_to, crop
from caffe.proto import caffe_pb2
from common import show, write
from google.protobuf import text_format


def spell(net):
    """As bytes, since protobuf's versions print floats differently."""
    for layer in net.layer:
        print(layer.name, list(layer.bottom), list(layer.top), layer.SerializeToString().hex())


def block(bottom, width, **settings):
    rates = [{"lr_mult": 1, "decay_mult": 1}, {"lr_mult": 2, "decay_mult": 0}]
    conv = L.Convolution(bottom, num_output=width, param=rates, **settings)
    return L.ReLU(L.Scale(L.BatchNorm(conv, in_place=True), bias_term=True), in_place=True)


n = caffe.NetSpec()
n.data, n.label = L.DummyData(shape=[{"dim": [1, 3, 20, 20]}, {"dim": [1, 1, 20, 20]}], ntop=2)
n.first = block(n.data, 4, kernel_size=3, pad=8, weight_filler={"type": "msra"})
n["pool/1"] = L.Pooling(n.first, pool=P.Pooling.MAX, kernel_size=2, stride=2)
branch = block(n["pool/1"], 4, kernel_size=3, pad=2, dilation=2)
n.sum = L.Eltwise(n["pool/1"], branch, operation=P.Eltwise.SUM, coeff=[1, -0.5])
n.left, n.right = L.Slice(n.sum, ntop=2, slice_point=1, name="cut")
n.quiet = L.Silence(n.left, n.right, ntop=0, include={"phase": caffe.TEST})
n.up = L.Deconvolution(n.sum, convolution_param={"num_output": 2, "kernel_size": 4, "stride": 2})
n.score = crop(n.up, n.data)
n.loss = L.SoftmaxWithLoss(
    n.score, n.label, loss_param={"ignore_label": 255}, loss_weight=2, propagate_down=[True, False]
)
spell(n.to_proto())
spell(caffe.to_proto(n.left, branch))
spell(n.first.to_proto())
print(list(n.tops), n.up.fn.type_name, n.up.fn.params, n.right.n)
for ends in [(n.up, n.data), (n.data, n.sum), (branch, n.first)]:
    axis, scale, shift = coord_map_from_to(*ends)
    show(f"map {axis}", [scale, shift])

message = caffe_pb2.NetParameter()
text_format.Merge(str(n.to_proto()), message)
message.force_backward = True
added = message.layer.add(name="extra", type="Pooling", bottom=["pool/1"], top=["extra"])
added.pooling_param.pool = caffe_pb2.PoolingParameter.AVE
added.pooling_param.global_pooling = True
added.include.add().stage.append("more")
print(caffe_pb2.Phase.Name(caffe_pb2.TEST), P.Pooling.PoolMethod.keys(), caffe.TRAIN)
write("net.prototxt", text_format.MessageToString(message))
for net in caffe.Net("net.prototxt", 0), caffe.Net("net.prototxt", caffe.TEST, stages=["more"]):
    print(net.outputs, [(name, blob.data.shape) for name, blob in net.blobs.items()])
    print([(name, len(blobs)) for name, blobs in net.params.items()], list(net.layer_dict))
