"""Random inputs that name places in an image, for which normal draws would test nothing."""

import math

import torch
from torch import Tensor

from caffelike.export.axes import Shapes
from caffelike.export.plan import Plan
from caffelike.forks.proposal import Proposal
from caffelike.forks.rcnn import RegionPooling
from caffelike.forks.segmentation import Upsample
from caffelike.formats.blobs import Shape
from caffelike.graph.model import Value


def placed_inputs(plan: Plan, shapes: Shapes, generator: torch.Generator) -> dict[Value, Tensor]:
    """The regions, image sizes and pooling masks among the inputs. Each is a last bottom."""
    drawn = {}
    for operation in plan.operations:
        if operation.rereads or not operation.bottoms or operation.bottoms[-1] not in plan.inputs:
            continue
        layer, value = operation.step.layer, operation.bottoms[-1]
        first, shape = shapes[operation.bottoms[0]], shapes[value]
        if isinstance(layer, RegionPooling):
            regions = _regions(shape[0], first, layer.param.spatial_scale, generator)
            drawn[value] = regions.reshape(shape)
        elif isinstance(layer, Proposal):
            drawn[value] = torch.ones(shape)
            drawn[value].view(-1)[:2] = torch.tensor(first[2:]) * layer.stride
        elif isinstance(layer, Upsample):
            area = math.prod(shapes[operation.tops[0]][2:])
            drawn[value] = torch.randint(area, shape, generator=generator).float()
    return drawn


def _regions(count: int, features: Shape, scale: float, generator: torch.Generator) -> Tensor:
    images = torch.randint(features[0], (count, 1), generator=generator)
    shares = torch.rand(count, 2, 2, generator=generator).sort(1).values
    corners = shares * torch.tensor(features[:1:-1]) / scale
    return torch.cat([images, corners.flatten(1)], 1)
