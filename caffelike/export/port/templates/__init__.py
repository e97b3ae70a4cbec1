"""Code that ports are made of. It is never run from here.

A port gets a copy of each top-level definition that it uses, so these files import
nothing of caffelike but one another, and keep to ruff's default of 88 columns.
"""
