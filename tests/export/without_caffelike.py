"""Runs ports' train.py where caffelike cannot be imported. Each line of stdin is a command."""

import contextlib
import json
import os
import runpy
import sys
import traceback

sys.modules["caffelike"] = sys.modules["google.protobuf"] = None

for line in sys.stdin:
    sys.argv = json.loads(line)
    sys.path[0] = os.path.dirname(sys.argv[0])
    sys.modules.pop("model", None)
    with open(f"{sys.path[0]}/log", "w") as log, contextlib.redirect_stderr(log):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except Exception:
            traceback.print_exc()
    print("done", flush=True)
