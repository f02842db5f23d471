"""Does a large Vector in a plain file decode at the speed of a copy?"""

import numpy as np

import apr
from apr.aprender import LinearRegression
from apr.container import bincode


def test_vector(compare, tmp_path):
    vector = np.random.default_rng(0).standard_normal(10_000_000, np.float32)
    path = tmp_path / "model.apr"
    apr.save(LinearRegression(vector), path, compression="none", sync=False)
    payload = apr.load(path)

    model = compare(
        "vector", lambda: bincode.decode(payload, LinearRegression), vector.copy, nbytes=vector.nbytes
    )

    assert model.coefficients.flags.owndata
    assert model.coefficients.tobytes() == vector.tobytes()
