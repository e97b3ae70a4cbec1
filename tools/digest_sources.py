"""Write the table by which caffelike knows the sources of BVLC Caffe and of the supported forks.

    python -m tools.digest_sources FOLDER

FOLDER has a git clone of each repository below, named OWNER+NAME. Nothing is fetched or built.
"""

import subprocess
import sys
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from caffelike.formats import cpp
from caffelike.solvers.policies import POLICIES

# A fork with a dialect has that dialect's name.
# List only forks whose changes caffelike follows, since no run warns of what is in the table.
FORKS = {
    "bvlc": "BVLC/caffe master windows",
    "ssd": "weiliu89/caffe ssd",
    "rcnn": "rbgirshick/caffe-fast-rcnn faster-rcnn fast-rcnn",
    "segnet": "alexgkendall/caffe-segnet HEAD",
    "pspnet": "hszhao/PSPNet HEAD",
    "center-loss": "ydwen/caffe-face HEAD",
    "ctpn": "tianzhi0549/CTPN HEAD",
    "crnn": "yalecyu/crnn.caffe HEAD",
    "lstm": "junhyukoh/caffe-lstm HEAD",
    "hed": "s9xie/hed HEAD",
    "fcn": "longjon/caffe future",
    "rcf": "yun-liu/RCF HEAD",
    "dss": "Andrew-Qibin/caffe_dss HEAD",
    "posenet": "alexgkendall/caffe-posenet HEAD",
    "textboxes": "MhLiao/TextBoxes HEAD",
    "refinedet": "sfzhang15/RefineDet HEAD",
    "bottom-up-attention": "peteanderson80/bottom-up-attention HEAD",
}


def git(clone: Path, *arguments: str, given: str = "") -> bytes:
    return subprocess.check_output(["git", "-C", clone, *arguments], input=given.encode())


def digests(clone: Path, revisions: list[str], whole_history: bool) -> Iterator[str]:
    if whole_history:
        options = "--format=", "--raw", "-m", "--no-abbrev", "--no-renames", "--diff-filter=AM"
        listing, column = git(clone, "log", *options, *revisions), 3
    else:
        listing, column = b"".join(git(clone, "ls-tree", "-r", each) for each in revisions), 2
    blobs = {
        line.split()[column]: line.endswith(".proto")
        for line in listing.decode().splitlines()
        if line.endswith((*cpp.SUFFIXES, "/caffe.proto")) and "/test/" not in line
        if "src/caffe/" in line or "include/caffe/" in line
    }
    contents = BytesIO(git(clone, "cat-file", "--batch", given="\n".join(blobs)))
    for is_proto in blobs.values():
        source = contents.read(int(contents.readline().split()[2]) + 1)
        if is_proto:
            fields = (each for message in cpp.messages(source).values() for each in message.fields)
            yield from map(cpp.field_digest, fields)
        else:
            for name, digest in cpp.functions(source):
                yield from (cpp.digest(name), digest)


def policy_names() -> set[str]:
    """Under a name that caffelike runs, a project's own formula is a change, and no addition."""
    choices = (cpp.digest(f'"{policy}"') for policy in POLICIES)
    return {cpp.digest(f"SGDSolver::GetLearningRate/{choice}") for choice in choices}


def write_table(folder: Path) -> None:
    table: dict[str, set[str]] = {}
    for fork, origin in FORKS.items():
        repository, *revisions = origin.split()
        clone = folder / repository.replace("/", "+")
        found = set(digests(clone, revisions, whole_history=fork == "bvlc"))
        table[fork] = found - table["bvlc"] if table else found | policy_names()
    cpp.TABLE.write_text("".join(f"{fork} {' '.join(sorted(table[fork]))}\n" for fork in table))


if __name__ == "__main__":
    write_table(Path(sys.argv[1]))
