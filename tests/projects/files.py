"""Writing a project's files."""

import json
from pathlib import Path


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def notebook(*cells, kernel=None):
    """Of version 4 if it has a kernel, and else of version 3, which names none."""
    if kernel is None:
        stored = [
            {"cell_type": "code", "input": cell, "outputs": [], "language": "python"}
            for cell in cells
        ]
        return json.dumps({"nbformat": 3, "metadata": {}, "worksheets": [{"cells": stored}]})
    stored = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    stored = [{"cell_type": "markdown", "source": "print 'no code'"}, *stored]
    stored = [cell | {"metadata": {}} for cell in stored]
    metadata = {"kernelspec": {"name": kernel}}
    return json.dumps({"nbformat": 4, "nbformat_minor": 0, "metadata": metadata, "cells": stored})
