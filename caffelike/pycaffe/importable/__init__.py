"""sitecustomize takes `caffe` from this folder, in caffelike's own Python."""
