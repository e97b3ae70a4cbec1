"""Other people's projects, which lie outside this one, and what to expect of each."""

import csv

from tests.workspace import SHARED

CORPUS = SHARED / "corpus"


def verdicts():
    """For each net and solver, what Caffe 1.0 makes of it."""
    if not CORPUS.is_dir():
        return {}
    with (CORPUS / "MANIFEST.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        found = {row["file"]: row["caffe-1.0 verdict"] for row in rows}
    return {name: said for name, said in found.items() if said.startswith(("parses", "rejected"))}


VERDICTS = verdicts()
