"""`caffe.draw`, with the pictures of `caffelike draw`."""

import os
import shutil
from typing import Any

from caffelike import glog
from caffelike.check.draw import Drawing
from caffelike.check.inspection import inspect_net
from caffelike.files import write_whole
from caffelike.formats.schema import TRAIN, NetParameter, NetState
from caffelike.graph.loader import define_net
from caffelike.pycaffe import process


def draw_net(caffe_net: Any, rankdir: str, ext: str = "png", phase: int | None = None) -> bytes:
    """A NetParameter as an image, or for "raw" and "dot" as DOT. By default, the TRAIN net."""
    net = NetParameter.FromString(caffe_net.SerializeToString())
    state = NetState(phase=TRAIN if phase is None else phase)
    with glog.collected_warnings():
        inspection = inspect_net(define_net(net, state, "the net", process.state.paths), {})
    drawing = Drawing(inspection, rankdir)
    return drawing.dot().encode() if ext in ("raw", "dot") else drawing.image(ext)


def draw_net_to_file(
    caffe_net: Any, filename: process.FileName, rankdir: str = "LR", phase: int | None = None
) -> None:
    path = os.fsdecode(filename)
    if not (path.endswith((".dot", ".raw")) or shutil.which("dot")):
        path += ".dot"
        glog.warn(f"Drawing a picture needs Graphviz's dot, so the net is written to {path}")
    picture = draw_net(caffe_net, rankdir, path.rpartition(".")[2], phase)
    write_whole({path: [picture]}, overwrite=process.state.overwrite)
