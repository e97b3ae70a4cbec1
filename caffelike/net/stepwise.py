"""A pass taken one layer at a time, in both directions, with every blob kept."""

from collections.abc import Mapping

import torch
from torch import Tensor

from caffelike.graph.in_place import Memory
from caffelike.graph.model import Step, Value
from caffelike.net.module import Net, Outputs, weighted_loss


class Stepwise:
    """Slower than a net's own pass, and for looking inside one."""

    def __init__(self, net: Net, inputs: Mapping[str, Tensor]) -> None:
        self.net, self._inputs = net, inputs
        self.tensors: dict[Value, Tensor] = {}
        self.gradients: dict[Value, Tensor] = {}
        self._memory = Memory(net.graph.overwrites)
        # Each step reads copies that are cut off from the steps before.
        self._leaves: dict[Step, list[Tensor]] = {}

    def forward(self, step: Step) -> None:
        self._leaves[step] = leaves = [
            self.tensors[value].detach().requires_grad_(wanted)
            for value, wanted in zip(step.bottoms, step.propagates, strict=True)
        ]
        tops = self.net.run_step(step, list(leaves), self._inputs, self._memory)
        self.tensors.update(zip(step.tops, tops, strict=True))

    def outputs(self) -> Outputs:
        outputs = Outputs(
            (value.name, self._memory.content(value, self.tensors[value]).detach())
            for value in self.net.graph.outputs
        )
        terms = [weighted_loss(v, t.detach()) for v, t in self.tensors.items() if v.loss_weight]
        outputs.loss = sum(terms, self.net.placement.new_zeros(()))
        return outputs

    def backward(self, step: Step) -> None:
        """Adds to the parameters' `grad`, and sets the `gradients` of the bottoms."""
        tops = [value for value in step.tops if self.tensors[value].requires_grad]
        if step.runs_backward and tops:
            torch.autograd.backward(
                [self.tensors[value] for value in tops], list(map(self._arriving, tops))
            )
        for value, leaf in zip(step.bottoms, self._leaves[step], strict=True):
            if leaf.requires_grad:
                self.gradients[value] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    def _arriving(self, value: Value) -> Tensor:
        if value not in self.gradients:
            return torch.full_like(self.tensors[value], value.loss_weight)
        gradient = self.gradients[value]
        return gradient + value.loss_weight if value.loss_weight else gradient
