"""Single layers that came with MobileNet, ShuffleNet, SENet, YOLOv2 and center loss."""

from dataclasses import replace

from caffelike.formats.kinds import CONVOLUTION, LOSS, PLAIN, declare

declare(PLAIN, "Axpy ReLU6 Reorg ShuffleChannel")
declare(CONVOLUTION, "ConvolutionDepthwise DepthwiseConvolution")
declare(replace(LOSS, has_weights=True), "CenterLoss")
