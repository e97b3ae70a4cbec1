"""What a deploy net expects of its first input, from wherever that is told."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from caffelike import glog
from caffelike.check.deploy import Deploy
from caffelike.data.layer_preprocessing import find_mean, of_layer
from caffelike.data.preprocessing import Preprocessing, from_entries
from caffelike.errors import InputError, error_context
from caffelike.formats.metadata import read_metadata
from caffelike.formats.recovery import recover_net
from caffelike.formats.schema import TEST, LayerParameter, NetParameter
from caffelike.graph.inputs import is_data
from caffelike.graph.loader import NetDefinition
from caffelike.paths import Paths


def find_preprocessing(
    definition: NetDefinition, deploy: Deploy, weights: Sequence[str] = ()
) -> Preprocessing:
    """The net's data layer or its record comes first, and the last model fills the gaps."""
    paths, source = definition.paths, definition.source
    if not (deploy.net.layer[0].type == "Input" and deploy.net.layer[0].top):
        return Preprocessing()
    name = deploy.net.layer[0].top[0]
    found = Preprocessing()
    if name in deploy.data_layers:
        found = of_layer(deploy.data_layers[name], definition.net.layer, paths)
    if definition.is_model:
        found = _recorded(source, paths).over(found)
    elif not found.is_known:
        found = found.over(_recorded(source, paths))
    # Whoever loads the weights reports what is wrong with them.
    with suppress(InputError), glog.collected_warnings():
        if weights and (model := Paths(paths.mapping).find(weights[-1])) != source:
            trained = _of_model(model, _first_reader(deploy.net, name), paths)
            if found.is_draft:  # The train/val net may have been edited since.
                found = Preprocessing(trained.mean, trained.scale, is_draft=False).over(found)
            found = found.over(trained)
    return found


def _recorded(path: str, paths: Paths) -> Preprocessing:
    with error_context(path):
        found = from_entries(read_metadata(path))
    if isinstance(found.mean, str):
        return replace(found, mean=find_mean(found.mean, paths))
    return found


def _of_model(path: str, reader: LayerParameter | None, paths: Paths) -> Preprocessing:
    """Only if both nets begin alike: a deploy net may have the preprocessing as layers."""
    net, paths = recover_net(path, TEST).net, Paths(paths.mapping).named_by(path)
    for layer in filter(is_data, net.layer):
        theirs = _first_reader(net, layer.top[0])
        if reader and theirs and (theirs.name, theirs.type) == (reader.name, reader.type):
            return _recorded(path, paths).over(of_layer(layer, net.layer, paths))
    return Preprocessing()


def _first_reader(net: NetParameter, blob: str) -> LayerParameter | None:
    return next((layer for layer in net.layer if blob in layer.bottom), None)
