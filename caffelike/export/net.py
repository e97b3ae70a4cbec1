"""The net that the library gives its users, which can export itself."""

import os
from collections.abc import Mapping
from contextlib import suppress
from tempfile import TemporaryDirectory

import torch

from caffelike import glog
from caffelike.check.preprocessing import of_model, tested_layers
from caffelike.data.preprocessing import Preprocessing, from_entries
from caffelike.errors import InputError
from caffelike.formats import binary
from caffelike.formats.kinds import kind_of
from caffelike.formats.metadata import read_metadata
from caffelike.formats.schema import TEST, copy_of
from caffelike.graph.model import Graph
from caffelike.graph.rules import is_included
from caffelike.net import module
from caffelike.net.edits import Edits
from caffelike.randomness.generators import Randomness
from caffelike.solvers.snapshots import record_of


class Net(module.Net):
    """A Caffe net. Its layers are submodules of `layers`, under their own names."""

    def __init__(
        self, graph: Graph, randomness: Randomness, device: torch.device, model: str | None = None
    ) -> None:
        super().__init__(graph, randomness, device, model)
        # The path and the metadata of the last model that was loaded.
        self._model: tuple[str, Mapping[str, str]] | None = None
        if model is not None:
            self._remember(model)

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Copy in the layers of a model or a saved state_dict whose names match."""
        super().load_weights(path)
        self._remember(os.fspath(path))

    def _remember(self, path: str) -> None:
        if os.path.isfile(path) and binary.is_model(path):
            self._model = os.path.abspath(path), read_metadata(path)

    def _metadata(self) -> Mapping[str, str]:
        """A train net records its data layer, as a snapshot does. Others prefer their model's."""
        own = recorded = fallback = Preprocessing()
        with glog.collected_warnings():
            with suppress(InputError):
                own = record_of([self.graph])
            if not (self.graph.is_train and own.is_known):
                with suppress(InputError):
                    recorded, fallback = self._of_model()
        record = recorded.over(own).over(fallback)
        return record.entries(record.shape or ())

    def _of_model(self) -> tuple[Preprocessing, Preprocessing]:
        """If the model's file has gone or changed since it was loaded, only its record is left."""
        path, entries = self._model or ("", {})
        if not os.path.isfile(path) or read_metadata(path) != entries:
            return from_entries(entries), Preprocessing()
        definition = self.graph.definition
        return of_model(path, tested_layers(definition), definition.paths)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the deploy net as `caffelike export` does: a .prototxt, .caffemodel or .onnx."""
        # onnx takes a while to import.
        from caffelike.export import commands
        from caffelike.export.project import Request
        from caffelike.export.to_onnx.checked import Settings

        definition = Edits(self.graph).definition()
        definition = definition._replace(state=copy_of(definition.state))
        definition.state.phase = TEST
        # A train net's inputs, from `shape`, also stand in for the data layers of TEST.
        layers = [spec for spec in definition.net.layer if is_included(spec, definition.state)]
        feeds = [spec for spec in layers if not spec.bottom and not kind_of(spec).is_input]
        tops = {top for spec in feeds for top in spec.top}
        shapes = {value.name: value.shape for value in self.graph.inputs if value.name in tops}
        with TemporaryDirectory(prefix="caffelike-") as folder:
            self.save_weights(file := os.path.join(folder, "net.caffemodel"))
            files = [file] if self.state_dict() else []
            request = Request(
                paths=definition.paths, shapes=shapes, definition=definition, weights=files
            )
            commands.export(request, os.fspath(path), Settings(), overwrite)
