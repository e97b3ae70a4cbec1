import pytest

from tests.nets import classify, data, dense, in_place
from tests.runs import results_from


@pytest.mark.parametrize("kind", ["Concat", "Slice"])
def test_joining_or_slicing_one_blob_in_place_changes_nothing(project, kind):
    logs = []
    for extra in ("", in_place(kind, "hidden")):
        start = data() + dense("hidden", "data") + in_place("TanH", "hidden")
        project.write(start + extra + classify("hidden"))
        logs.append(project.train())
    assert results_from(logs[0], 0) == results_from(logs[1], 0)
    assert project.command("export", "--weights=run_iter_4.caffemodel", "-o", "a.onnx").code == 0
