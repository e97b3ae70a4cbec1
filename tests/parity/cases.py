"""The parity table. After a change, run tools/record_parity.py."""

from tests.parity import layer_cases, model_cases, net_cases, solver_cases

CASES = {
    f"{group}-{name}": case
    for group, table in {
        "solver": solver_cases.SOLVERS,
        "policy": solver_cases.POLICIES,
        "field": solver_cases.FIELDS,
        "restart": solver_cases.RESTARTS,
        "filler": net_cases.FILLERS,
        "data": net_cases.DATA,
        "net": net_cases.WIRING,
        "layer": layer_cases.LAYERS,
        "model": model_cases.MODELS,
    }.items()
    for name, case in table.items()
}
