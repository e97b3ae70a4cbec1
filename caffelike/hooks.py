"""Where code that the core does not import, such as a fork's, joins in a run.

Kinds, layer types, dialects and learning rate policies have their registries beside their code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from caffelike.formats.schema import (
        LayerParameter,
        NetParameter,
        SolverParameter,
        TransformationParameter,
    )
    from caffelike.graph.model import Graph
    from caffelike.layers.base import Layer
    from caffelike.layers.readers import Data

    # From the solver, a group's weights and gradients, its rate and the momentum.
    GradientScaling = Callable[
        [SolverParameter, list[Tensor], list[Tensor], float | Tensor, float], list[Tensor]
    ]

# Modules that register layer types. They import torch, so they wait for the first lookup.
LAYER_MODULES: list[str] = []
# By type: whether a layer could still be of several forks, given the dialects of its net.
UNDECIDED_TYPES: dict[str, Callable[[LayerParameter, Mapping[str, str]], bool]] = {}
# Each warns where the layers of one phase, with these dialects, could be of several forks.
DIALECT_WARNINGS: list[Callable[[Sequence[LayerParameter], Mapping[str, str]], Iterable[str]]] = []
# By type: the dialect that it has in a `layers` block, if only one fork had it in that format.
V1_DIALECTS: dict[str, str] = {}
# By type: its block, and the numbers under which the forks' models store that block. Only forks
# that number its inner fields as proto/ does are listed.
STORED_BLOCKS: dict[str, tuple[str, list[int]]] = {}
# By the name of a type or field: why it is not supported.
UNSUPPORTED: dict[str, str] = {}
# Each rewrites, in a layer of the net, a fork's field as the field that the layer's class reads.
FIELD_TRANSLATIONS: list[Callable[[LayerParameter, NetParameter], None]] = []

# Each gives those of its fork's fields that a deploy net's preprocessing does not need.
TRAINING_ONLY_FIELDS: list[Callable[[TransformationParameter], Iterable[str]]] = []
# Each gives the layers that take the place of its fork's losses, among these, in a deploy net.
DEPLOYED_HEADS: list[Callable[[Sequence[LayerParameter]], Iterable[LayerParameter]]] = []

# Both get --path-map. The first makes the user's layer, in our Python or an old one.
MAKE_PYTHON_LAYER: list[Callable[[LayerParameter, dict[str, str]], object]] = []
BEFORE_PYTHON_LAYER: list[Callable[[dict[str, str]], None]] = []
AFTER_DATABASE_OPENS: list[Callable[[Data], None]] = []
AFTER_NET_IS_BUILT: list[Callable[[Sequence[Layer]], None]] = []

# Each gives the errors in a solver's fields.
SOLVER_CHECKS: list[Callable[[SolverParameter], Iterable[str]]] = []
# Each raises InputError for a test net that does not suit its solver.
TEST_NET_CHECKS: list[Callable[[Graph, SolverParameter], None]] = []
# By type: one number from all test batches of a layer's output, in place of their mean.
TEST_SUMMARIES: dict[str, Callable[[list[Tensor], SolverParameter], float]] = {}

# Each takes the solver, the iteration and the value so far, and gives the value to use.
RATE_ADJUSTMENTS: list[Callable[[SolverParameter, int, float], float]] = []
MOMENTUM_ADJUSTMENTS: list[Callable[[SolverParameter, int, float], float]] = []
# By the solver's field that turns it on. Its factor for each blob takes the place of lr_mult.
GRADIENT_SCALINGS: dict[str, GradientScaling] = {}


def gradient_scaling(solver: SolverParameter) -> GradientScaling | None:
    for field, scaling in GRADIENT_SCALINGS.items():
        if getattr(solver, field):
            return scaling
    return None
