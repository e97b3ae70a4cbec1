"""The record of each type agrees with the classes that run it."""

import pytest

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
        assert kind.is_loss == each.is_loss
        assert kind.is_data == issubclass(each, Source)
        assert kind.transforms == ("transform_param" in each.blocks)
        assert not kind.block or kind.block in each.blocks
