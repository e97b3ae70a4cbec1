"""Deep copies and pickles of a net, compared with the original."""

import copy
import io

import torch


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def loaded(content):
    return torch.load(io.BytesIO(content), weights_only=False)


def passes(net, count=4):
    inputs = {value.name: torch.ones(value.shape) for value in net.graph.inputs}
    with torch.no_grad():
        return [dict(net.inspect(inputs, [net.graph.steps[0].tops[0].name])) for _ in range(count)]


def assert_copies_go_on_alike(net):
    copies = [copy.deepcopy(net), loaded(saved(net))]
    copies.append(loaded(saved(copy.deepcopy(copies[1]))))
    expected = passes(net)
    for duplicate in copies:
        torch.testing.assert_close(passes(duplicate), expected, rtol=0, atol=0, equal_nan=True)
