"""Refusing a run that cannot fit, before the system kills it without a word."""

import math
import os

import torch

from caffelike.errors import MachineError
from caffelike.graph.model import Graph, Step

_BYTES_PER_VALUE = 4
ADVICE = (
    "a smaller batch_size with a larger iter_size gives the same updates in less, "
    "unless the net has BatchNorm"
)


def require_room(graph: Graph, copies: int, device: torch.device) -> None:
    """`copies` is how often each weight is held: itself, its gradient and its history."""
    needs = _least_values(graph, copies)
    needed, present = sum(needs.values()) * _BYTES_PER_VALUE, memory_of(device)
    if needed > present:
        step = max(needs, key=needs.__getitem__)
        raise MachineError(
            f"{step.place}: out of memory: the net needs at least {needed / 1e9:.1f} GB, this "
            f"layer the most, and {device} has {present / 1e9:.1f} GB; {ADVICE}"
        )


def _least_values(graph: Graph, copies: int) -> dict[Step, int]:
    """By layer: its weights, and the tops that must last until the backward pass."""
    kept = set()
    for step in filter(lambda step: step.runs_backward and graph.is_train, graph.steps):
        kept |= {v.buffer for index, v in enumerate(step.bottoms) if step.layer.reads.bottom(index)}
    needs = dict.fromkeys(graph.steps, 0)
    tops = [(step, top) for step in graph.steps for top in step.tops]
    kept |= {max(tops, key=lambda pair: math.prod(pair[1].shape))[1].buffer} if tops else set()
    for step, top in tops:
        if top.buffer in kept:
            kept.remove(top.buffer)
            needs[step] += math.prod(top.shape)
    for owner in (parameter.uses[0] for parameter in graph.parameters):
        needs[owner.step] += copies * math.prod(owner.blob.shape)
    return needs


def memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf
