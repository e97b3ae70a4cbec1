"""Runs a project's code as it ran in its day: Python 2, old NumPy, and calls since removed."""
