"""Looking at a project without its data or weights: shapes, faults, traps and drawings."""
