"""Rewrite the files of data layers between passes, and show which contents arrive."""

import shutil

import caffe
import h5py
import numpy as np
from caffe import layers as L
from common import write


def net_of(tops):
    n = caffe.NetSpec()
    n.data, n.label = tops
    return caffe.Net(write("net.prototxt", n.to_proto()), caffe.TRAIN)


def rows(path, first, count):
    with h5py.File(path, "w") as file:
        file["data"] = file["label"] = np.arange(first, first + count, dtype="f4")


def picture(value):
    with open("picture.pgm", "wb") as file:
        file.write(b"P5 4 4 255 " + bytes([value]) * 16)


for names in ("a.h5", "a.h5 a.h5", "a.h5 b.h5"):
    rows("a.h5", 0, 4), rows("b.h5", 50, 2)
    net = net_of(L.HDF5Data(source=write("list.txt", names), batch_size=2, ntop=2))
    write("list.txt", "absent.h5")
    for step, count in enumerate([4, 4, 1, 5, 3, 2, 6, 4, 1, 2], start=1):
        rows("a.h5", 100 * step, count), rows("b.h5", 100 * step + 50, 7 - count)
        print(names, net.forward()["data"].tolist())

picture(1)
windows = write("windows.txt", "# 0 picture.pgm 3 4 4 2  1 1.0 0 0 3 3  0 0.0 0 0 3 3")
settings = {"batch_size": 1, "cache_images": True, "transform_param": {"crop_size": 2}}
net = net_of(L.WindowData(source=windows, ntop=2, **settings))
picture(2)
print("cached", [net.forward()["data"].max().item() for _ in range(8)])


def database(name):
    shutil.rmtree("db", ignore_errors=True)
    shutil.copytree(f"data/{name}", "db")
    shutil.copy(f"data/{name}.binaryproto", "mean.binaryproto")
    mean = {"mean_file": "mean.binaryproto"}
    return net_of(L.Data(source="db", backend=1, batch_size=2, transform_param=mean, ntop=2))


for net in [database("colour"), database("colour_test")]:
    print("made anew", [round(net.forward()["data"].item(0)) for _ in range(12)])
