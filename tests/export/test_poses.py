import pytest

import caffelike
from tests.export.running import succeed
from tests.export.training import PORT, log_error
from tests.layers.forks.poses import POSE_NET, write_poses
from tests.parity.outcome import comparable_lines


@pytest.mark.slow
def test_a_port_of_posenet_trains_on_float_labels(project, run_training):
    project.write(POSE_NET)
    write_poses()
    caffelike.load_net("net.prototxt", "TRAIN", seed=1).save_weights("start.weights")
    log = project.train("-weights=start.weights")
    succeed(project, *PORT, "--weights=start.weights")
    assert log_error(comparable_lines(run_training()), comparable_lines(log)) <= 1e-4
