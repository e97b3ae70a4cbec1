"""Caffe's logs: read, plotted and compared."""
