import pytest
from google.protobuf import message_factory, text_format

from caffelike.formats import schema
from caffelike.pycaffe.net_spec import NetSpec, layers, params
from caffelike.pycaffe.proto import caffe_pb2
from tests.ssd.pictures import LABEL_MAP


def test_a_label_map_and_a_record_have_the_forks_numbers():
    assert text_format.Merge(LABEL_MAP, caffe_pb2.LabelMap()).item[2].name == "green"
    record = caffe_pb2.AnnotatedDatum(datum={"label": 7}, type=caffe_pb2.AnnotatedDatum.BBOX)
    record.annotation_group.add(group_label=3).annotation.add(bbox={"difficult": True})
    assert record.SerializeToString().hex(" ") == "0a 02 28 07 10 00 1a 08 08 03 12 04 12 02 30 01"


def test_net_spec_writes_the_forks_layers():
    net = NetSpec()
    net.data, net.label = layers.AnnotatedData(ntop=2, batch_sampler=[{"max_trials": 1}])
    net.norm = layers.Normalize(net.data, across_spatial=False)
    net.loss = layers.MultiBoxLoss(net.norm, code_type=params.PriorBox.CENTER_SIZE)
    net.update("loss", {"mining_type": params.MultiBoxLoss.HARD_EXAMPLE})
    assert net.keys() == ["data", "label", "norm", "loss"]
    text = " ".join(str(net.to_proto()).split())
    assert "annotated_data_param { batch_sampler { max_trials: 1 } }" in text
    assert "norm_param { across_spatial: false }" in text
    assert "multibox_loss_param { code_type: CENTER_SIZE mining_type: HARD_EXAMPLE }" in text


def test_net_spec_takes_refinedets_shorthands():
    data = layers.Input()
    assert (
        layers.Deconvolution(data, num_output=3).to_proto().layer[1].convolution_param.num_output
        == 3
    )
    assert not layers.Silence(data).to_proto().layer[1].top


@pytest.mark.parametrize("kind", ["BatchNorm", "Pooling", "Data", "Dropout", "SoftmaxWithLoss"])
def test_bvlcs_layers_stay_in_bvlcs_schema(kind):
    bvlc = message_factory.GetMessageClass(schema.pool.FindMessageTypeByName("caffe.NetParameter"))
    net = getattr(layers, kind)(transform_param={"mirror": True}, loss_weight=1).to_proto()
    assert text_format.Parse(str(net), bvlc()).SerializeToString() == net.SerializeToString()
