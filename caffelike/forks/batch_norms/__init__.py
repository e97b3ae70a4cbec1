"""The batch normalisation of SegNet, PSPNet, NVCaffe and Intel's Caffe."""

from caffelike.formats.kinds import LEARNED, declare

declare(LEARNED, "BN")
