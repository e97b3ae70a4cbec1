"""The lines that Caffe logs while it sets a net up."""

import math

from caffelike.formats import prototxt
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TRAIN, LayerParameter, NetParameter, NetState
from caffelike.glog import say
from caffelike.graph.model import Graph, Step
from caffelike.layers.base import Layer

_BYTES_PER_VALUE = 4


def describe_state(state: NetState) -> str:
    return f" in phase {'TRAIN' if state.phase == TRAIN else 'TEST'}"


def echo(net: NetParameter) -> None:
    say("net.cpp:51", "Initializing net from parameters: ", prototxt.render(net))


def creating(spec: LayerParameter) -> None:
    say("layer_factory.hpp:77", f"Creating layer {spec.name}")


def wiring(layer: Layer) -> None:
    spec = layer.spec
    say("net.cpp:84", f"Creating Layer {spec.name}")
    for bottom in spec.bottom:
        say("net.cpp:406", f"{spec.name} <- {bottom}")
    for index, top in enumerate(spec.top or ["(automatic)"] * kind_of(spec).is_loss):
        if spec.bottom[index : index + 1] == [top]:
            say("net.cpp:367", f"{spec.name} -> {top} (in-place)")
        else:
            say("net.cpp:380", f"{spec.name} -> {top}")


def set_up(step: Step, values_so_far: int) -> None:
    say("net.cpp:122", f"Setting up {step.name}")
    for top in step.tops:
        dims = "".join(f"{length} " for length in top.shape)
        say("net.cpp:129", f"Top shape: {dims}({math.prod(top.shape)})")
        if top.loss_weight:
            say("net.cpp:132", f"    with loss weight {top.loss_weight:g}")
    say("net.cpp:137", f"Memory required for data: {values_so_far * _BYTES_PER_VALUE}")


def summary(graph: Graph) -> None:
    for step in reversed(graph.steps):
        if step.runs_backward:
            say("net.cpp:198", f"{step.name} needs backward computation.")
        else:
            say("net.cpp:200", f"{step.name} does not need backward computation.")
    for output in graph.outputs:
        say("net.cpp:242", f"This network produces output {output.name}")
    say("net.cpp:255", "Network initialization done.")
