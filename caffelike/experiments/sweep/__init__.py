"""Training every combination of some solvers, fillers, nets, fields and seeds."""
