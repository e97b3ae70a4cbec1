"""MTCNN's way: one small net over an image pyramid, and a second over a batch of crops.

With a folder as its argument it takes the trained det1 and det2 from there.
"""

import sys

import caffe
import numpy as np
from caffe import layers as L
from common import filled, show, write


def stage(name, side):
    if sys.argv[1:]:
        stem = f"{sys.argv[1]}/{name}"
        return caffe.Net(stem + ".prototxt", stem + ".caffemodel", caffe.TEST)
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 3, side, side]})
    top = L.PReLU(L.Convolution(n.data, **filled(num_output=5, kernel_size=3)), in_place=True)
    top = L.Pooling(top, kernel_size=2, stride=2)
    head = L.InnerProduct if side > 12 else lambda *a, **k: L.Convolution(*a, kernel_size=5, **k)
    n.boxes = head(top, **filled(num_output=4))
    n.prob1 = L.Softmax(head(top, **filled(num_output=2)))
    return caffe.Net(write("net.prototxt", n.to_proto()), caffe.TEST)


caffe.set_random_seed(6)
proposing, refining = stage("det1", 12), stage("det2", 24)
image = caffe.io.load_image("pictures/colour.png") * 2 - 1
crops = []
for scale in (0.8, 1.3, 0.57, 0.4):
    height, width = (int(np.ceil(length * scale)) for length in image.shape[:2])
    proposing.blobs["data"].reshape(1, 3, width, height)
    scaled = caffe.io.resize_image(image, (height, width))
    proposing.blobs["data"].data[...] = np.swapaxes(scaled, 0, 2)
    outputs = proposing.forward()
    for name in sorted(outputs):
        show(f"{scale} {name}", outputs[name])
    faces = outputs["prob1"][0, 1]
    left, top = (int(2 * at / scale) for at in np.unravel_index(faces.argmax(), faces.shape))
    side = int(12 / scale)
    print("best at", left, top, side)
    crops.append(caffe.io.resize_image(image[top : top + side, left : left + side], (24, 24)))

for count in (4, 1, 3):
    refining.blobs["data"].reshape(count, 3, 24, 24)
    refining.reshape()
    print([blob.data.shape for blob in refining.blobs.values()])
    for name, values in sorted(refining.forward(data=np.swapaxes(crops[:count], 1, 3)).items()):
        show(f"{count} {name}", values)
