"""Runs in real Caffe's Python. For each folder named on stdin, it writes that net's outputs."""

import os
import pickle
import sys
from pathlib import Path

import caffe
import numpy as np

for line in sys.stdin:
    os.chdir(line.strip())
    results = []
    for inputs in pickle.loads(Path("inputs.pickle").read_bytes()):
        # A new net each time, so that no recurrent state is carried over.
        net = caffe.Net("deploy.prototxt", caffe.TEST, weights="net.caffemodel")
        for name, (shape, values) in inputs.items():
            net.blobs[name].reshape(*shape)
            net.blobs[name].data[...] = np.frombuffer(values, "<f4").reshape(shape)
        results.append({name: np.array(blob) for name, blob in net.forward().items()})
    for index, outputs in enumerate(results):
        np.savez(f"outputs{index}.npz", *(outputs[name] for name in sorted(outputs)))
    print("done", flush=True)
