"""The batch normalisation of SegNet, PSPNet, NVCaffe and Intel's Caffe."""

from caffelike import hooks
from caffelike.formats.kinds import LEARNED, declare

hooks.LAYER_MODULES += [f"{__name__}.layers"]
declare(LEARNED, "BN")
