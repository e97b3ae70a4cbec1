"""Run the programs of tests/compat/cases under real Python 2, and store what they print.

python -m tools.record_python2 /path/to/python2.7

That Python needs NumPy 1.11, SciPy before 1.2, Pillow, PyYAML, protobuf and lmdb.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compat.reference import CASES, RECORDED


def output(python: str, source: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.py").write_text(source, "utf-8")
        command = [python, "-E", "-W", "ignore", "case.py"]
        return subprocess.check_output(command, cwd=folder).decode().split("\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    outputs = {name: output(sys.argv[1], source) for name, source in CASES.items()}
    RECORDED.write_text(json.dumps(outputs, indent=1, ensure_ascii=False) + "\n", "utf-8")
