"""The record of each type agrees with the classes that run it."""

import subprocess
import sys

import pytest
from torch import nn

import caffelike
from caffelike.formats.kinds import KINDS
from caffelike.layers.base import LAYER_TYPES, VARIANTS, Layer
from caffelike.layers.sources import Source


def test_every_type_has_a_record():
    assert KINDS.keys() == LAYER_TYPES.keys()


@pytest.mark.parametrize("name", KINDS)
def test_a_record_fits_its_classes(name):
    kind, own = KINDS[name], LAYER_TYPES[name]
    assert kind.has_weights == (own.declare is not Layer.declare)
    for each in [own, *(variant for _, variant in VARIANTS.get(name, []))]:
        assert kind.is_data == issubclass(each, Source)
        assert kind.transforms == ("transform_param" in each.blocks)
        assert not kind.block or kind.block in each.blocks


def test_the_forks_are_declared_without_heavy_imports():
    code = "import sys, caffelike.formats.kinds as k; print(*k.KINDS, *sys.modules)"
    names = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "MultiBoxLoss" in names
    assert not names & {"torch", "numpy", "cv2", "google.protobuf"}


def test_a_plugin_inherits_the_record_of_the_type_that_it_replaces():
    caffelike.register_layer("MultiBoxLoss")(nn.MSELoss)
    kind = KINDS["MultiBoxLoss"]
    assert (kind.is_plugin, kind.is_loss, kind.predictions) == (True, True, 3)


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.is_loss])
@pytest.mark.parametrize("weight", [0, 1])
def test_diff_knows_the_default_weight_of_every_loss(project, name, weight):
    layer = f'name: "loss" type: "{name}" bottom: "a" bottom: "b" top: "loss"'
    for file, more in ("a", ""), ("b", f"loss_weight: {weight}"):
        (project.folder / f"{file}.prototxt").write_text(f"layer {{ {layer} {more} }}")
    assert project.command("diff", "a.prototxt", "b.prototxt").code == 1 - weight
