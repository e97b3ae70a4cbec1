"""Exporting a net that is in memory, by the same way as one in files."""

import os
from tempfile import TemporaryDirectory

from caffelike.errors import InputError
from caffelike.export import commands
from caffelike.export.project import Request
from caffelike.export.to_onnx.checked import Settings
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import TEST, copy_of
from caffelike.graph.rules import is_included
from caffelike.net.edits import Edits
from caffelike.net.module import Net


def export_net(net: Net, path: str, overwrite: bool) -> None:
    definition = Edits(net.graph).definition()
    definition = definition._replace(state=copy_of(definition.state))
    definition.state.phase = TEST
    # A train net's inputs, from `shape`, also stand in for the data layers of TEST.
    layers = [spec for spec in definition.net.layer if is_included(spec, definition.state)]
    tops = {
        name
        for spec in layers
        if not spec.bottom and not kind_of(spec).is_input
        for name in spec.top
    }
    shapes = {value.name: value.shape for value in net.graph.inputs if value.name in tops}
    request = Request(paths=definition.paths, shapes=shapes, definition=definition)
    name = path.lower()
    if name.endswith((".prototxt", ".pbtxt")):
        commands.export_prototxt(request, path, overwrite)
        return
    if not name.endswith((".onnx", *commands.WEIGHTS_ENDINGS)):
        raise InputError(f"{path} must end in {commands.ENDINGS}")
    with TemporaryDirectory(prefix="caffelike-") as folder:
        net.save_weights(file := os.path.join(folder, "net.caffemodel"))
        model = commands.Weights([file] if [*net.state_dict()] else [])
        if name.endswith(".onnx"):
            commands.export_onnx(request, model, path, Settings(), overwrite)
        else:
            commands.export_caffemodel(request, model, path, overwrite)
