"""The Python layer."""
