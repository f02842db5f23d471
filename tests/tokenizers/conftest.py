from tests.mapping.conftest import export  # noqa: F401
