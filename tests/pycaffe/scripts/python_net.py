"""Write a net with a Python data layer, inner layers and loss, and a solver for it."""

import caffe
from caffe import layers as L
from common import filled, write, write_solver


def python(layer, *bottoms, **fields):
    return L.Python(*bottoms, module="user_layers", layer=layer, **fields)


n = caffe.NetSpec()
n.data, n.label, n.weights = python("Rings", param_str=str({"batch": 4, "seed": 5}), ntop=3)
n.watch = python("Watch", n.label, ntop=0)
n.first = python("Gain", n.data)
n.fc = L.InnerProduct(n.first, **filled(num_output=4))
n.squash = python("Squash", n.fc, in_place=True)
n.jitter = python("Jitter", n.squash, in_place=True, include={"phase": caffe.TRAIN})
n.gain = python("Gain", n.jitter, param=[{"name": "gain", "lr_mult": 2}])
n.soft = python("Squash", n.gain)
n.drop = L.Dropout(n.soft, in_place=True, dropout_ratio=0.2)
n.again = python("Gain", n.drop, param=[{"name": "gain", "lr_mult": 2}])
n.score = L.InnerProduct(n.again, **filled(num_output=3))
n.loss = python("WeightedSquares", n.score, n.label, n.weights, loss_weight=2, param={"lr_mult": 0})
n.entropy = L.SoftmaxWithLoss(n.score, n.label)
settings = "momentum: 0.9 iter_size: 2 max_iter: 4 display: 1 test_iter: 2 test_interval: 2"
write_solver(write("net.prototxt", n.to_proto()), settings)
