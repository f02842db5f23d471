import os
import sys

import pytest
from click.testing import CliRunner

from apr.cli.main import cli
from tests.support import Keys


def pytest_configure(config):
    if config.option.markexpr != "cuda":  # All other tests expect the CPU, also on a machine with a GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.delenv("APR_PASSWORD", raising=False)
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
    if sys.platform == "darwin":  # Tests replace os.fsync to see or fail each sync.
        monkeypatch.delattr("fcntl.F_FULLFSYNC")


@pytest.fixture
def fixed_clock(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")


@pytest.fixture
def quick_passwords(monkeypatch):
    """A file states its own Argon2id cost, so a low one takes the same path in a fraction of the time."""
    monkeypatch.setattr("apr.security.encryption._ARGON_MEMORY_KIB", 8)
    monkeypatch.setattr("apr.security.encryption._ARGON_PASSES", 1)


@pytest.fixture
def small_chunks(monkeypatch):
    """Small tensors then span many chunks, and threads share them."""
    monkeypatch.setattr("apr.container.writing.CHUNK_TARGET", 512)
    monkeypatch.setattr("apr.tensors.job._BYTES_WORTH_A_THREAD", 1)


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    return Keys(tmp_path_factory.mktemp("keys"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.apr"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the command in tmp_path, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, code=0, **options):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(1)  # More would spin, and crawl on a busy machine.
    yield torch
    torch.set_num_threads(before)


@pytest.fixture
def transformers(torch):
    import transformers

    return transformers
