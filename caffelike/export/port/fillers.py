"""A filler as a call."""

from caffelike.export.port.syntax import Source, call
from caffelike.formats.schema import FillerParameter


def filler_call(filler: FillerParameter, target: str) -> str:
    tensor = Source(target)
    match filler.type:
        case "constant" if filler.value in (0, 1):
            return call("nn.init.ones_" if filler.value else "nn.init.zeros_", tensor)
        case "constant":
            return call("nn.init.constant_", tensor, filler.value)
        case "uniform":
            return call("nn.init.uniform_", tensor, filler.min, filler.max)
        case "gaussian" if filler.sparse < 0:
            return call("nn.init.normal_", tensor, mean=(filler.mean, 0), std=(filler.std, 1))
        case "gaussian":
            return call("sparse_normal_", tensor, filler.mean, filler.std, filler.sparse)
        case "xavier" | "msra":
            mode = filler.VarianceNorm.Name(filler.variance_norm)
            return call(f"{filler.type}_", tensor, mode=(mode, "FAN_IN"))
    return call(
        {"bilinear": "bilinear_", "positive_unitball": "positive_unitball_"}[filler.type], tensor
    )
