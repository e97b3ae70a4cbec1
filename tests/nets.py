"""Short ways to write nets in tests."""

XAVIER = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" min: -0.1 max: 0.1 }'
TRAIN_ONLY, TEST_ONLY = "include { phase: TRAIN }", "include { phase: TEST }"


def layer(kind, name, bottoms="", tops=None, rest=""):
    """`bottoms` and `tops` are names with spaces between. The default top is `name`."""
    blobs = [f'bottom: "{blob}"' for blob in bottoms.split()]
    blobs += [f'top: "{blob}"' for blob in (name if tops is None else tops).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {rest} }}\n'


def data(source="colour", batch=4, transform="scale: 0.01 mean_value: 120", rest="", tops=None):
    settings = f'data_param {{ source: "data/{source}" backend: LMDB batch_size: {batch} }}'
    block = f"{settings} transform_param {{ {transform} }} {rest}"
    return layer("Data", "data", "", tops or "data label", block)


def given(**shapes):
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return layer("Input", "input", "", " ".join(shapes), f"input_param {{ {dims} }}")


def dummy(name, shape, filler='type: "gaussian"'):
    block = f"dummy_data_param {{ shape {{ dim: {list(shape)} }} data_filler {{ {filler} }} }}"
    return layer("DummyData", name, rest=block)


def conv(name, bottom, outputs=4, options="kernel_size: 3", rest="", fillers=XAVIER, tops=None):
    block = f"convolution_param {{ num_output: {outputs} {options} {fillers} }} {rest}"
    return layer("Convolution", name, bottom, tops, block)


def dense(name, bottom, outputs=5, options="", rest="", fillers=XAVIER):
    block = f"inner_product_param {{ num_output: {outputs} {options} {fillers} }} {rest}"
    return layer("InnerProduct", name, bottom, rest=block)


def pool(name, bottom, options, tops=None):
    return layer("Pooling", name, bottom, tops, f"pooling_param {{ {options} }}")


def in_place(kind, blob, rest=""):
    return layer(kind, f"{blob}_{kind.lower()}", blob, blob, rest)


def softmax_loss(scores="scores", rest="", name="loss"):
    return layer("SoftmaxWithLoss", name, f"{scores} label", rest=rest)


def classify(bottom, classes=5):
    accuracy = layer("Accuracy", "accuracy", "scores label", rest=TEST_ONLY)
    return dense("scores", bottom, classes) + softmax_loss() + accuracy


PERCEPTRON = data() + dense("hidden", "data", 6) + in_place("TanH", "hidden") + classify("hidden")
