"""Every layer type exports and ports with Caffe's numbers, at two batch sizes."""

import pytest

from caffelike.formats import prototxt
from caffelike.formats.kinds import KINDS
from caffelike.formats.schema import NetParameter
from caffelike.layers.base import LAYER_TYPES, Layer
from caffelike.layers.sources import Source
from tests.export.cases import BEYOND_CAFFE, FIXED_BATCH, IN_CAFFE
from tests.export.running import (
    TRAINED,
    assert_close,
    our_forward,
    prepare,
    run_onnx,
    run_port,
    succeed,
)
from tests.workspace import CAFFE_PREFIX

NETS = IN_CAFFE | BEYOND_CAFFE
# With real Caffe at hand it is the judge. Otherwise it is our pass, which is held to Caffe.
JUDGED = [
    pytest.param(name, True, marks=pytest.mark.caffe, id=f"{name}-caffe")
    if CAFFE_PREFIX and name in IN_CAFFE
    else pytest.param(name, False, id=name)
    for name in NETS
]


@pytest.mark.parametrize(("name", "by_caffe"), JUDGED)
def test_export_and_port_give_caffes_outputs(project, request, name, by_caffe):
    project.write(NETS[name])
    inputs = prepare()
    succeed(project, "export", "--model", "net.prototxt", "-o", "deploy.prototxt")
    exported = succeed(project, "export", *TRAINED, "-o", "net.onnx")
    succeed(project, "port", *TRAINED, "-o", "port")
    expected = (request.getfixturevalue("real_forward") if by_caffe else our_forward)(inputs)
    request.node.user_properties += [
        ("onnx", assert_close(run_onnx(inputs), expected)),
        ("port", assert_close(run_port(inputs), expected)),
    ]
    assert ("stays fixed" in exported.log) == (name in FIXED_BATCH)
    assert len({tuple(array.shape for array in each.values()) for each in inputs}) == 2 - (
        name in FIXED_BATCH
    )


def test_every_type_of_caffes_own_has_its_forms_and_a_case():
    own = {n: t for n, t in LAYER_TYPES.items() if t.__module__.count(".") == 2}
    data = {name for name, kind in own.items() if issubclass(kind, Source)}
    judges = {name for name in own if KINDS[name].is_loss} | {"Accuracy"}
    at_inference = own.keys() - data - judges - {"Split", "Silence", "HDF5Output", "Python"}
    assert all(own[name].onnx for name in at_inference)
    assert all(own[name].lower is not Layer.lower for name in at_inference | judges)
    unported = {name for name in data if own[name].ported is Source.ported}
    assert unported - {"Python"} == {"MemoryData", "WindowData"}
    nets = [prototxt.parse(text, NetParameter, name) for name, text in NETS.items()]
    assert at_inference <= {layer.type for net in nets for layer in net.layer}
