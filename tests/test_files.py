"""Hidden drafts that a kill leaves behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from caffelike.files import write_whole

WRITER = """
import sys
from caffelike.data.database import write_database
from caffelike.files import write_whole

def slowly(item):
    yield item
    print(flush=True)
    input()

if sys.argv[1] == "file":
    write_whole({"slow": slowly(b"content")})
else:
    write_database("slow", slowly((b"key", b"content")), sys.argv[1])
"""
KINDS = ["file", "lmdb", pytest.param("leveldb", marks=pytest.mark.leveldb)]


@pytest.fixture(params=KINDS)
def writer(request, tmp_path, monkeypatch):
    """A process that is half-way through writing `slow`."""
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-c", WRITER, request.param]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        assert len(list(Path().glob(".*.part"))) == 1
        yield process


def test_the_next_writer_removes_a_killed_one_s_draft(writer):
    writer.kill()
    writer.wait()
    write_whole({"other": [b"x"]})
    assert os.listdir() == ["other"]


def test_a_draft_that_is_being_written_stays(writer):
    write_whole({"other": [b"x"]})
    writer.communicate(b"\n")
    assert (writer.returncode, sorted(os.listdir())) == (0, ["other", "slow"])


def test_another_machine_s_draft_stays_for_a_day(tmp_path):
    recent, old = (tmp_path / f".caffelike-elsewhere-{number}.part" for number in (1, 2))
    for draft in (recent, old):
        draft.write_text("content")
    os.utime(old, (0, 0))
    write_whole({str(tmp_path / "other"): [b"x"]})
    assert sorted(os.listdir(tmp_path)) == [recent.name, "other"]
