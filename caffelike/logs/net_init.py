"""The lines that Caffe logs while it builds a run's nets."""

import re
import sys

from caffelike.logs.echo import Echo
from caffelike.logs.records import Run

_NET_NUMBER = re.compile(r"#(\d{1,4})\)", re.ASCII)
_MOST_LAYERS, _MOST_TOPS = 100_000, 8


def net_number(text: str) -> int:
    """Until 2014 there was one test net, and it had no number."""
    found = _NET_NUMBER.search(text)
    return int(found[1]) if found else 0


class NetInit:
    """Files the echoes and shapes under the net that was announced last."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._announced: int | str | None = None
        self._in_train_net = self._has_inner_net = False
        self._layer: str | None = None

    def take_line(self, text: str) -> None:
        shapes = self.run.shapes
        match text.split(None, 2):
            case ["Creating", "training", *_]:
                self._announced, self._in_train_net = "train", not shapes
            case ["Creating", "test" | "testing", *_]:
                self._announced, self._in_train_net = net_number(text), False
            case ["Creating", "Layer", name] if name in shapes:
                self._in_train_net = False  # The log is cut, and goes on within a test net.
            case ["Creating", "Layer", name] if self._in_train_net and len(shapes) < _MOST_LAYERS:
                self._layer = sys.intern(name)  # Appended runs repeat them.
                shapes[self._layer] = ()
            case ["Top", "shape:", shape] if self._in_train_net and self._layer is not None:
                shapes[self._layer] = (*shapes[self._layer], sys.intern(shape))[:_MOST_TOPS]
            case ["Network", *_]:
                # The inner net of a recurrent layer ends first.
                self.run.has_every_shape |= self._in_train_net and not self._has_inner_net
                self._in_train_net = False

    def take_echo(self, net: Echo | None) -> None:
        """One that nothing announced is of a layer's inner net, or of a net with no solver."""
        run, place, self._announced = self.run, self._announced, None
        self._has_inner_net |= place is None and self._in_train_net
        if net and place is None and run.solver and run.train_net and "phase: TEST" in net.text:
            # Or the line that announced it is lost.
            is_awaited = len(run.test_nets) < run.solver.text.count("test_iter:")
            place = len(run.test_nets) if is_awaited else None
        if net and isinstance(place, int):
            run.test_nets[place] = net
        elif net and (place or not run.train_net):
            run.train_net = net
