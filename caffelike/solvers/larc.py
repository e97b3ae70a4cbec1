"""NVCaffe's layer-wise rate control."""

import torch
from torch import Tensor

from caffelike.formats.schema import SolverParameter


def factors(
    solver: SolverParameter,
    weights: list[Tensor],
    gradients: list[Tensor],
    rate: float | Tensor,
    momentum: float,
) -> list[Tensor]:
    """What each blob's rate is multiplied by. Its gradient does not yet hold the decay."""
    sizes, pulls = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    local = torch.where(sizes * pulls > 0, (1 - momentum) * solver.larc_eta * sizes / pulls, 1)
    return list(
        local if solver.larc_policy == "scale" else (local / rate).clamp(max=1).nan_to_num()
    )
