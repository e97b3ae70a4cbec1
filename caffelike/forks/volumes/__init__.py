"""C3D, for video."""

from dataclasses import replace

from caffelike import hooks
from caffelike.formats.kinds import CONVOLUTION, PLAIN, declare

hooks.LAYER_MODULES += [f"{__name__}.layers"]
declare(PLAIN, "Pooling3D")
declare(replace(CONVOLUTION, block="convolution3d_param"), "Convolution3D Deconvolution3D")
