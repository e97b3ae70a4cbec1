"""Whole projects: what a folder holds, its notebooks, and launchers for its shell scripts."""
