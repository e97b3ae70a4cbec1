"""C3D, for video."""

from dataclasses import replace

from caffelike.formats.kinds import CONVOLUTION, PLAIN, declare

declare(PLAIN, "Pooling3D")
declare(replace(CONVOLUTION, block="convolution3d_param"), "Convolution3D Deconvolution3D")
