"""Timing each layer's forward and backward pass, with the lines of `caffe time`."""

import time
from collections.abc import Callable

import numpy as np
import torch

from caffelike.glog import say
from caffelike.net import debug
from caffelike.net.interpreter import Stepwise
from caffelike.net.module import Net


def log_timings(net: Net, iterations: int, progress: Callable[[int], None]) -> None:
    steps = net.graph.steps
    inputs = {value.name: net.placement.new_zeros(value.shape) for value in net.graph.inputs}

    def clock() -> float:
        if net.placement.is_cuda:
            torch.cuda.synchronize(net.placement.device)
        return 1000 * time.perf_counter()

    say("caffe.cpp:360", "Performing Forward")
    first = debug.run(net, inputs, backward=True) if net.graph.debug_info else net.run(inputs)
    say("caffe.cpp:365", f"Initial loss: {first.loss.item():g}")
    say("caffe.cpp:366", "Performing Backward")
    if first.loss.requires_grad:
        first.loss.backward(torch.ones_like(first.loss))  # With a gradient, as a step has it.
    net.verify()
    say("caffe.cpp:374", "*** Benchmark begins ***")
    say("caffe.cpp:375", f"Testing for {iterations} iterations.")
    forward, backward = np.zeros((2, len(steps)))
    marks: list[float] = []
    start = clock()
    for iteration in range(1, iterations + 1):
        net.zero_grad()
        marks[:] = [clock()]
        walk = Stepwise(net.graph, inputs, lambda step, tops: marks.append(clock()))
        walk.run(steps)
        for step in reversed(steps):
            walk.backward(step)
            marks.append(clock())
        forward += np.diff(marks)[: len(steps)] / iterations
        backward += np.diff(marks)[len(steps) :][::-1] / iterations
        took = marks[-1] - marks[0]
        say("caffe.cpp:403", f"Iteration: {iteration} forward-backward time: {took:g} ms.")
        progress(iteration)
    total = clock() - start
    say("caffe.cpp:406", "Average time per layer: ")
    for step, there, back in zip(steps, forward, backward, strict=True):
        say("caffe.cpp:409", f"{step.name:>10}", f"forward: {there:g} ms.", separator="\t")
        say("caffe.cpp:412", f"{step.name:>10}", f"backward: {back:g} ms.", separator="\t")
    say("caffe.cpp:417", f"Average Forward pass: {forward.sum():g} ms.")
    say("caffe.cpp:419", f"Average Backward pass: {backward.sum():g} ms.")
    say("caffe.cpp:421", f"Average Forward-Backward: {total / iterations:g} ms.")
    say("caffe.cpp:423", f"Total Time: {total:g} ms.")
    say("caffe.cpp:424", "*** Benchmark ends ***")
