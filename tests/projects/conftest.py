from tests.compat.conftest import default_threads, no_open_projects  # noqa: F401
