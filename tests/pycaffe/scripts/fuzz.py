"""Seeded sequences of calls. The arguments are the first seed, and the number of sequences."""

import sys

import caffe
import numpy as np
from caffe import layers as L
from common import filled, show, show_net, write, write_solver


class Doubling(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff


def define(*, has_python, has_loss):
    n = caffe.NetSpec()
    n.x, n.target = L.Input(shape=[{"dim": [3, 2, 6, 6]}, {"dim": [3, 4]}], ntop=2)
    # Before BatchNorm, the gradient of a bias would be mostly rounding.
    n.a = L.Convolution(n.x, **filled(num_output=4, kernel_size=3, pad=1, bias_term=False))
    n.relu = L.ReLU(n.a, in_place=True)
    n.pooled = L.Pooling(n.a, kernel_size=2, stride=2)
    n.norm = L.BatchNorm(n.pooled, use_global_stats=False)
    n.scaled = L.Scale(n.norm, bias_term=True)
    n.middle = (
        L.Python(n.scaled, module="__main__", layer="Doubling") if has_python else L.TanH(n.scaled)
    )
    n.b = L.InnerProduct(n.middle, **filled(num_output=6))
    n.drop = L.Dropout(n.b, in_place=True)
    n.y = L.InnerProduct(n.b, **filled(num_output=4))
    if has_loss:
        n.loss = L.EuclideanLoss(n.y, n.target, loss_weight=0.1)
    return write("net.prototxt", n.to_proto())


def fuzz(seed):
    random = np.random.RandomState(seed)
    has_loss = seed % 4 != 3
    path = define(has_python=seed % 2 == 1, has_loss=has_loss)
    solver = caffe.get_solver(write_solver(path, "momentum: 0.5"))
    net, held = solver.net if has_loss else caffe.Net(path, caffe.TEST), []

    def feed():
        for name in "x", "target":
            net.blobs[name].data[...] = random.normal(size=list(net.blobs[name].shape))

    def pick(*, to_write):
        """Only data of which neither side's backward pass keeps a copy is written."""
        if random.rand() < 0.3:
            blob = net.params[random.choice(["a", "scaled", "b", "y"])][0]
            return getattr(blob, random.choice(["data", "diff"]))
        name = random.choice(["x", "a", "pooled", "norm", "scaled", "middle", "b", "y"])
        has_data = not to_write or name in ("a", "middle", "b")
        return getattr(net.blobs[name], random.choice(["data", "diff"]) if has_data else "diff")

    feed()
    net.forward()
    actions = [
        "step",
        "forward",
        "both",
        "both",
        "backward",
        "part",
        "resize",
        "read",
        "read",
        "write",
        "hold",
        "let-go",
    ]
    for number, action in enumerate(random.choice(actions, 25)):
        title = f"{seed}.{number} {action}"
        for _ in range(random.choice([1, 4]) if action in ("step", "forward", "both") else 0):
            feed()
            solver.step(1) if action == "step" and has_loss else net.forward()
            if action == "both":
                net.backward()
            show(title, net.blobs["loss" if has_loss else "y"].data)
        if action == "backward":
            net.backward()
        elif action == "part":
            net.forward(**{random.choice(["start", "end"]): random.choice(["pooled", "b"])})
        elif action == "resize":  # Pooling gives the same size for both, and no blob grows.
            net.blobs["x"].reshape(3, 2, int(random.choice([5, 6])), 6)
            net.forward()
        elif action == "read":
            show(title, pick(to_write=False))
        elif action == "write":
            pick(to_write=True)[...] *= 0.5
        elif action == "hold":
            held.append(pick(to_write=False))
        elif action == "let-go":
            held.clear()
        for index in range(len(held)):
            show(f"{title} held", held[index])
    show_net(seed, net)


first, count = map(int, sys.argv[1:]) if sys.argv[1:] else (0, 4)
for each in range(first, first + count):
    fuzz(each)
