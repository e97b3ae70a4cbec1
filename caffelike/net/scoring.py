"""The mean of a net's outputs over batches, and the lines of `caffe test`."""

from collections.abc import Callable

import torch
from torch import Tensor

from caffelike import hooks
from caffelike.errors import require
from caffelike.formats.schema import SolverParameter
from caffelike.glog import say
from caffelike.net import debug
from caffelike.net.interpreter import Outputs
from caffelike.net.module import Net


class Tally:
    """An output whose layer type has a test summary is gathered instead, and then summarised."""

    def __init__(self, net: Net, solver: SolverParameter) -> None:
        self._net, self._batches, self._solver = net, 0, solver
        self._summaries = {
            step.tops[0].name: summary
            for step in net.graph.steps
            if (summary := hooks.TEST_SUMMARIES.get(step.spec.type))
            if step.tops[0] in net.graph.outputs
        }
        self._gathered: dict[str, list[Tensor]] = {}
        self._sums: dict[str, Tensor] = {}
        self._loss = net.placement.new_zeros(())

    def add(self, outputs: Outputs) -> None:
        sums = self._sums
        self._batches += 1
        self._loss += outputs.loss
        for name, tensor in outputs.items():
            if name in self._summaries:
                self._gathered.setdefault(name, []).append(tensor.float().cpu())
                continue
            require(
                name not in sums or sums[name].shape == tensor.shape,
                f"{self._net.graph.source}: output {name!r} changes its shape between test batches",
            )
            sums[name] = (
                sums[name] + tensor if name in sums else tensor.to(torch.float32, copy=True)
            )

    def means(self) -> Outputs:
        self._net.verify()
        means = Outputs({name: total / self._batches for name, total in self._sums.items()})
        for name, batches in self._gathered.items():
            means[name] = self._loss.new_tensor(self._summaries[name](batches, self._solver))
        means.loss = self._loss / self._batches
        return means


def with_weight(value: float, weight: float) -> str:
    return f"{value:g} (* {weight:g} = {weight * value:g} loss)" if weight else f"{value:g}"


@torch.no_grad()
def log_scores(net: Net, iterations: int, progress: Callable[[int], None]) -> None:
    say("caffe.cpp:290", f"Running for {iterations} iterations.")
    tally = Tally(net, SolverParameter())
    for batch in range(iterations):
        outputs = debug.run(net, {}) if net.graph.debug_info else net.run({})
        net.verify()
        tally.add(outputs)
        for name, tensor in outputs.items():
            for value in tensor.flatten().tolist():
                say("caffe.cpp:313", f"Batch {batch}, {name} = {value:g}")
        progress(batch + 1)
    means = tally.means()
    say("caffe.cpp:318", f"Loss: {means.loss.item():g}")
    for output in net.graph.outputs:
        for value in means[output.name].flatten().tolist():
            say("caffe.cpp:330", f"{output.name} = {with_weight(value, output.loss_weight)}")
