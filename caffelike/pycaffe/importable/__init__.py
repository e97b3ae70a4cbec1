"""This folder goes on the PYTHONPATH of child processes, so that they find `caffe`."""
