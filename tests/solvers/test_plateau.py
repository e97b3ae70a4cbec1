import re

import pytest

from tests.nets import layer

# Its loss is w squared, and w begins at 1.
BOWL = layer(
    "Parameter",
    "w",
    rest="blobs { shape { dim: 1 } data: 1 } parameter_param { shape { dim: 1 } }",
) + layer("Power", "loss", "w", rest="power_param { power: 2 } loss_weight: 1")
SETTINGS = {"lr_policy": "plateau", "plateau_winsize": "2,3", "gamma": 0.5, "max_iter": 9}


def rates(log):
    return list(map(float, re.findall(r"lr = (\S+)", log)))


@pytest.mark.parametrize(("kind", "ending"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_the_rate_is_cut_after_each_window_without_a_lower_loss(project, kind, ending):
    """A rate of 2 triples w, and one of 1 only turns its sign."""
    project.write(BOWL)
    settings = SETTINGS | {"base_lr": 2, "snapshot": 3, "snapshot_format": kind}
    log = project.train(**settings)
    assert rates(log) == [2, 2, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]
    assert "Plateau Status: Iteration 5, step = 2" in log
    resumed = project.train(f"--snapshot=run_iter_3.solverstate{ending}", **settings)
    assert rates(resumed) == rates(log)[3:]


def test_the_rate_stays_while_the_loss_falls(project):
    project.write(BOWL)
    assert rates(project.train(**SETTINGS, base_lr=0.1)) == [0.1] * 9
