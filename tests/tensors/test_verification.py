"""`verify` finds NaN and infinity where they can never be right."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

import apr
from tests.support import flipped, weights
from tests.tiny import write_gguf

# Where ggml's structs have a float16 scale or minimum.
SCALES = [("Q8_0", 0), ("Q4_1", 2), ("Q4_K", 0), ("Q4_K", 2), ("Q6_K", 208)]
LAST = 5000  # rows of one super-block, so that the last lies beyond the first chunk


def blocks_with(value, dtype="Q6_K", offset=208, rows=2):
    """Zeros, but for one field of the last block. Returns the tensor and that block's number."""
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    data = np.zeros((rows * 256 // length, size), np.uint8)
    data[-1, offset : offset + 2] = np.array([value], "f2").view(np.uint8)
    return apr.QuantizedTensor(data.reshape(rows, -1), dtype, (rows, 256)), len(data) - 1


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(("dtype", "offset"), SCALES)
def test_a_bad_scale_in_gguf_is_named(tmp_path, dtype, offset, value):
    tensor, block = blocks_with(value, dtype, offset, LAST)
    tensors = {"fine": weights(3), "w": (tensor.data, gguf.GGMLQuantizationType[dtype])}
    with pytest.raises(apr.FormatError, match=rf"m\.gguf: tensor 'w': {dtype} block {block} "):
        apr.verify(write_gguf(tmp_path / "m.gguf", tensors))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
def test_floats_must_be_finite_in_gguf_alone(run, dtype):
    model = {"mask": np.array([0, 1, -np.inf, np.nan], dtype)}
    for name in ("m.apr", "m.safetensors", "m/"):
        apr.save(model, name, sync=False)
        apr.verify(name)
    apr.save(model, "m.gguf", sync=False)
    failure = json.loads(run("verify", "m.gguf", "--json", code=1).stdout)
    assert (failure["name"], failure["error"]) == ("m.gguf", "FormatError")
    assert "tensor 'mask'" in failure["message"]
    assert "element 2 " in failure["message"]


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"layout": "v2"}, {"shard_size": "600kB"}])
def test_a_bad_scale_is_refused_in_apr_files_too(path, options):
    tensor, block = blocks_with(np.nan, rows=LAST + 1)
    apr.save({"fine": weights(3), "w": tensor}, path, sync=False, **options)
    with pytest.raises(apr.FormatError, match=f"tensor 'w': Q6_K block {block} "):
        apr.verify(path)
    assert apr.load(path)["w"].data.tobytes() == tensor.data.tobytes()


def test_encrypted_scales_are_checked_only_with_the_key(path, quick_passwords):
    apr.save({"w": blocks_with(np.nan)[0]}, path, password="p", sync=False)
    assert apr.verify(path).locked
    with pytest.raises(apr.FormatError, match="block 1 "):
        apr.verify(path, password="p")


def test_damage_is_reported_as_damage(path):
    data = apr.save_to_bytes({"w": blocks_with(np.nan)[0]})
    path.write_bytes(flipped(data, len(data) - 20))
    with pytest.raises(apr.ChecksumError):
        apr.verify(path)


@pytest.mark.parametrize("name", ["m.apr", "m.gguf"])
def test_progress_runs_once_to_its_end(tmp_path, name):
    apr.save({"ids": np.arange(9, dtype="i4"), "w": blocks_with(65504)[0]}, tmp_path / name, sync=False)
    reports = []
    apr.verify(tmp_path / name, progress=lambda *report: reports.append(report))
    done, totals = zip(*reports, strict=True)
    assert (list(done), {*totals}) == (sorted(done), {done[-1]})
