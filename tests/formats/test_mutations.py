"""Whatever is done to a valid file, the result is success or an error of our own."""

import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from caffelike.data import datum
from caffelike.data.database import all_records, open_database
from caffelike.errors import InputError
from caffelike.formats.schema import Datum
from tests.parity.cases import CASES
from tests.runs import RANDOM_NET
from tests.workspace import colour_images, png

in_one_project = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

ODD_VALUES = ["0", "1", "2", "-1", "-7", "99", "nan", "inf", "1e-30", "true", '""', '"data"', "}"]
ODD_VALUES += ["4000000000", "[]", "[1, 1]", '"label"', '"x"', '"y"']
SMALL = [name for name in CASES if not name.startswith(("filler", "restart", "model", "policy"))]
PLACES = st.integers(0, 10**6)
# Near the start or the end is where a binary file has its structure.
EDITS = st.lists(
    st.tuples(st.integers(-120, 120) | PLACES, st.integers(0, 3), st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)


def edited(content, edits):
    for place, removed, inserted in edits:
        place %= len(content) or 1
        content = content[:place] + inserted + content[place + removed :]
    return content


def with_odd_values(text, changes):
    words = text.split()
    values = [index + 1 for index, word in enumerate(words) if word.endswith(":")]
    changed = {values[place % len(values)]: value for place, value in changes.items()}
    return " ".join(changed.get(index, word) for index, word in enumerate(words))


def assert_clean_end(result):
    assert result.code == 0 or (result.code in (1, 3, 4) and result.last_line.startswith("F"))


@settings(in_one_project, max_examples=150)
@given(
    st.sampled_from(SMALL),
    st.sampled_from(["net.prototxt", "net.prototxt", "solver.prototxt"]),
    st.dictionaries(PLACES, st.sampled_from(ODD_VALUES), min_size=1, max_size=2),
)
def test_values_in_a_prototxt(project, data_folder, name, file, changes):
    CASES[name].write(project.folder, data_folder)
    Path(file).write_text(with_odd_values(Path(file).read_text(), changes))
    assert project.command("check", "solver.prototxt").code in (0, 1)
    assert_clean_end(project.attempt("--overwrite", "--device=cpu", max_iter=1))


@in_one_project
@given(EDITS)
def test_bytes_of_a_prototxt(project, edits):
    Path("net.prototxt").write_bytes(edited(RANDOM_NET.encode(), edits))
    assert project.command("check", "net.prototxt").code in (0, 1)
    assert_clean_end(project.attempt("--overwrite", max_iter=1))


@pytest.mark.parametrize("name", ["run_iter_4.caffemodel", "run_iter_4.solverstate"])
@pytest.mark.parametrize("net", [RANDOM_NET, CASES["source-images-shuffled"].net], ids="ab")
def test_bytes_of_a_snapshot(project, name, net):
    project.write(net)
    project.train()
    content = project.bytes_of(name)

    @settings(max_examples=40)
    @given(EDITS)
    def resume(edits):
        Path(name).write_bytes(edited(content, edits))
        flags = "--overwrite", "--snapshot=run_iter_4.solverstate"
        assert_clean_end(project.attempt(*flags, max_iter=5, snapshot_prefix="next"))

    resume()


IMAGE = colour_images(1, 3, 2, seed=0)[0]
RECORDS = [
    datum.encode(IMAGE, 1),
    datum.encode(IMAGE.astype("f4"), 1),
    Datum(data=png(IMAGE), encoded=True).SerializeToString(),
]


@settings(max_examples=300)
@given(st.sampled_from(RECORDS), EDITS)
def test_bytes_of_a_datum(record, edits):
    try:
        image, _ = datum.decode((b"key", edited(record, edits)), "db")
    except InputError as error:
        outcome = str(error)
    else:
        outcome = f"db, record 'key': {image.ndim} axes"
        assert image.ndim == 3
    assert outcome.startswith("db, record 'key': ")


@settings(in_one_project, max_examples=150)
@given(st.integers(0, 9), EDITS, st.booleans())
@example(0, [(-1, 1, bytes(3)), (-51, 1, bytes(3))], False)  # The footer names another block.
def test_bytes_of_a_leveldb(tmp_path, leveldb_with_history, file, edits, cut):
    """Checksums leave no third way: the records are right, or there is an error."""
    source, expected = leveldb_with_history
    folder = shutil.copytree(source, tmp_path / "db", dirs_exist_ok=True)
    files = sorted(path for path in folder.iterdir() if path.name not in ("LOCK", "LOG", "LOG.old"))
    path = files[file % len(files)]
    content = path.read_bytes()
    # A log that ends between two records is whole, as far as anyone can tell.
    is_log = path.suffix == ".log" or path.name.startswith("MANIFEST")
    cut = cut and not is_log
    path.write_bytes(content[: edits[0][0] % len(content)] if cut else edited(content, edits))
    try:
        found = list(all_records(open_database(str(folder))))
    except InputError:
        return
    assert found == expected
