"""Runs ports' train.py where caffelike cannot be imported. Each line of stdin is a command."""

import json
import multiprocessing
import os
import runpy
import sys

sys.modules["caffelike"] = None

# Imported once, before the forks, since it takes seconds. Optimizers need it.
import torch._dynamo  # noqa: E402, F401


def train(arguments):
    sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
    with open(f"{sys.path[0]}/log", "w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    runpy.run_path(arguments[0], run_name="__main__")


for line in sys.stdin:
    process = multiprocessing.get_context("fork").Process(target=train, args=[json.loads(line)])
    process.start()
    process.join()
    print(process.exitcode, flush=True)
