"""CTC and the forks' LSTMs. Sequences of labels are rows that are filled up with the blank."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.recurrent import lstm_step


def without_blanks(rows: Tensor, blank: int) -> Tensor:
    """The blanks move to the end of each row."""
    return rows.gather(1, (rows == blank).byte().argsort(dim=1, stable=True))


def warp_ctc_loss(scores: Tensor, labels: Tensor, steps: int, blank: int = 0) -> Tensor:
    """Of (time, items, classes). The value is the items' mean, but the gradient their sum's.

    Labels that do not fit into the steps count for nothing.
    """
    items = scores.shape[1]
    targets = without_blanks(labels.detach().reshape(items, -1).long(), blank)
    lengths = (targets != blank).sum(1).tolist()
    logs = scores[:steps].flatten(2).log_softmax(2)
    times: Any = [steps] * items
    total = F.ctc_loss(logs, targets, times, lengths, blank, "sum", zero_infinity=True)  # type: ignore[arg-type]
    return with_gradient_of(total / items, total)


def sequence_accuracy(scores: Tensor, labels: Tensor, blank: int = 0) -> Tensor:
    """The share of (items, time, classes) whose best path, without repeats, spells the labels."""
    path = scores.flatten(2).argmax(2)
    path = path.masked_fill(path == F.pad(path, (1, -1), value=blank), blank)
    wanted = labels.reshape(len(path), -1).long()
    found, wanted = (
        without_blanks(F.pad(rows, (0, other.shape[1]), value=blank), blank)
        for rows, other in ((path, wanted), (wanted, path))
    )
    return (found == wanted).all(1).to(scores.dtype).mean()


class Continuation(nn.Module):
    """An LSTM's `cont` for whole sequences: 0 at the first step, and then 1."""

    cont: Tensor

    def __init__(self, steps: int, streams: int) -> None:
        super().__init__()
        cont = F.pad(torch.ones(steps - 1, streams), (0, 0, 1, 0))
        self.register_buffer("cont", cont, persistent=False)

    def forward(self) -> Tensor:
        return self.cont.clone()


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float) -> Tensor:
        ctx.limit = limit
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.clamp(-ctx.limit, ctx.limit), None


class ClippedLSTM(nn.Module):
    """Over whole sequences of (time, streams, features). `clip` limits the gates' gradients."""

    def __init__(self, input_size: int, hidden_size: int, clip: float = 0) -> None:
        super().__init__()
        self.clip = clip
        self.weight = nn.Parameter(torch.zeros(4 * hidden_size, input_size))
        self.hidden_weight = nn.Parameter(torch.zeros(4 * hidden_size, hidden_size))
        self.bias = nn.Parameter(torch.zeros(4 * hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        cell = hidden = x.new_zeros(x.shape[1], self.hidden_weight.shape[1])
        cont, outputs = x.new_ones(x.shape[1]), []
        for inputs in F.linear(x.flatten(2), self.weight, self.bias).unbind():
            gates = inputs.addmm(hidden, self.hidden_weight.T)
            cell, hidden = lstm_step(cell, self.limit(gates), cont)
            outputs.append(hidden)
        return torch.stack(outputs)

    def limit(self, gates: Tensor) -> Tensor:
        limited: Tensor = ClipGradient.apply(gates, self.clip) if self.clip > 0 else gates
        return limited


class StreamLSTM(ClippedLSTM):
    """junhyukoh's, over (time x streams, features). With `cont`, which is 0 where a sequence
    starts, the state goes on from call to call.
    """

    def __init__(self, input_size: int, hidden_size: int, streams: int, clip: float = 0) -> None:
        super().__init__(input_size, hidden_size, clip)
        self.streams = streams
        # For training and for evaluation, which read different streams.
        self.carried: dict[bool, list[Tensor]] = {}

    def forward(self, x: Tensor, cont: Tensor | None = None, *unread: Tensor) -> Tensor:
        inputs = F.linear(x.reshape(-1, self.streams, self.weight.shape[1]), self.weight, self.bias)
        zeros = [x.new_zeros(self.streams, self.hidden_weight.shape[1])] * 2
        state = zeros if cont is None else self.carried.get(self.training) or zeros
        cell, hidden = (part.to(x) for part in state)
        goes_on = torch.ones_like(inputs[:, 0]) if cont is None else cont
        goes_on = F.pad((goes_on.flatten() != 0).to(x), (0, self.streams), value=1)
        weight, outputs = self.hidden_weight.detach(), []
        for step, gates in enumerate(inputs.unbind()):
            # The fork moves on through `cont` by one value a step, however many streams there are.
            kept = goes_on[step : step + self.streams]
            gates = gates.addmm(hidden * kept[:, None], weight.T)
            # The hidden weight's gradient ignores `cont`, and at first has only one stream's share.
            seen = hidden.detach() if step else F.pad(hidden[:1], (0, 0, 0, self.streams - 1))
            gates = gates.addmm(seen, (self.hidden_weight - weight).T)
            cell, hidden = lstm_step(cell, self.limit(gates), kept)
            outputs.append(hidden)
        if cont is not None and not torch.compiler.is_exporting():
            self.carried = {**self.carried, self.training: [cell.detach(), hidden.detach()]}
        return torch.cat(outputs)
