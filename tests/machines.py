"""Two machines on this one: private network namespaces, joined by a veth pair and nothing else."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"
ADDRESSES = "192.0.2.1", "192.0.2.2"


class Machine:
    def __init__(self, index, pid):
        self.index, self.pid = index, pid
        self.address, self.peer = ADDRESSES[index], ADDRESSES[1 - index]
        self.enter = ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]

    def ip(self, command):
        subprocess.run([*self.enter, IP, *command.split()], check=True)

    def unplug(self):
        self.ip("link set wire down")

    def lose_packets(self):
        """They leave without an error, for a hardware address that nobody has."""
        self.ip(f"neighbour replace {self.peer} dev wire lladdr 02:00:00:00:00:99 nud permanent")

    def repair(self):
        self.ip("neighbour flush dev wire nud all")
        self.ip("link set wire up")

    def torchrun(self, port, *arguments):
        return [
            *self.enter, "env", "GLOO_SOCKET_IFNAME=wire",
            sys.executable, "-m", "torch.distributed.run", "--nnodes=2",
            "--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:{port}",
            f"--rdzv-conf=is_host={int(self.index == 0)}", f"--local-addr={self.address}",
            *arguments,
        ]  # fmt: skip


@contextmanager
def _namespace(*unshare):
    """It lasts until its shell's stdin is closed, so a killed test leaves none behind."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*unshare, "--net", "sh", "-c", "echo ready; read line"]
    with subprocess.Popen(command, **pipes, text=True, env=os.environ | {"LC_ALL": "C"}) as shell:
        if not shell.stdout.readline():
            error = shell.stderr.read()
            # The last is how the kernel says that max_user_namespaces allows none.
            if any(why in error for why in ("not permitted", "Permission denied", "No space left")):
                pytest.skip(f"network namespaces are not allowed here: {error}")
            pytest.fail(error)
        yield shell.pid


@contextmanager
def two_machines():
    with _namespace("unshare", "--user", "--map-root-user") as first_pid:
        first = Machine(0, first_pid)
        with _namespace(*first.enter, "unshare") as second_pid:
            machines = first, Machine(1, second_pid)
            first.ip(f"link add name wire type veth peer name wire netns {second_pid}")
            for machine in machines:
                machine.ip(f"address add {machine.address}/24 dev wire")
                machine.ip("link set lo up")
                machine.ip("link set wire up")
            yield machines
