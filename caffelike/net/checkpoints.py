"""State dicts that PyTorch saved, read without running the code that a pickle can hold."""

import pickle
import struct
import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from caffelike.errors import InputError, require
from caffelike.formats import binary
from caffelike.formats.blobs import Stored, StoredLayer
from caffelike.graph.model import Graph

# Where training scripts put the state_dict, beside the optimizer's and the epoch.
_ENTRIES = ("model", "state_dict", "model_state_dict", "model_state", "net")
# Plain data that such scripts also store: their arguments, and NumPy's numbers.
_PLAIN: list[Any] = [
    *(Namespace, np.dtype, np.ndarray, np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]),
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"},
]
_DAMAGED = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, struct.error)
# As DataParallel and torch.compile leave them.
_WRAPPERS = ("_orig_mod.", "module.", "_orig_mod.")


def read_state_dict(path: str) -> dict[str, Tensor]:
    state = _load(path)
    if isinstance(state, Mapping):
        state = next((state[key] for key in _ENTRIES if isinstance(state.get(key), Mapping)), state)
    require(
        isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values())),
        "this is not a state_dict, or it holds objects whose loading would run code; "
        "use torch.save(net.state_dict(), path)",
    )
    state = {str(key): tensor for key, tensor in state.items()}
    for prefix in _WRAPPERS:
        if all(key.startswith(prefix) and key.count(".") > 1 for key in state):
            state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return state


def _load(path: str) -> Any:
    try:
        if binary.format_of(path) == "safetensors":
            return safetensors.torch.load_file(path)
        # A file object, since torch would go by the name's ending.
        with (
            open(path, "rb") as file,
            torch.serialization.safe_globals(_PLAIN),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, "cpu", weights_only=True)
    except safetensors.SafetensorError as error:
        raise InputError(f"this .safetensors cannot be read ({error})") from None
    except _DAMAGED:
        return None


def is_ports(state: Mapping[str, Tensor]) -> bool:
    """A `Net` has its modules under `layers`, and a file of arrays numbers its blobs."""
    return not any(
        (key.startswith("layers.") and key.count(".") > 1) or key.rpartition(".")[2].isdecimal()
        for key in state
    )


def to_layers(state: Mapping[str, Tensor], graph: Graph) -> list[StoredLayer]:
    """A `Net`'s state_dict as a model of `graph`."""
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        module, _, name = key.removeprefix("layers.").partition(".")
        modules.setdefault(module, {})[name] = tensor
    layers = []
    for step in graph.steps:
        if (held := modules.pop(step.key, None)) is not None:
            names = [blob.name for blob in step.layer.declared]
            require(
                held.keys() == {*names},
                f"layer {step.name!r} has the tensors {[*held]}, but needs {names}; "
                "for a module of your own, use load_state_dict",
            )
            blobs = []
            for blob in step.layer.declared:
                tensor = held[blob.name].detach().float()
                # PERMISSIVE sharing gives a layer a tensor in another layer's shape.
                shape = blob.shape if tensor.shape == step.parameter(blob).shape else tensor.shape
                blobs.append(Stored(tuple(shape), tensor.reshape(-1).numpy()))
            layers.append(StoredLayer(step.name, blobs))
    return layers + [StoredLayer(module, []) for module in modules]
