"""What the benchmarks time, as a user's script. Real pycaffe's Python 3.7 runs it too."""

import os
import statistics
import sys
import time

import numpy as np

PYRAMID = [(int(288 * 0.709**level), int(384 * 0.709**level)) for level in range(9)]


def pycaffe(net, weights):
    import caffe

    if os.environ.get("TIMED_DEVICE") == "cuda":
        caffe.set_mode_gpu()
    loaded = caffe.Net(net, caffe.TEST, weights=weights)

    def forward(image):
        loaded.blobs[loaded.inputs[0]].reshape(*image.shape)
        loaded.blobs[loaded.inputs[0]].data[...] = image
        return loaded.forward()[loaded.outputs[0]].flat[0]

    return forward


def opencv(net, weights):
    import cv2

    loaded = cv2.dnn.readNetFromCaffe(net, weights)
    return lambda image: (loaded.setInput(image), loaded.forward())


def library(net, weights):
    import torch

    import caffelike

    loaded = caffelike.load_net(net, weights=weights).requires_grad_(False)
    return lambda image: loaded(torch.from_numpy(image))


def exported(net, weights):
    import onnxruntime

    session = onnxruntime.InferenceSession("net.onnx")
    return lambda image: session.run(None, {session.get_inputs()[0].name: image})


def write_weights(net, weights):
    """Of a size at which no blob vanishes or overflows."""
    import caffe

    loaded, random = caffe.Net(net, caffe.TEST), np.random.RandomState(0)
    for blob in (blob for blobs in loaded.params.values() for blob in blobs):
        shape = blob.data.shape
        if len(shape) > 1:
            blob.data[...] = random.randn(*shape) / np.sqrt(blob.data[0].size)
        else:
            blob.data[...] = random.uniform(0.5, 0.7, shape)
    loaded.save(weights)
    print("Input:", *loaded.blobs[loaded.inputs[0]].data.shape[1:])


def report(call):
    """The median after a second or more of warming up, and after 30 calls or 5 seconds."""
    for least, seconds, title in (30, 1, "Warming up:"), (10, 1, "Milliseconds:"):
        times = []
        while sum(times) < seconds or (len(times) < least and sum(times) < 5):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(title, 1000 * statistics.median(times), flush=True)
        time.sleep(0.1)  # The benchmark may suspend the script here.


def step(solver):
    """Until it is stopped. The solver's log tells the times."""
    import caffe

    with open(solver) as file:
        if "solver_mode: GPU" in file.read():
            caffe.set_mode_gpu()
    if "caffelike" in sys.modules:
        sys.modules[caffe.get_solver.__module__]._SECONDS_TO_TRUST_MAX_ITER = 0
    loaded = caffe.get_solver(solver)
    while True:
        loaded.step(1)


def main(work, *arguments):
    if work == "weights":
        write_weights(*arguments)
    elif work == "step":
        step(*arguments)
    else:
        net, weights, channels, *size = arguments
        forward = globals()[work](net, weights)
        sizes = [tuple(map(int, size))] if size else PYRAMID
        images = [np.random.rand(1, int(channels), *size).astype("f4") for size in sizes]
        report(lambda: list(map(forward, images)))


if __name__ == "__main__":
    main(*sys.argv[1:])
