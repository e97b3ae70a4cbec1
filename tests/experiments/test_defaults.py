import pytest

from caffelike.experiments.zoo.defaults import _test_batch


@pytest.mark.parametrize(
    ("images", "batch"), [(10_000, 100), (211, 1), (26_032, 16), (10_007, 72), (49_999, 100)]
)
def test_the_test_batch_repeats_the_fewest_images_and_is_not_tiny(images, batch):
    assert _test_batch(images, 100) == batch
