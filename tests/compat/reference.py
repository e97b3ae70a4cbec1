"""Small Python 2 programs, and what real Python 2 printed for each."""

import json
import re
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded.json")
# The files are not named .py, or they would make this repository a Python 2 project.
CASES = {
    f"{path.stem}: {name}": source
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt"))
    for name, source in re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", path.read_text("utf-8"))
}


def recorded():
    return json.loads(RECORDED.read_text("utf-8"))
