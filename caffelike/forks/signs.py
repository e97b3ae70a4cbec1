"""What the signs of several dialects look for in a net."""

from collections.abc import Iterator

from caffelike.formats.recognition import Layers, LayerSpec


def origins(blob: str, net: Layers) -> Iterator[LayerSpec]:
    """The layers that make a blob's values, before they are rearranged and joined."""
    writers = {top: layer for layer in reversed(net) for top in layer.top}
    waiting = [blob]
    while waiting:
        if (layer := writers.pop(waiting.pop(), None)) is None:
            continue
        if layer.type in ("Concat", "Flatten", "Permute", "Reshape"):
            waiting += layer.bottom
        else:
            yield layer


def output_count(layer: LayerSpec) -> int:
    return int(layer.convolution_param.num_output or layer.inner_product_param.num_output)
