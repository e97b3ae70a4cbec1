"""What the scripts share. All of them also run under real pycaffe, on Python 3.7."""

import numpy as np


def show(title, values):
    """The shape, and sums with fixed random signs, in which every value and its place count."""
    values = np.asarray(values)
    flat = values.astype(float).ravel()
    signs = np.random.RandomState(0).choice([-1, 1], (3, flat.size))
    numbers = [np.linalg.norm(flat), *signs.dot(flat)]
    shape = "x".join(map(str, values.shape))
    print(title, f"{values.dtype}[{shape}]", *(f"{number:.6e}" for number in numbers))


def show_net(title, net):
    for name, blob in net.blobs.items():
        show(f"{title} {name} data", blob.data)
        show(f"{title} {name} diff", blob.diff)
    show_params(title, net)


def show_params(title, net):
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            show(f"{title} {name}/{index} data", blob.data)
            show(f"{title} {name}/{index} diff", blob.diff)


def write(path, text):
    with open(path, "w") as file:
        file.write(str(text))
    return path


def filled(**fields):
    return dict(fields, weight_filler={"type": "xavier"}, bias_filler={"type": "uniform"})


def write_solver(net, extra="", path="solver.prototxt"):
    text = f'net: "{net}" base_lr: 0.02 lr_policy: "fixed" weight_decay: 0.01 random_seed: 3 '
    return write(path, text + 'snapshot_prefix: "run" ' + extra)
