from tests.compat.conftest import no_open_projects, untouched_process  # noqa: F401
