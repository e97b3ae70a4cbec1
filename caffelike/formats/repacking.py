"""A model's names and blobs in another format, without its net."""

from collections.abc import Iterable

from caffelike.errors import error_context, require
from caffelike.formats import binary, hdf5, named
from caffelike.formats.schema import LayerParameter
from caffelike.formats.wire import Chunk


def repack(source: str, path: str) -> Iterable[Chunk]:
    """In the format that `path` ends in."""
    model = binary.read_model(source)
    with error_context(source):
        layers = [(layer.name, named.arrays_of(layer)) for layer in model if layer.blobs]
        require(layers, "it holds no weights")
        if path.lower().endswith(named.ENDINGS):
            return named.chunks(layers, path)
        if path.lower().endswith(".h5"):
            hdf5.check_layer_names([name for name, _ in layers])
            return [hdf5.model_bytes({name: [(x, None) for x in held] for name, held in layers})]
        stored: list[tuple[LayerParameter, list[binary.BlobArrays]]] = []
        for name, held in layers:
            problem = f"layer {name!r} shares a blob with another; give its net as --model"
            require(all(array is not None for array in held), problem)
            stored.append((LayerParameter(name=name), [(x, None) for x in held if x is not None]))
        return binary.model_chunks("", stored)
