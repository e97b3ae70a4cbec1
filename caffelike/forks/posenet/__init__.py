"""PoseNet, which regresses a camera's position and orientation."""

from caffelike.forks.signs import origins, output_count
from caffelike.formats.recognition import Layers, LayerSpec, declare_dialect


def _posenet(layer: LayerSpec, net: Layers) -> str | None:
    if layer.type != "Data" or len(layer.top) != 2:
        return None
    for reader in (other for other in net if layer.top[1] in other.bottom):
        param = reader.slice_param
        axis = param.slice_dim if param.HasField("slice_dim") else param.axis
        if reader.type == "Slice" and axis == 1 and len(reader.top) > 1:
            return f"has labels that {reader.name!r} slices into columns"
        if reader.type == "EuclideanLoss":
            sides = (side for blob in reader.bottom for side in origins(blob, net))
            if (count := max(map(output_count, sides), default=0)) > 1:
                return f"has labels that {reader.name!r} compares with {count} values each"
    return None


declare_dialect("posenet", "alexgkendall/caffe-posenet", _posenet)
