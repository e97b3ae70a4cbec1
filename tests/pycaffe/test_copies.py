"""Copies of nets that hold the user's own layers."""

import pytest
import torch

import caffelike
from caffelike.pycaffe import Layer
from tests.copies import assert_copies_go_on_alike, passes
from tests.nets import given, layer


class Noisy(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x) + torch.rand(2)


class Counting(Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(2)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.blobs[0].data[...] += 1
        top[0].data[...] = bottom[0].data + self.blobs[0].data


@pytest.mark.parametrize(
    ("kind", "block"), [("Noisy", ""), ("Python", f'module: "{__name__}" layer: "Counting"')]
)
def test_a_copy_goes_on_alike(project, kind, block):
    caffelike.register_layer(Noisy)
    project.write(given(x=(1, 2)) + layer(kind, "y", "x", rest=f"python_param {{ {block} }}"))
    passes(net := caffelike.load_net("net.prototxt", seed=1))
    assert_copies_go_on_alike(net)
