"""The corpus's nets that use the forks' layers, with seeded weights."""

import torch

import caffelike
from tests.corpus import CORPUS

NETS = {
    "mobilenet-ssd": "chuanqi305__MobileNet-SSD/voc/MobileNetSSD_deploy.prototxt",
    "vgg-ssd": "moderato__caffe/jobs/VGGNet/GTSDB/SSD_510x300_100_40_6_True/deploy.prototxt",
    "se-resnet": "hujie-frank__SENet/models/SE-ResNet-50.prototxt",
    "xception": "soeaver__caffe-model/cls/inception/deploy_xception-dw.prototxt",
    "faster-rcnn": "soeaver__caffe-model/det/faster_rcnn/models/pascal_voc/resnet18/"
    "deploy_faster_voc_resnet18-priv-merge.prototxt",
    "nvcaffe": "NVIDIA__caffe/models/resnet50/train_val_fp16.prototxt",
}
NETS = {name: CORPUS / "nets" / path for name, path in NETS.items()}


@torch.no_grad()
def seeded(name):
    """With weights that keep the signal's size, whatever the net's own fillers say."""
    net, random = caffelike.load_net(NETS[name], seed=0), torch.Generator().manual_seed(0)
    for step in net.graph.steps:
        for blob, tensor in zip(step.layer.declared, step.blobs(), strict=True):
            if tensor.ndim > 1:
                tensor.normal_(0, (1.5 / tensor[0].numel()) ** 0.5, generator=random)
            elif blob.name == "bias":
                tensor.normal_(0, 0.3, generator=random)
            elif blob.statistic and blob.name != "mean_sum":
                tensor.fill_(1)
    inputs = {value.name: torch.randn(value.shape, generator=random) for value in net.graph.inputs}
    return net.requires_grad_(False), inputs
