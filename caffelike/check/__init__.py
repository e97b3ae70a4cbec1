"""Looking at a project without its data or weights: shapes, errors, traps and drawings."""
