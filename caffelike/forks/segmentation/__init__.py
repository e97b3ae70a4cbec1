"""DeepLab, SegNet and ENet."""

from dataclasses import replace

from caffelike import hooks
from caffelike.formats.kinds import IMAGE_DATA, METRIC, PLAIN, SINK, declare

hooks.LAYER_MODULES.append(f"{__name__}.data_layers")
declare(PLAIN, "Interp Upsample")
declare(METRIC, "SegAccuracy")
declare(SINK, "MatWrite")
declare(replace(IMAGE_DATA, source="image pairs", fork_blocks=("transform_param",)), "ImageSegData")
declare(replace(IMAGE_DATA, source="image pairs", block="dense_image_data_param"), "DenseImageData")
hooks.STORED_BLOCKS["Interp"] = "interp_param", [143]
hooks.STORED_BLOCKS["Upsample"] = "upsample_param", [137, 147]
