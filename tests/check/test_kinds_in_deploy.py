"""A fork's layers and plug-ins end a deploy net as Caffe's do."""

import pytest
from torch import nn

import caffelike
from caffelike.check.preprocessing import find_deploy
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import NetState
from caffelike.graph.loader import read_net
from caffelike.paths import Paths
from tests.nets import dense

ENDS = [name for name, kind in KINDS.items() if kind.ends_net and name != "Silence"]


def deploy(project, end):
    project.write(
        'layer { name: "feed" type: "OddData" top: "data" top: "label" }'
        + dense("scores", "data")
        + f'layer {{ name: "end" type: "{end}" bottom: "scores" bottom: "label" top: "end" }}'
    )
    definition = read_net("net.prototxt", NetState(phase="TEST"), Paths())
    return find_deploy(definition, {"data": (1, 3, 4, 4)}, [], [])


@pytest.mark.parametrize("end", [*ENDS, "OddLoss", "OddAccuracy"])
def test_what_takes_a_prediction_is_cut_off(project, end):
    found, _ = deploy(project, end)
    assert found.outputs == ["prob" if end == "SoftmaxWithLoss" else "scores"]


@pytest.mark.parametrize("end", ["OwnAccuracy", "OwnLoss"])
def test_a_plugin_is_cut_off_by_its_name(project, end):
    caffelike.register_layer(end)(type(end, (nn.Module,), {}))
    assert deploy(project, end)[0].outputs == ["scores"]
