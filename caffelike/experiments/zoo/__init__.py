"""Generators of well-known models, as files that real Caffe runs too."""
