"""The parity table. After a change, run tools/record_parity.py."""

import re

import pytest

from tests.parity import (
    in_place_cases,
    layer_cases,
    model_cases,
    more_layer_cases,
    net_cases,
    solver_cases,
    source_cases,
)

CASES = {
    f"{group}-{name}": case
    for group, table in {
        "solver": solver_cases.SOLVERS,
        "policy": solver_cases.POLICIES,
        "field": solver_cases.FIELDS,
        "long": solver_cases.LONG,
        "restart": solver_cases.RESTARTS,
        "filler": net_cases.FILLERS,
        "data": net_cases.DATA,
        "net": net_cases.WIRING,
        "source": source_cases.SOURCES,
        "format": source_cases.FORMATS,
        "layer": layer_cases.LAYERS,
        "activation": more_layer_cases.ACTIVATIONS,
        "shape": more_layer_cases.SHAPES,
        "spatial": more_layer_cases.SPATIAL,
        "loss": more_layer_cases.LOSSES,
        "recurrent": more_layer_cases.RECURRENT,
        "in-place": in_place_cases.IN_PLACE,
        "model": model_cases.MODELS,
    }.items()
    for name, case in table.items()
}
NAMES = [
    pytest.param(name, marks=[pytest.mark.leveldb] if name == "source-leveldb" else [])
    for name in CASES
]
# Their train nets need Python on every pass, so no pass of theirs can be captured.
NEED_PYTHON = {name for name in CASES if re.search('type: "(Filter|LSTM|RNN)"', CASES[name].net)}
# Runs whose snapshots, made by Caffe, some cases start from.
ORIGINS = solver_cases.ORIGINS | source_cases.ORIGINS
SOLVER_CASES_AND_SLOWLY_THE_REST = [
    pytest.param(name, marks=() if name.startswith("solver-") else pytest.mark.slow)
    for name in CASES
]
