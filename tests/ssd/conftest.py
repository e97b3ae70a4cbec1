import pytest

from tests.ssd.pictures import make_data


@pytest.fixture(scope="package")
def data_folder(tmp_path_factory):
    make_data(folder := tmp_path_factory.mktemp("annotated"))
    return folder
