"""One mistake each: in this port, this text becomes that, and this layer and cause must be named.

The table was written before the matcher, and its labels are model-labelled.
"""
# ruff: noqa: E501

# fmt: off
FORWARD = [
    ("lenet", "F.max_pool2d(self.c1(x), 2)", "F.max_pool2d(F.relu(self.c1(x)), 2)", "pool1", "extra activation"),
    ("lenet", "F.max_pool2d(self.c2(x), 2)", "F.relu(F.max_pool2d(self.c2(x), 2))", "ip1", "extra activation"),
    ("lenet", "F.max_pool2d(self.c2(x), 2)", "F.avg_pool2d(self.c2(x), 2)", "pool2", "pooling method"),
    ("lenet", "x.view(x.size(0), -1)", "x.permute(0, 2, 3, 1).reshape(x.size(0), -1)", "ip1", "flattening order"),
    ("lenet", "F.relu(self.fc1(x))", "self.fc1(x)", "relu1", "missing activation"),
    ("lenet", "F.relu(self.fc1(x))", "torch.tanh(self.fc1(x))", "relu1", "other activation"),
    ("lenet", "F.relu(self.fc1(x))", "F.leaky_relu(self.fc1(x))", "relu1", "activation slope"),
    ("lenet", "return self.fc2(x)", "return self.fc2(x).softmax(1).softmax(1)", "prob", "second softmax"),
    ("lenet", "return self.fc2(x)", "return F.softmax(self.fc2(x), dim=0)", "prob", "softmax axis"),
    ("lenet", "self.c1(x)", "self.c1(x / 255)", "conv1", "input scale"),
    ("alexnet", "self.features(x)", "self.features(x[:, [2, 1, 0]])", "conv1", "channel order"),
    ("alexnet", "(5, alpha=1e-4, beta=0.75),  # 1", "(5, alpha=1e-4, beta=0.75, k=2),", "norm1", "LRN"),
    ("alexnet", "(5, alpha=1e-4, beta=0.75),  # 2", "(5, alpha=1e-4 / 5, beta=0.75),", "norm2", "LRN"),
    ("alexnet", "(5, alpha=1e-4, beta=0.75),  # 1", "(2, alpha=1e-4, beta=0.75),", "norm1", "LRN"),
    ("alexnet", "nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75),  # 2", "", "norm2", "LRN"),
    ("alexnet", "nn.ReLU(inplace=True),  # 3", "", "relu3", "missing activation"),
    ("alexnet", "nn.ReLU(inplace=True),  # 7", "nn.Sigmoid(),", "relu7", "other activation"),
    ("alexnet", "padding=1),  # 4", "padding=1, padding_mode='reflect'),", "conv4", "convolution padding"),
    ("alexnet", "kernel_size=5, padding=2", "kernel_size=5, padding=1", "conv2", "convolution padding"),
    ("alexnet", "kernel_size=3, stride=2),  # 1", "kernel_size=2, stride=2),", "pool1", "pooling window"),
    ("alexnet", "stride=2),  # 5", "stride=2, padding=1),", "pool5", "pooling padding"),
    ("alexnet", "torch.flatten(x, 1)", "torch.flatten(x.transpose(2, 3), 1)", "fc6", "flattening order"),
    ("cifar", "MaxPool2d(3, 2, ceil_mode=True)", "MaxPool2d(3, 2)", "pool1", "pooling rounding"),
    ("cifar", "MaxPool2d(3, 2, ceil_mode=True)", "MaxPool2d(3, 2, padding=1)", "pool1", "pooling padding"),
    ("cifar", "AvgPool2d(3, 2, ceil_mode=True)", "AvgPool2d(3, 2)", "pool2", "pooling rounding"),
    ("cifar", "AvgPool2d(3, 2, ceil_mode=True)", "AvgPool2d(3, 2, 1)", "pool2", "pooling padding"),
    ("cifar", "AvgPool2d(3, 2, ceil_mode=True)", "AvgPool2d(3, 2, ceil_mode=True, divisor_override=9)", "pool2", "pooling divisor"),
    ("cifar", "AvgPool2d(3, 1, 1)", "AvgPool2d(3, 1, 1, count_include_pad=False)", "pool3", "pooling divisor"),
    ("cifar", "AvgPool2d(3, 1, 1)", "MaxPool2d(3, 1, 1)", "pool3", "pooling method"),
    ("cifar", "LeakyReLU(0.1, inplace=True)", "LeakyReLU(inplace=True)", "relu2", "activation slope"),
    ("cifar", "LeakyReLU(0.1, inplace=True)", "ReLU(inplace=True)", "relu2", "activation slope"),
    ("cifar", "= SpatialLRN()", "= nn.LocalResponseNorm(3, 0.05)", "norm1", "LRN"),
    ("cifar", "nn.Linear(16 * 8 * 8, 10)", "nn.Sequential(nn.Linear(1024, 10), nn.ReLU())", "prob", "extra activation"),
    ("resnet", "planes, eps=1e-3)", "planes)", "bn_conv1", "BatchNorm eps"),
    ("resnet", "(projection, norm(planes))", "(projection, nn.BatchNorm2d(planes))", "bn_res3a_branch1", "BatchNorm eps"),
    ("resnet", "MaxPool2d(3, 2, ceil_mode=True)", "MaxPool2d(3, 2, 1)", "pool1", "pooling padding"),
    ("resnet", "MaxPool2d(3, 2, ceil_mode=True)", "MaxPool2d(3, 2)", "pool1", "pooling rounding"),
    ("resnet", "return self.relu(out)", "return out", "res2a_relu", "missing activation"),
    ("resnet", "self.bn2(self.conv2(out))", "self.relu(self.bn2(self.conv2(out))).clone()", "res2a", "extra activation"),
    ("resnet", "x.mean((2, 3))", "x.amax((2, 3))", "pool5", "pooling method"),
    ("resnet", "x.mean((2, 3))", "x.sum((2, 3))", "pool5", "pooling divisor"),
    ("resnet", "self.stem(x)", "self.stem(x.flip(1))", "conv1", "channel order"),
    ("squeezenet", "[a, b]", "[b, a]", "fire2/concat", "concat order"),
    ("squeezenet", "self.reduce(x).clamp(min=0)", "self.reduce(x)", "fire2/relu_squeeze", "missing activation"),
    ("squeezenet", "x, 3, 2, ceil_mode=True", "x, 3, 2", "pool1", "pooling rounding"),
    ("squeezenet", "F.pad(x, (0, 1, 0, 1))", "x", "pool3", "pooling rounding"),
    ("squeezenet", "0.5, self.training", "0.5", "drop9", "Dropout at test time"),
    ("squeezenet", "F.relu(self.last(x))", "self.last(x)", "relu_conv10", "missing activation"),
    ("squeezenet", "self.b, stride=2", "self.b, stride=1", "conv1", "convolution stride"),
]

# These are in `convert`, and are found with --state.
STATE = [
    ("resnet", "mean / factor, var / factor", "mean, var", "bn_conv1", "BatchNorm scale factor"),
    ("resnet", '= blobs["scale_" + theirs]', '= blobs["scale_" + theirs][::-1]', "scale_conv1", "weights"),
    ("lenet", "= blobs[theirs][0]", "= blobs[theirs][0].mT if mine == 'c2' else blobs[theirs][0]", "conv2", "weights"),
]

# These are found with --solver.
TRAINING = [
    ("lenet", 'nn.init.kaiming_uniform_(m.weight, nonlinearity="linear")', "pass", "conv1", "first weights"),
    ("lenet", "(scores, target)\n", "(scores, target, reduction='sum')\n", "loss", "loss normalization"),
    ("lenet", "cross_entropy(scores,", "cross_entropy(scores.softmax(1),", "loss", "second softmax"),
    ("lenet", "self.c2(x)", "self.c2(x.detach())", "conv1", "gradient"),
    ("lenet", "opt = MomentumSGD", "opt = torch.optim.SGD", "conv1", "momentum rule"),
    ("lenet", '"lr": 0.02, ', "", "conv1", "lr_mult"),
    ("lenet", ', "weight_decay": 0}', "}", "conv1", "decay_mult"),
    ("lenet", "gamma=0.1", "gamma=0.5", "conv1", "rate schedule"),
    ("alexnet", "Dropout(0.3)", "Dropout(0.7)", "drop7", "Dropout ratio"),
    ("alexnet", "return Adam(", "return torch.optim.Adam(", "conv1", "Adam epsilon"),
]
# fmt: on
