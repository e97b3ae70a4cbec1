import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.workspace import CAFFE_PREFIX

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture(scope="session")
def real_forward():
    """Gives real Caffe's outputs for deploy.prototxt and net.caffemodel in the working folder."""
    command = [Path(CAFFE_PREFIX, "bin", "python"), Path(__file__).with_name("pycaffe_forward.py")]
    environment = {**os.environ, "GLOG_minloglevel": "2", "PYTHONPATH": ""}
    servers = []

    def forward(samples):
        if not servers or servers[-1].poll() is not None:  # Caffe aborts on what it refuses.
            servers.append(subprocess.Popen(command, env=environment, **PIPES))
        plain = [{name: (a.shape, a.tobytes()) for name, a in s.items()} for s in samples]
        Path("inputs.pickle").write_bytes(pickle.dumps(plain, protocol=4))
        print(Path.cwd(), file=servers[-1].stdin, flush=True)
        assert servers[-1].stdout.readline() == "done\n", f"exit code {servers[-1].wait()}"
        return [list(np.load(f"outputs{index}.npz").values()) for index in range(len(samples))]

    yield forward
    for server in servers:
        server.communicate()


@pytest.fixture(scope="session")
def run_training(tmp_path_factory):
    """Runs port/train.py from another folder, in one process for all tests. Gives its log."""
    command = [sys.executable, "-E", "-B", Path(__file__).with_name("without_caffelike.py")]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("elsewhere"), **PIPES) as server:

        def run(*flags, code=0):
            arguments = [os.path.abspath("port/train.py"), "--device", "cpu", *map(str, flags)]
            print(json.dumps(arguments), file=server.stdin, flush=True)
            found, log = int(server.stdout.readline()), Path("port/log").read_text()
            assert found == code, log[-600:]
            return log

        yield run
