from tests.compat.conftest import default_threads, project  # noqa: F401
