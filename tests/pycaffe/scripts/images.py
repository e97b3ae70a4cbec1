"""caffe.io: reading and resizing images, and the converters."""

import caffe.io
import caffe.proto.caffe_pb2
import numpy as np
from caffe.proto.caffe_pb2 import Datum
from common import show

for name in ("colour", "grey", "clear"):
    for color in (True, False):
        show(f"{name} {color}", caffe.io.load_image(f"pictures/{name}.png", color))

random = np.random.RandomState(0)
for channels in (1, 3, 2, 5):
    image = random.uniform(-40, 200, (13, 18, channels)).astype(np.float32)
    for size in [(13, 18), (29, 31), (5, 7), (20, 4), (1, 2)]:
        for order in range(6):
            show(f"{channels} {size} {order}", caffe.io.resize_image(image, size, order))
    pixels = random.randint(256, size=(9, 8, channels)).astype(np.uint8)
    show("bytes", caffe.io.resize_image(pixels, (12, 6)))
show("constant", caffe.io.resize_image(np.full((4, 5, 3), 7.0), (6, 3)))
show("plain", caffe.io.resize(random.rand(9, 8), (4, 11)))
show("crops", caffe.io.oversample(random.rand(2, 9, 12, 3), (4, 5)))

for array in (random.rand(2, 3, 4), random.randint(256, size=(3, 2, 2)).astype(np.uint8)):
    datum = caffe.io.array_to_datum(array, 4)
    print(datum.SerializeToString().hex())
    show("datum", caffe.io.datum_to_array(datum))
show("old NumPy", np.fromstring(datum.data, dtype=np.uint8).astype(np.float))
print(isinstance(datum, Datum), [np.float32(0.5)], np.int(3.5))

blob = caffe.io.array_to_blobproto(random.rand(2, 3), random.rand(2, 3))
print(blob.SerializeToString().hex())
show("diff", caffe.io.blobproto_to_array(blob, return_diff=True))
packed = caffe.io.arraylist_to_blobprotovector_str([random.rand(3), random.rand(1, 2, 2)])
for array in caffe.io.blobprotovector_str_to_arraylist(packed):
    show("vector", array)
