"""Which torch may unpickle. A stand-in for torch shows whether it was asked to."""

import pickle
import sys
import zipfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import apr


@pytest.fixture(params=["zip", "legacy", "folder"])
def checkpoint(request, tmp_path):
    path = tmp_path / "pytorch_model.bin"
    if request.param == "legacy":
        path.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2))  # torch's magic number
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps({}, protocol=2))
    return tmp_path if request.param == "folder" else path


def install(monkeypatch, version):
    torch = SimpleNamespace(__version__=version, load=Mock(return_value={}))
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


@pytest.mark.parametrize("version", ["1.13.1", "2.5.1+cpu", "2.9.1", "2.10.0a0+git1", "2.10.0.dev2025", "?"])
def test_an_old_torch_is_never_given_a_pickle(monkeypatch, checkpoint, version):
    torch = install(monkeypatch, version)
    with pytest.raises(apr.UnsupportedError, match=r"CVE-2025-32434, CVE-2026-24747.*torch 2\.10 or later"):
        apr.inspect(checkpoint)
    torch.load.assert_not_called()


@pytest.mark.parametrize("version", ["2.10.0", "2.10.0+cu128", "2.11.0.dev2026", "3.0.0"])
def test_a_fixed_torch_reads_weights_only(monkeypatch, checkpoint, version):
    torch = install(monkeypatch, version)
    apr.inspect(checkpoint)
    assert torch.load.call_args.kwargs["weights_only"] is True
