"""A wheel made from the sdist, and an install from git, each used from outside the checkout."""

import os
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.package

USE = """
import numpy as np, apr
assert "site-packages" in apr.__file__, apr.__file__
apr.save({"w": np.ones((4, 256), "f4")}, "in.safetensors")
"""


def run(*command, cwd, **environment):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def install_and_use(folder, requirement, **environment):
    venv.create(folder / "env")
    programs = folder / "env" / "bin"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        programs / "python",
        "install",
        requirement,
        cwd=folder,
        **environment,
    )
    run(programs / "python", "-c", USE, cwd=folder)
    run(programs / "apr", "keygen", "me", cwd=folder)
    flags = ["-q", "q4_k_m", "--sign", "me.key", "--compress", "zstd", "--encrypt"]
    run(programs / "apr", "convert", "in.safetensors", "m.apr", *flags, cwd=folder, APR_PASSWORD="p")
    assert "verified" in run(programs / "apr", "verify", "m.apr", "--trust", "me.pub", cwd=folder)


def test_a_wheel_from_the_sdist(tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
    [wheel] = tmp_path.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"apr/py.typed", "apr/_kernels.pyi", "apr/metadata/__init__.pyi"} < set(names)
    assert any(name.endswith("LICENSE") for name in names)
    assert all(name.startswith("apr") for name in names)
    install_and_use(tmp_path, wheel)


def test_an_install_from_git_with_clang(tmp_path):
    install_and_use(tmp_path, f"git+file://{ROOT}", CC="clang")
