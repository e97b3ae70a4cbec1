"""Classify an image: by hand with a Transformer, and with a Classifier."""

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from common import filled, show, write

caffe.set_mode_cpu()
caffe.set_random_seed(1)
n = caffe.NetSpec()
n.data = L.Input(shape={"dim": [3, 3, 15, 15]})
n.conv1 = L.Convolution(n.data, **filled(num_output=6, kernel_size=3))
n.relu1 = L.ReLU(n.conv1, in_place=True)
n.pool1 = L.Pooling(n.relu1, pool=P.Pooling.MAX, kernel_size=3, stride=2)
n.norm1 = L.LRN(n.pool1, local_size=3, alpha=0.01)
n.drop = L.Dropout(n.norm1, in_place=True)
n.fc = L.InnerProduct(n.drop, **filled(num_output=7))
n.prob = L.Softmax(n.fc)
caffe.Net(write("deploy.prototxt", n.to_proto()), caffe.TEST).save("model.caffemodel")

net = caffe.Net("deploy.prototxt", "model.caffemodel", caffe.TEST)
print(net.inputs, net.outputs, list(net._layer_names), [layer.type for layer in net.layers])
print(list(net.top_names.items()), list(net.bottom_names.items()))
print(list(net._blob_names), list(net._inputs), list(net._outputs), list(net._top_ids(2)))
for name, blob in net.blobs.items():
    print(name, tuple(blob.shape), blob.num, blob.channels, blob.height, blob.width, blob.count)

stored = caffe.proto.caffe_pb2.BlobProto()
with open("data/large.binaryproto", "rb") as file:
    stored.ParseFromString(file.read())
mean = caffe.io.blobproto_to_array(stored)[0].mean(1).mean(1)
show("mean", mean)

transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
transformer.set_transpose("data", (2, 0, 1))
transformer.set_mean("data", mean)
transformer.set_raw_scale("data", 255)
transformer.set_input_scale("data", 0.02)
transformer.set_channel_swap("data", (2, 1, 0))
image = caffe.io.load_image("pictures/colour.png")
net.blobs["data"].reshape(1, 3, 15, 15)
net.blobs["data"].data[...] = transformer.preprocess("data", image)
scores = net.forward()["prob"][0]
print("best", scores.argsort()[::-1].tolist())
for name, blob in net.blobs.items():
    show(name, blob.data)
show("back to a picture", transformer.deprocess("data", net.blobs["data"].data[0]))

net.blobs["data"].reshape(2, 3, 15, 15)
net.reshape()
print(net.blobs["prob"].data.shape)
items = np.random.RandomState(0).randn(5, 3, 15, 15)
for name, values in sorted(net.forward_all(blobs=["pool1"], data=items).items()):
    show(f"all {name}", values)

settings = {"mean": mean, "raw_scale": 255, "input_scale": 0.02, "channel_swap": (2, 1, 0)}
classifier = caffe.Classifier("deploy.prototxt", "model.caffemodel", (20, 22), **settings)
images = [image, caffe.io.load_image("pictures/grey.png")]
show("centre", classifier.predict(images, oversample=False))
try:
    tenfold = classifier.predict(images)
except TypeError:  # Caffe 1.0 divides by / there, which Python 3 makes a float.
    crops = caffe.io.oversample([caffe.io.resize_image(i, (20, 22)) for i in images], (15, 15))
    inputs = np.array([classifier.transformer.preprocess("data", crop) for crop in crops])
    tenfold = classifier.forward_all(data=inputs)["prob"].reshape(2, 10, -1).mean(1)
show("ten crops", tenfold)
