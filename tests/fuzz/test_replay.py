"""The fuzzers' seeds, and every input with which they found a fault. A target raises if it finds one."""

import pytest

from tests.fuzz.run import FOUND, PARSERS
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", PARSERS)
def test_known_inputs_raise_nothing_but_apr_errors(name):
    inputs = [*TARGETS[name].seeds(), *(file.read_bytes() for file in FOUND.glob(f"{name}-*"))]
    assert inputs
    for data in inputs:
        TARGETS[name].run(data)
