"""Caffe's random numbers, replayed bit for bit."""
