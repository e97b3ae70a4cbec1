"""A port's README tells the truth about torch.jit.script and torch.export."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from caffelike.export.port.checked import translate
from caffelike.export.port.library import LIBRARY
from caffelike.export.project import Project, Request, quietly
from tests.export.cases import BEYOND_CAFFE, IN_CAFFE, X
from tests.export.running import TRAINED, prepare, succeed
from tests.export.test_forks import CASES as FORK_CASES
from tests.nets import conv, layer

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)


def imported_net(monkeypatch, folder):
    """TorchScript reads the source of a module that has been imported."""
    spec = importlib.util.spec_from_file_location(folder, Path(folder, "model.py").resolve())
    monkeypatch.setitem(sys.modules, folder, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[folder])
    net = sys.modules[folder].Net()
    net.load_state_dict(torch.load(f"{folder}/weights.pt"))
    return net.eval()


def test_two_outputs_have_names_in_a_script_too(project, monkeypatch):
    net = X + conv("a/1", "x") + conv("count", "x") + layer("Eltwise", "sum", "a/1 a/1 a/1 a/1")
    project.write(net + layer("LRN", "lrn", "sum", rest="lrn_param { k: 2 alpha: 1 }"))
    x = torch.from_numpy(prepare()[0]["x"])
    succeed(project, "port", *TRAINED, "-o", "two")
    port = imported_net(monkeypatch, "two")
    count, lrn = port(x)
    for outputs in port(x), torch.jit.script(port)(x):
        torch.testing.assert_close((outputs.count_, outputs.lrn), (count, lrn))


def test_a_list_of_heads_is_scripted(project, monkeypatch):
    maps = "".join(layer("TanH", f"x{at}", "x") + conv(f"a{at}", f"x{at}") for at in range(4))
    project.write(
        X + maps + layer("Concat", "y", "a0 a1 a2 a3") + layer("Concat", "z", "x0 x1 x2 x3")
    )
    x = torch.from_numpy(prepare()[0]["x"])
    succeed(project, "port", *TRAINED, "-o", "heads")
    port = imported_net(monkeypatch, "heads")
    assert isinstance(port.y, torch.nn.ModuleList)
    torch.testing.assert_close(tuple(torch.jit.script(port)(x)), tuple(port(x)))


@pytest.mark.slow
def test_the_readme_names_what_prevents_a_script_or_an_export(project, monkeypatch):
    nets = IN_CAFFE | BEYOND_CAFFE | {name: case.net for name, case in FORK_CASES.items()}
    tools = {
        "torch.jit.script": lambda net, inputs: torch.jit.script(net),
        "torch.export": lambda net, inputs: torch.export.export(net, inputs).module(),
    }
    seen, untrue = set(), []
    for at, (name, net) in enumerate(nets.items()):
        project.write(net)
        with quietly():
            (built := Project(Request("net.prototxt"))).build()
            targets = set(translate(built).targets.values())
        # One copied definition that fails would hide whether the others do.
        copied = frozenset(x for x in targets if x.__name__ in LIBRARY.definitions)
        if {*targets, copied} <= seen:
            continue
        seen |= {*targets, copied}
        inputs = tuple(map(torch.from_numpy, prepare()[0].values()))
        succeed(project, "port", *TRAINED, "-o", f"port{at}", "--tolerance", "inf")
        readme = " ".join(Path(f"port{at}/README.md").read_text().split())
        for tool, convert in tools.items():
            try:
                convert(imported_net(monkeypatch, f"port{at}"), inputs)(*inputs)
                claim = f"`{tool}` takes the net"
            except Exception:
                claim = f"`{tool}` fails on"
            if claim not in readme:
                untrue.append((name, claim, [target.__name__ for target in targets]))
    assert not untrue, "\n".join(map(str, untrue))
