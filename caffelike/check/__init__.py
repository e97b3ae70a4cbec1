"""Looking at a project without its data or weights: shapes, errors, warnings and drawings."""
