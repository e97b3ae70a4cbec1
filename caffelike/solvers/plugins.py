"""A function of the user's as a filler, or as a learning rate policy."""

import inspect
import random
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import torch

from caffelike.errors import require
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.schema import FillerParameter, SolverParameter
from caffelike.layers.plugin_data import seeded
from caffelike.layers.user_code import user_code
from caffelike.randomness.fillers import FILLERS
from caffelike.randomness.stream import RandomStream
from caffelike.solvers.policies import POLICIES, Policy

Function = TypeVar("Function", bound=Callable[..., Any])
_BUILT_IN_FILLERS, _BUILT_IN_POLICIES = set(FILLERS), set(POLICIES)


def register_filler(name: str) -> Callable[[Function], Function]:
    """Let nets use a function as the filler type `name`. It fills a tensor of zeros in place.

    If it has an argument `filler`, that gets the FillerParameter.
    """
    require(isinstance(name, str), 'give the filler a name, as in @register_filler("Name")')
    require(name not in _BUILT_IN_FILLERS, f"the filler {name!r} is built in")

    def add(function: Function) -> Function:
        takes_filler = "filler" in inspect.signature(function).parameters

        def fill(filler: FillerParameter, shape: Shape, stream: RandomStream) -> Array:
            blob, seed = torch.zeros(shape, dtype=torch.float32), int(deepcopy(stream).raw(1)[0])
            with seeded(seed):
                untouched = _next_draws()
            with seeded(seed), user_code(f"the filler {name!r}"):
                result = function(blob, filler=filler) if takes_filler else function(blob)
                # A filler that draws nothing leaves the later blobs the numbers of its fork.
                if _next_draws() != untouched:
                    stream.raw(1)
            require(
                result is None or result is blob,
                f"the filler {name!r} must fill its tensor in place, and not return another",
            )
            return blob.numpy()

        FILLERS[name] = fill
        return function

    return add


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.rand(), torch.rand(()).item()


def register_lr_policy(name: str) -> Callable[[Function], Function]:
    """Let solvers use a function as the lr_policy `name`.

    It takes the SolverParameter and the iteration, and returns the factor on base_lr.
    """
    require(isinstance(name, str), 'give the policy a name, as in @register_lr_policy("name")')
    require(name not in _BUILT_IN_POLICIES, f"the lr_policy {name!r} is built in")

    def add(function: Function) -> Function:
        def factor(solver: SolverParameter, iteration: int, step: int) -> float:
            with user_code(f"the lr_policy {name!r}"):
                return float(function(solver, iteration))

        # It may read any policy's fields, so none of them is reported as idle.
        fields = {field for policy in POLICIES.values() for field in policy.fields.split()}
        POLICIES[name] = Policy(factor, " ".join(fields))
        return function

    return add
