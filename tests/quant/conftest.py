import pytest

from apr import _kernels


@pytest.fixture(params=_kernels.backends())
def backend(request):
    """Runs a test on each backend that this CPU has."""
    before = _kernels.backend()
    _kernels.use_backend(request.param)
    yield request.param
    _kernels.use_backend(before)
