"""Logs made up for tests, in the forms that Caffe and its forks write."""

import numpy as np

from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter, SolverParameter
from tests import nets

NET = (
    nets.data() + nets.conv("conv", "data") + nets.in_place("ReLU", "conv") + nets.classify("conv")
)
SOLVER = 'base_lr: 0.01\ndisplay: 20\nmax_iter: 1000\nlr_policy: "fixed"\nmomentum: 0.9\n'


def echo(text, message_class=NetParameter):
    return prototxt.render(prototxt.parse(text, message_class, "test"))


def solver(**fields):
    settings = prototxt.parse(SOLVER, SolverParameter, "test")
    settings.MergeFrom(SolverParameter(**fields))
    return prototxt.render(settings)


def line(text, stamp="0102 10:00:00.000000", level="I"):
    return f"{level}{stamp}  4242 solver.cpp:218] {text}\n"


def lines(*texts, **options):
    return "".join(line(text, **options) for text in texts)


def display(iteration, loss, rate=0.01, output=None, **options):
    output = loss if output is None else output
    return lines(
        f"Iteration {iteration} (5 iter/s, 4s/20 iters), loss = {loss}",
        f"    Train net output #0: loss = {output} (* 1 = {output} loss)",
        f"Iteration {iteration}, lr = {rate}",
        **options,
    )


def a_test(iteration, net=0, **outputs):
    listed = enumerate(outputs.items())
    values = (
        f"    Test net output #{number}: {name} = {value}" for number, (name, value) in listed
    )
    return lines(f"Iteration {iteration}, Testing net (#{net})", *values)


def echoes(solver=SOLVER, train_net="", test_net=""):
    """The texts must be as Caffe prints them, a field on each line."""
    text = line("Initializing solver from parameters: ") + solver
    for net, announcement in (train_net, "training net"), (test_net, "test net (#0)"):
        if net:
            text += lines(f"Creating {announcement} from x", "Initializing net from parameters: ")
            text += net
    return text + line("Solving net")


def training(seed, every=20, end=1000, speed=1.0, noise=0.1, start=0):
    """A loss that falls from 2.5 towards 0.5, with noise."""
    random = np.random.RandomState(seed).normal(0, noise, end + 1)
    losses = (0.5 + 2 / (1 + speed * np.arange(end + 1) / 30)) * np.exp(random)
    return "".join(display(at, f"{losses[at]:g}") for at in range(start, end + 1, every))
