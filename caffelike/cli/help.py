"""The commands by job, each with an example, for --help."""

import inspect
from typing import Any

import click

JOBS = {
    "Main commands": {
        "train": "--solver solver.prototxt --snapshot latest",
        "export": "--weights w.caffemodel -o net.onnx",
        "port": "--solver solver.prototxt --weights w.caffemodel -o ported",
        "compare": "--model deploy.prototxt --weights w.caffemodel mine.py:Net",
        "diff": "original.log new.log",
        "run": "demo.py --its-own-flag",
        "check": "solver.prototxt",
    },
    "Use a model": {
        "test": "--model train_val.prototxt --weights w.caffemodel --iterations 100",
        "evaluate": "--solver solver.prototxt -o scores",
        "predict": "--weights w.caffemodel shoe.png",
        "extract-features": "w.caffemodel val.prototxt fc7 features 10 lmdb",
    },
    "Read logs": {
        "plot": "original.log new.log -o curves.png",
        "parse-log": "train.log tables",
    },
    "Look into a net": {
        "draw": "deploy.prototxt -o net.svg",
        "inspect": "--model train_val.prototxt --type Convolution",
        "gradcheck": "--model train_val.prototxt",
        "time": "--model deploy.prototxt --iterations 10",
        "device-query": "--gpu 0",
    },
    "Compare training methods": {
        "zoo": "resnet-20 --train train_lmdb --test val_lmdb",
        "sweep": "--solver solver.prototxt --vary type=SGD,Adam --seed 1,2 -o study",
    },
    "Make data, and update old projects": {
        "convert-imageset": "photos train_lmdb --validation val_lmdb",
        "convert-mnist": "train-images-idx3-ubyte train-labels-idx1-ubyte train_lmdb",
        "convert-cifar": "cifar-10-batches-bin cifar10 lmdb",
        "compute-image-mean": "train_lmdb mean.binaryproto",
        "convert-annoset": "--anno_type=detection --label_map_file=map.prototxt VOC/ list.txt lmdb",
        "create-label-map": "--include_background classes.txt map.prototxt",
        "get-image-size": "VOC/ test.txt test_name_size.txt",
        "upgrade": "old.prototxt new.prototxt",
        "shim": "&& examples/mnist/train_lenet.sh",
    },
}


def summary(command: click.Command) -> str:
    """The whole first paragraph of its help. click's own would be cut off."""
    return " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())


class GroupByJob(click.Group):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for examples in JOBS.values():
            for name, example in examples.items():
                self.commands[name].epilog = f"\b\nExample:\n  caffelike {name} {example}"

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            with formatter.section(job):
                rows = [(name.ljust(width), summary(self.commands[name])) for name in names]
                formatter.write_dl(rows)
