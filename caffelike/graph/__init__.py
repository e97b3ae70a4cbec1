"""From a net's definition to a checked list of steps, with Caffe's oddities resolved."""
