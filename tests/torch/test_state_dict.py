import pytest

import apr
from tests.support import PEAK, python, weights


def test_torch_is_an_extra():
    python("import sys, apr; apr.linear; apr.load; dir(apr); assert 'torch' not in sys.modules")
    result = python("import sys; sys.modules['torch'] = None; import apr.torch", check=False)
    assert "UnsupportedError: apr.torch needs torch" in result.stderr


@pytest.mark.models
@pytest.mark.parametrize("name", ["model.apr", "model.safetensors"])
def test_types_and_strides_survive(torch, tmp_path, name):
    from safetensors.torch import load_file

    x = torch.randn(2, 4, 6, 8)
    types = ["bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "int8", "int64", "bool"]
    state = {each: (x * 9).to(getattr(torch, each)) for each in types} | {
        "transposed": x.bfloat16().mT,
        "channels last": x.contiguous(memory_format=torch.channels_last),
        "stepped": x[:, 1::2],
        "expanded": x[:1].expand(3, -1, -1, -1),
        "parameter": torch.nn.Parameter(x + 1),
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "empty": torch.zeros(2, 0, dtype=torch.bfloat16),
    }
    apr.torch.save(state, tmp_path / name)
    loaded = apr.torch.load(tmp_path / name)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    if name.endswith(".safetensors"):
        torch.testing.assert_close(load_file(tmp_path / name), state, rtol=0, atol=0)


@pytest.mark.models
def test_tied_tensors_are_stored_once_and_load_tied(torch, path):
    x = torch.randn(64, 64)
    apr.torch.save({"a": x, "b": x.detach(), "top": x[:32]}, path)
    assert [tensor.alias for tensor in apr.inspect(path).tensors] == [None, "a", None]
    loaded = apr.torch.load(path, dtype=torch.float16)
    assert loaded["a"] is loaded["b"]
    assert torch.equal(loaded["top"], x[:32].half())


@pytest.mark.models
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("mmap", [False, True])
def test_loaded_tensors_are_dequantized_and_writable(path, mmap):
    q = apr.quantize(weights(8, 64), "q4_0")
    apr.save({"q": q, "plain": weights(8, 64)}, path)
    before, loaded = path.read_bytes(), apr.torch.load(path, mmap=mmap)
    assert (loaded["q"].numpy() == apr.dequantize(q)).all()
    assert not any(tensor.zero_().any() for tensor in loaded.values())
    assert path.read_bytes() == before
    assert apr.torch.load(path, device="meta")["q"].is_meta


@pytest.mark.models
def test_options_reach_the_file(torch, path, keys):
    state = {"x": torch.randn(8, 64)}
    apr.torch.save(state, path, sign=keys.signer, recipients=keys / "alice.pub", compression="zstd")
    torch.testing.assert_close(apr.torch.load(path, trust=keys / "signer.pub", identity=keys.alice), state)
    with pytest.raises(apr.DecryptionError):
        apr.torch.load(path)
    with pytest.raises(apr.SignatureError):
        apr.torch.load(path, trust=keys / "other_signer.pub", identity=keys.alice)


@pytest.mark.models
def test_saving_copies_nothing(path):
    code = """
import sys, torch, apr.torch
state = {"x": torch.ones(8192, 8192, dtype=torch.bfloat16).T}
before = peak()
apr.torch.save(state, sys.argv[1], threads=2, sync=False)
print(peak() - before)
"""
    assert float(python(PEAK + code, path).stdout) < 64


@pytest.mark.models
def test_wrong_arguments(torch, path):
    with pytest.raises(TypeError, match="state_dict"):
        apr.torch.save(torch.nn.Linear(2, 2), path)
    for tensor in (torch.zeros(2, device="meta"), torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match=r"'x'.*cannot be stored"):
            apr.torch.save({"x": tensor}, path)
    apr.save(b"one value", path)
    with pytest.raises(apr.ModelTypeError, match="not tensors"):
        apr.torch.load(path)
