"""Write to every container and property, and show what the nets then do."""

import caffe
import numpy as np
from caffe import layers as L
from caffe.proto import caffe_pb2
from common import filled, show, show_params, write, write_solver


def spec(path="net.prototxt", width=3, tied=False):
    n = caffe.NetSpec()
    n.x = L.DummyData(shape={"dim": [2, 3]}, data_filler={"type": "gaussian"})
    tie = {"param": [{"name": "w"}, {"name": "b"}]} if tied else {}
    n.a = L.InnerProduct(n.x, **filled(num_output=width, **tie))
    n.b = L.InnerProduct(n.a, **filled(num_output=3, **tie))
    n.loss = L.EuclideanLoss(n.b, n.x)
    return write(path, n.to_proto())


def stored(path):
    model = caffe_pb2.NetParameter()
    with open(path, "rb") as file:
        model.ParseFromString(file.read())
    for layer in model.layer:
        for index, blob in enumerate(layer.blobs):
            show(f"{path} {layer.name}/{index}", caffe.io.blobproto_to_array(blob))
            show(f"{path} {layer.name}/{index} diff", list(blob.diff))


def run(title, *nets):
    show(f"{title} loss", nets[0].forward()["loss"])
    nets[0].backward()
    for net in nets:
        show_params(title, net)
    nets[0].save("saved.caffemodel")
    stored("saved.caffemodel")


def pair(**fields):
    return caffe.Net(spec(**fields), caffe.TEST), caffe.Net(spec(), caffe.TEST)


caffe.set_random_seed(4)
net, donor = pair()
first = net.params["a"][0]
net.params["a"][0] = donor.params["b"][0]
net.layers[-2].blobs[:] = donor.layer_dict["a"].blobs
run("assigned", net, donor)
donor.params["b"][0].data[1] = 2
net.clear_param_diffs()
run("written through the donor", net, donor)
caffe.Net(spec(), caffe.TEST).save("other.caffemodel")
net.copy_from("other.caffemodel")
run("loaded", net, donor)
third = caffe.Net(spec(), caffe.TEST)
third.share_with(net)
run("lent on", third, donor)
net.params["a"][0] = first
run("put back", net, donor)

net, donor = pair(tied=True)
net.params["a"][0] = donor.params["a"][0]
run("one of two tied layers", net, donor)
net, donor = pair(tied=True)
net.share_with(donor)
run("tied, and shared with two", net, donor)

net, donor = pair()
net.params["a"] = donor.params["a"]
net.blobs["a"] = donor.blobs["a"]
net.blobs["b"].shape[0] = 7
net._layer_names[0] = "renamed"
net.forward(start="x")
run("only the dictionaries", net, donor)

net, donor = pair()
net.share_with(donor)
net.params["a"][1].reshape(50)
run("after a borrower has grown", donor)

net, narrow = caffe.Net(spec(), caffe.TEST), caffe.Net(spec(width=2), caffe.TEST)
net.params["a"][0] = narrow.params["a"][0]
del net.params["a"][1]
net.params["b"].add_blob(2, 2)
net.params["b"].append(narrow.params["b"][1])
net.save("rebuilt.caffemodel")
stored("rebuilt.caffemodel")

extra = "momentum: 0.9 test_iter: 1 test_interval: 2 snapshot_diff: true"
solver, donor = caffe.SGDSolver(write_solver(spec(), extra)), caffe.Net(spec(), caffe.TEST)
solver.step(1)
first = solver.net.params["a"][0]
solver.net.params["a"][0] = donor.params["a"][0]
solver.step(2)
show("the blob that the solver still trains", first.data)
for view in (solver.net, solver.test_nets[0], donor):
    show_params("trained", view)
solver.snapshot()
stored("run_iter_3.caffemodel")
donor.params["a"][0].data[...] = 0
solver.restore("run_iter_3.solverstate")
show_params("restored", donor)

n = caffe.NetSpec()
n.p = L.Parameter(shape={"dim": [2, 3]})
n.a = L.InnerProduct(n.p, **filled(num_output=4))
n.reshaped = L.Reshape(n.a, shape={"dim": [2, 2, 2]})
n.joined = L.Concat(n.reshaped)
n.b = L.TanH(n.joined)
n.flat = L.Flatten(n.b)
n.loss = L.Reduction(n.flat, loss_weight=1)
views = caffe.Net(write("views.prototxt", n.to_proto()), caffe.TEST)
views.forward()
views.blobs["p"].data[...] = np.arange(6).reshape(2, 3) / 9
show("a Parameter's top", views.params["p"][0].data)
show("loss", views.forward()["loss"])
views.backward()
for top, start in [("joined", "a"), ("flat", "b")]:
    views.blobs[top].diff.flat = range(8)
    views.backward(start=start)
    show(f"from the diff of {top}", views.params["a"][0].diff)

net = solver.net
for statement in [
    "net.params['a'][0] = np.ones((3, 3))",
    "net.params['a'][:] = [np.ones((3, 3))]",
    "net.params['a'].append(0)",
    "net.params['a'].extend([0])",
    "net.params['a'][2] = first",
    *(f"first.{name} = 1" for name in ("data", "diff", "shape", "count", "num")),
    *(f"net.{name} = 1" for name in ("params", "blobs", "layers", "layer_dict", "inputs")),
    *(f"net.{name} = 1" for name in ("outputs", "top_names", "bottom_names", "_blobs")),
    *(f"net.{name} = 1" for name in ("blob_loss_weights", "_layer_names", "_blob_names")),
    *(f"net.layers[1].{name} = 1" for name in ("blobs", "type")),
    *(f"solver.{name} = 1" for name in ("net", "test_nets", "iter", "param")),
    "net.transformer = solver.history = 1",
]:
    try:
        exec(statement)
        print(statement, "is accepted")
    except (AttributeError, IndexError, TypeError) as error:
        print(statement, "raises", *{AttributeError, IndexError, TypeError} & {*type(error).mro()})
