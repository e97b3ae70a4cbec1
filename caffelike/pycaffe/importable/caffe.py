"""`import caffe` in a process of caffelike's own Python that a script has started."""

from caffelike.pycaffe import installing, process
from caffelike.pycaffe.client import caffelike_startup

process.follow_settings()
installing.install(replace=True)
caffelike_startup.install(dict(process.state.paths.mapping))
