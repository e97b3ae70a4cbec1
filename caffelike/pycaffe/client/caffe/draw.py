"""`caffe.draw`, which the engine does."""

from __future__ import absolute_import

from functools import partial

from .link import run

draw_net = partial(run, "draw.draw_net")
draw_net_to_file = partial(run, "draw.draw_net_to_file")
