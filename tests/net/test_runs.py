"""Runs of layers between those that need Python are replayed, for each shape that comes back."""

import pytest
import torch

import caffelike
from caffelike import pycaffe as caffe
from caffelike.solvers import runner
from tests.nets import conv, dense, dummy, in_place, layer, pool

pytestmark = pytest.mark.cuda
SHARED = 'param { name: "w" } param { name: "b" }'


class Sizes(caffe.Layer):
    """`param_str` is how many sizes take turns."""

    def setup(self, bottom, top):
        self.passes = 0

    def reshape(self, bottom, top):
        top[0].reshape(2, 3, 4 + self.passes % int(self.param_str), 4)

    def forward(self, bottom, top):
        self.passes += 1
        top[0].data.flat = [(at * self.passes) % 7 - 3 for at in range(top[0].count)]


class Halving(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff / 2


def python(kind, name, bottom="", text=""):
    block = f'python_param {{ module: "{__name__}" layer: "{kind}" param_str: "{text}" }}'
    return layer("Python", name, bottom, rest=block)


def net_with(sizes):
    return (
        python("Sizes", "x", text=sizes)
        + conv("a", "x", 3, "kernel_size: 1", SHARED)
        + in_place("BatchNorm", "a")
        + in_place("Dropout", "a")
        + python("Halving", "half", "a")
        + dummy("target", (2, 5))
        + conv("b", "half", 3, "kernel_size: 1", SHARED)
        + layer("Eltwise", "sum", "a b")
        + pool("pooled", "sum", "pool: MAX global_pooling: true")
        + dense("y", "pooled")
        + layer("EuclideanLoss", "loss", "y target")
    )


def assert_trains_as_eagerly(iter_size=1):
    found = []
    for cuda_graph in False, True:
        fields = {"iter_size": iter_size, "random_seed": 1, "momentum": 0.9}
        solver = caffelike.load_solver(
            "solver.prototxt", fields, device="cuda", cuda_graph=cuda_graph
        )
        found.append([[solver.step() for _ in range(12)], solver.net.state_dict()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize(("sizes", "graphs"), [(1, 4), (2, 8), (100, 0)])
def test_shapes_that_come_back_get_graphs(project, graph_replays, sizes, graphs, iter_size):
    project.write(net_with(sizes), 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed"')
    assert_trains_as_eagerly(iter_size)
    assert len(set(graph_replays)) == graphs
    # The check replays a graph too, so only further replays show that it was kept.
    assert all(graph_replays.count(graph) > 2 for graph in graph_replays)


def test_graphs_stay_within_the_memory(project, graph_replays, monkeypatch):
    monkeypatch.setattr(runner, "memory_of", lambda device: 1000)
    project.write(net_with(1), 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed"')
    assert_trains_as_eagerly()
    assert not graph_replays
