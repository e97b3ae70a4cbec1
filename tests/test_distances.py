"""The two measures of how far apart tensors are."""

from math import inf, nan

import numpy as np
import pytest
import torch

from caffelike.distances import norm_error, value_error


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("array", [torch.tensor, np.array])
@pytest.mark.parametrize(
    ("found", "expected", "by_value", "by_norm"),
    [
        ([3.0, -3.0], [3.0, -4.0], 1 / 4, 1 / 5),
        ([3e30, -3e30], [3e30, -4e30], 1 / 4, 1 / 5),
        ([3.0, -3.0, nan, inf], [3.0, -4.0, nan, inf], 1 / 4, 1 / 5),
        ([nan], [1.0], inf, inf),
        ([1.0], [nan], inf, inf),
        ([-inf], [inf], inf, inf),
        ([1.0], [1.0, 1.0], inf, inf),
        ([1.0], [0.0], inf, inf),
        ([0.0], [0.0], 0, 0),
        ([], [], 0, 0),
    ],
)
def test_errors(array, found, expected, by_value, by_norm):
    assert value_error(array(found), array(expected)) == pytest.approx(by_value)
    assert norm_error(array(found), array(expected)) == pytest.approx(by_norm)
