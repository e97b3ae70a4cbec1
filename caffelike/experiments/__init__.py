"""Model generators, sweeps, and looks inside a net."""
