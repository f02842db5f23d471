import hashlib
import math
import struct

import lz4.block
import ml_dtypes
import numpy as np
import pytest
import zstandard

import apr
from tests.aprender_files import (
    IDENTITY,
    SIGNER,
    SPEC,
    VECTORS,
    apr1_file,
    cuts,
    flips,
    sample,
    survivors,
    vectors,
)

VECTOR = (VECTORS / "apr1.apr").read_bytes()
ENTRY = {"name": "w", "dtype": "F32", "shape": [2], "offset": 0, "size": 8}
WEIGHTS = np.random.default_rng(0).normal(size=(4, 256)).astype("f4")


def listed(tensors):
    return [
        {
            "name": name,
            "dtype": "F32",
            "shape": list(array.shape),
            "sha256": hashlib.sha256(array).hexdigest(),
        }
        for name, array in tensors.items()
    ]


@pytest.mark.parametrize(("case", "keys"), vectors("valid", "apr1"))
def test_vectors(case, keys, tmp_path):
    path = VECTORS / case["file"]
    apr.convert(path, tmp_path / "streamed.apr")
    for tensors in (
        apr.load(path),
        apr.load_mmap(path),
        apr.load_auto(path),
        apr.load(tmp_path / "streamed.apr"),
    ):
        assert listed(tensors) == SPEC["contents"]["apr1"]
    assert apr.verify(path).metadata.custom == SPEC["metadata"]["apr1"]


@pytest.mark.parametrize(("case", "keys"), vectors("invalid", "apr1"))
def test_invalid_vectors(case, keys):
    for read in (apr.verify, apr.load, apr.load_mmap):
        with pytest.raises(getattr(apr, case["error"]), match=case["file"]):
            read(VECTORS / case["file"], **keys)


def test_writing_gives_the_vector():
    assert (
        apr.save_to_bytes(apr.load_from_bytes(VECTOR), layout="apr1", metadata=SPEC["metadata"]["apr1"])
        == VECTOR
    )


@pytest.mark.parametrize(
    ("compression", "method", "decode"),
    [
        ("lz4", 1, lz4.block.decompress),
        ("zstd", 2, zstandard.decompress),
        ("zstd-max", 2, zstandard.decompress),
    ],
)
def test_the_wrapper(compression, method, decode, tmp_path):
    apr.convert(VECTORS / "apr1.apr", tmp_path / "m.apr", layout="apr1", compression=compression)
    data = (tmp_path / "m.apr").read_bytes()
    assert struct.unpack_from("<4sBI", data) == (b"APR2", method, len(VECTOR))
    assert decode(data[9:]) == VECTOR


def test_a_wrapper_without_compression():
    assert (
        listed(apr.load_from_bytes(b"APR2\0" + struct.pack("<I", len(VECTOR)) + VECTOR))
        == SPEC["contents"]["apr1"]
    )


def test_a_wrapper_that_starts_like_early_v2():
    inner = apr1_file([], b"", b"{}".ljust(256 - 22))
    data = b"APR2\2" + struct.pack("<I", len(inner)) + zstandard.compress(inner)
    assert data.startswith(b"APR2\2\0")
    assert apr.inspect_bytes(data).format == "apr1"


def test_the_decoded_size_is_limited():
    data = (VECTORS / "apr1-zstd.apr").read_bytes()
    with pytest.raises(apr.LimitError):
        apr.load_from_bytes(data[:5] + struct.pack("<I", 2**30 + 1) + data[9:])
    with pytest.raises(apr.LimitError):
        apr.load_from_bytes(data, max_size=100)


def test_a_file_from_another_writer():
    path = sample("sample-mlp.apr")
    assert apr.verify(path).metadata.custom["architecture"] == "feedforward"
    tensors = apr.load_mmap(path)
    assert [array.shape for array in tensors.values()] == [(128, 64), (128,), (10, 128), (10,)]
    assert all(array.flags.aligned for array in tensors.values())
    assert b"".join(array.tobytes() for array in tensors.values()) == path.read_bytes()[-4 - 38440 : -4]


def test_narrower_floats_are_widened_and_aliases_copied():
    half, blocks = WEIGHTS.astype(ml_dtypes.bfloat16), apr.quantize(WEIGHTS, "q8_0")
    tensors = apr.load_from_bytes(apr.save_to_bytes({"a": half, "tied": half, "q": blocks}, layout="apr1"))
    assert listed(tensors) == listed(
        {"a": half.astype("f4"), "tied": half.astype("f4"), "q": apr.dequantize(blocks)}
    )


@pytest.mark.parametrize("dtype", ["f8", "i8", "bool"])
def test_other_types_are_refused(dtype):
    with pytest.raises((ValueError, apr.UnsupportedError), match=r"'w'.*F32"):
        apr.save_to_bytes({"w": WEIGHTS.astype(dtype)}, layout="apr1")


@pytest.mark.parametrize("layout", ["apr1", "v2"])
@pytest.mark.parametrize(
    "option",
    [
        {"sign": SIGNER},
        {"password": "p"},
        {"recipients": IDENTITY.public_key},
        {"files": {"a": b""}},
        {"shard_size": 1 << 20},
        {"quality_score": 90},
        {"quantize": "q8_0"},
        {"metadata": {"loss": [math.inf]}},
        {"metadata": {"__apr__": 1}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_the_layouts_cannot_hold(layout, option, tmp_path):
    with pytest.raises((ValueError, apr.UnsupportedError)):
        apr.save({"w": WEIGHTS}, tmp_path / "m.apr", layout=layout, **option)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", [{"dtype": "float16"}, {"model_type": apr.ModelType.SVM}], ids=str)
def test_options_that_only_apr1_cannot_hold(option):
    with pytest.raises((ValueError, apr.UnsupportedError)):
        apr.save_to_bytes({"w": WEIGHTS.astype("f2")}, layout="apr1", **option)


@pytest.mark.parametrize("layout", ["apr1", "v2"])
def test_typed_metadata_and_exactness_are_kept(layout):
    full = SPEC["metadata"]["full"]
    info = apr.inspect_bytes(
        apr.save_to_bytes({"w": WEIGHTS}, layout=layout, metadata=apr.Metadata.from_dict(full), exact="w")
    )
    assert info.metadata.to_dict() | {"aprender_version": full["aprender_version"]} == full
    assert info.tensors[0].exact


@pytest.mark.parametrize("layout", ["apr1", "v2"])
def test_the_writer(layout, tmp_path):
    with apr.Writer(tmp_path / "m.apr", layout=layout) as writer:
        writer.add_tensor("w", WEIGHTS)
        writer.set_metadata("vocab", ["a"])
    with apr.open(tmp_path / "m.apr") as reader:
        assert (reader.info.format, reader.get_metadata("vocab")) == (layout, ["a"])
        np.testing.assert_array_equal(reader.read_tensor("w", rows=slice(1, 3)), WEIGHTS[1:3])


@pytest.mark.parametrize(
    "data",
    [
        apr1_file([ENTRY | {"shape": [3]}], bytes(8)),
        apr1_file([ENTRY | {"shape": [-1, -2]}], bytes(8)),
        apr1_file([ENTRY | {"offset": -8}], b""),
        apr1_file([ENTRY | {"offset": 2**70}], bytes(8)),
        apr1_file([ENTRY | {"name": 1}], bytes(8)),
        apr1_file([ENTRY, ENTRY], bytes(8)),
        apr1_file([ENTRY], bytes(8), count=2),
        apr1_file([ENTRY], bytes(8), b"[]"),
        apr1_file([ENTRY], bytes(8), b'{"__apr__": 1}'),
    ],
    ids=range(9),
)
def test_malformed_files(data):
    with pytest.raises(apr.FormatError):
        apr.inspect_bytes(data)


def test_damage_shows_in_a_file_without_tensors():
    data = apr1_file([], b"", b'{"a":1}')
    assert apr.load_from_bytes(data) == {}
    with pytest.raises(apr.ChecksumError):
        apr.load_from_bytes(data.replace(b":1", b":2"))


def test_checking_can_be_skipped():
    assert list(apr.load(VECTORS / "bad-apr1-crc.apr", check=False)) == ["w", "b"]
    with pytest.raises(apr.ChecksumError):
        apr.verify(VECTORS / "bad-apr1-crc.apr", check=False)


@pytest.mark.parametrize("name", ["apr1.apr", "apr1-lz4.apr", "apr1-zstd.apr"])
def test_every_cut_and_flip(name):
    data = (VECTORS / name).read_bytes()
    assert not survivors([*cuts(data), data + b"\0"])
    # A compressed stream has bits that do not change what it decodes to.
    intact = survivors(flips(data))
    assert len(intact) <= (name != "apr1.apr") * 4
    assert all(listed(tensors) == SPEC["contents"]["apr1"] for tensors in intact)


def test_a_filterbank_from_aprender_is_exact():
    data = apr1_file([ENTRY | {"name": "audio.mel_filterbank"}], bytes(8))
    assert apr.load_from_bytes(data, dtype="float16")["audio.mel_filterbank"].dtype == np.float32
