"""Step a solver from Python, and look at blobs and diffs on the way."""

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from common import filled, show, show_net, show_params, write


def small_net(source):
    n = caffe.NetSpec()
    transform = {"scale": 0.01, "mean_value": 120, "mirror": True}
    n.data, n.label = L.Data(
        source=source, backend=P.Data.LMDB, batch_size=4, transform_param=transform, ntop=2
    )
    n.conv = L.Convolution(n.data, **filled(num_output=4, kernel_size=3))
    n.pool = L.Pooling(n.conv, pool=P.Pooling.AVE, kernel_size=2, stride=2)
    n.fc = L.InnerProduct(n.pool, **filled(num_output=8))
    n.tanh = L.TanH(n.fc, in_place=True)
    n.drop = L.Dropout(n.tanh, in_place=True, dropout_ratio=0.25)
    n.score = L.InnerProduct(n.drop, **filled(num_output=5))
    n.loss = L.SoftmaxWithLoss(n.score, n.label)
    n.accuracy = L.Accuracy(n.score, n.label)
    return n.to_proto()


s = caffe_pb2.SolverParameter(train_net=write("train.prototxt", small_net("data/colour")))
s.test_net.append(write("test.prototxt", small_net("data/colour_test")))
s.test_iter.append(2)
s.test_interval, s.max_iter, s.iter_size, s.display = 3, 8, 2, 2
s.base_lr, s.momentum, s.weight_decay, s.clip_gradients = 0.02, 0.9, 0.01, 3
s.lr_policy, s.gamma, s.stepsize = "step", 0.5, 3
s.random_seed, s.snapshot_prefix = 11, "run"
s.solver_mode = caffe_pb2.SolverParameter.GPU  # Which pycaffe leaves to set_mode_gpu.

solver = caffe.get_solver(write("solver.prototxt", s))
print(type(solver).__name__, solver.iter, solver.param.max_iter, len(solver.test_nets))
print(list(solver.net.blob_loss_weights.items()))
show("train", solver.net.forward()["loss"])
show("test, with weights of its own", solver.test_nets[0].forward()["loss"])
solver.net.backward()
show_net("by hand", solver.net)

weights, loss = solver.net.params["conv"][0].data, solver.net.blobs["loss"].data
for _ in range(3):
    solver.step(1)
    print(solver.iter)
    show("held weights", weights)
    show("held loss", loss)
    weights[0] = 0  # Pruning.
    solver.test_nets[0].forward(start="conv")
    show("test scores", solver.test_nets[0].blobs["score"].data)
show_net("stepped", solver.net)
solver.net.backward()
show_params("backward after a step", solver.net)


def halve():
    solver.net.params["fc"][0].diff[...] *= 0.5


solver.snapshot()
solver.add_callback(lambda: print("starting", solver.iter), halve)
solver.net.blobs["loss"].diff[...] = 3
solver.solve()
show_net("solved", solver.net)
show_net("tested", solver.test_nets[0])

again = caffe.SGDSolver("solver.prototxt")
again.restore("run_iter_3.solverstate")
again.step(2)
print(again.iter)
show_params("restored", again.net)

s.ClearField("momentum")
write("solver.prototxt", s)
for kind in ("Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"):
    other = getattr(caffe, kind + "Solver")("solver.prototxt")
    other.net.copy_from("run_iter_8.caffemodel")
    other.step(2)
    show(kind, other.net.params["score"][0].data)
    show(kind + " update", other.net.params["score"][0].diff)

n = caffe.NetSpec()
n.data, n.label = L.MemoryData(batch_size=2, channels=1, height=2, width=3, ntop=2)
n.norm = L.BatchNorm(n.data)
n.score = L.InnerProduct(n.norm, **filled(num_output=3))
n.loss = L.SoftmaxWithLoss(n.score, n.label)
s = caffe_pb2.SolverParameter(net=write("memory.prototxt", n.to_proto()), lr_policy="fixed")
s.base_lr, s.type = 0.1, "Adam"
solver = caffe.get_solver(write("solver.prototxt", s))
data = np.random.RandomState(0).rand(6, 1, 2, 3).astype(np.float32)
labels = np.float32([0, 1, 2, 2, 1, 0])
solver.net.set_input_arrays(data, labels)
solver.step(2)
data *= 2
solver.step(2)
print(type(solver).__name__)
show("labels", solver.net.blobs["label"].data)
show_params("memory", solver.net)
