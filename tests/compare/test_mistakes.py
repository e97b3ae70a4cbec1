import pytest

from tests.compare import mistakes, originals, planting

WAYS = [
    (planting.forward, mistakes.FORWARD, originals.NETS),
    (planting.state, mistakes.STATE, ["lenet", "resnet"]),
    (planting.training, mistakes.TRAINING, originals.SOLVERS),
]


@pytest.mark.parametrize(("way", "name"), [(way, name) for way, _, names in WAYS for name in names])
def test_a_right_port_passes(tmp_path, way, name):
    assert way(tmp_path, name).differences == []


@pytest.mark.parametrize(
    ("way", "name", "old", "new", "layer", "cause"),
    [
        pytest.param(way, *row, id=f"{row[0]}-{row[3]}-{row[4]}")
        for way, rows, _ in WAYS
        for row in rows
    ],
)
def test_a_mistake_is_named(tmp_path, way, name, old, new, layer, cause):
    differences = way(tmp_path, name, old, new).differences
    assert differences[0].layer == layer
    # A mistake in a block is in every layer that the block makes.
    assert {found.cause for found in differences} == {cause}
    assert all(found.checked for found in differences)
