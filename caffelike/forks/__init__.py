"""The layers and settings of Caffe's forks."""
