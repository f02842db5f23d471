import io
import json
import multiprocessing
import struct
from concurrent.futures import ProcessPoolExecutor

import gguf
import lz4.block
import ml_dtypes
import numpy as np
import pytest
import zstandard

import apr
from tests.aprender_files import cuts, flips, sample, survivors, v2_file, with_crc

GOLDEN_METADATA = (
    b'{"model_type":"linear_regression","name":"golden-v2","license":null,"data_source":null,'
    b'"data_license":null,"version":"0.0.0-golden","created_at":"1700000000","total_size":0,"param_count":8}'
)
GOLDEN = {"bias": np.array([0.125], "f4"), "weights": np.array([1, 2, 0.5, -0.5, 4, -2, 0.25, 8], "f4")}
ENTRIES = [(name, 0, array.shape, array.tobytes()) for name, array in GOLDEN.items()]
WEIGHTS = np.random.default_rng(0).normal(size=(4, 256)).astype("f4")


def is_golden(tensors):
    return [(name, array.tolist()) for name, array in tensors.items()] == [
        (name, array.tolist()) for name, array in GOLDEN.items()
    ]


def load_one(code, shape, stored, **layout):
    return apr.load_from_bytes(v2_file([("w", code, shape, bytes(stored))], **layout))["w"]


def json_of(data):
    return json.loads(data[64:][: struct.unpack_from("<I", data, 20)[0]])


def blocks_of(dtype, count):
    """Random blocks with finite scales, and what gguf-py decodes them to."""
    kind = gguf.GGMLQuantizationType[dtype]
    stored = np.random.default_rng(1).integers(0, 64, count * gguf.GGML_QUANT_SIZES[kind][1], np.uint8)
    return stored.tobytes(), gguf.dequantize(stored, kind)


def test_the_file_that_aprenders_tests_describe():
    custom = {"version": "0.0.0-golden", "param_count": 8}
    metadata = apr.Metadata(model_name="golden-v2", created_at="1700000000", custom=custom)
    data = apr.save_to_bytes(
        GOLDEN, layout="v2", metadata=metadata, model_type=apr.ModelType.LINEAR_REGRESSION
    )
    assert data == v2_file(ENTRIES, GOLDEN_METADATA)
    assert (len(data), data[40:44][::-1].hex(), data[-4:][::-1].hex()) == (516, "3bc08c02", "550f3f35")
    assert is_golden(apr.load_from_bytes(data, apr.ModelType.LINEAR_REGRESSION))
    info = apr.verify(io.BytesIO(data))
    assert (info.format, info.checksummed, info.metadata.model_name) == ("v2", True, "golden-v2")
    assert info.metadata.custom == custom | {"model_type": "linear_regression"}


def test_every_type_that_core_reads(tmp_path):
    codes = {"f4": 0, "f2": 1, "f8": 3, "i4": 4, "i8": 5, "i1": 6, "u1": 7, ml_dtypes.bfloat16: 30}
    tensors = {f"layer.{12 - at}": abs(WEIGHTS[0, :5] * 9).astype(dtype) for at, dtype in enumerate(codes)}
    entries = [
        (name, code, (5,), array.tobytes())
        for (name, array), code in zip(tensors.items(), codes.values(), strict=True)
    ]
    for name, code in (("Q4_K", 12), ("Q6_K", 14)):
        stored = blocks_of(name, 4)[0]
        tensors[name] = apr.QuantizedTensor(np.frombuffer(stored, np.uint8), name, WEIGHTS.shape)
        entries.append((name, code, WEIGHTS.shape, stored))
    tensors |= {"empty": np.zeros((2, 0), "f4"), "scalar": np.array(2, "f4")}
    entries += [("empty", 0, (2, 0), b""), ("scalar", 0, (), struct.pack("<f", 2))]
    apr.save(tensors, tmp_path / "m.apr", layout="v2")
    data = (tmp_path / "m.apr").read_bytes()
    assert data == v2_file(entries, json.dumps(json_of(data), separators=(",", ":")).encode())
    for load in (apr.load, apr.load_mmap):
        loaded = load(tmp_path / "m.apr")
        assert list(loaded) == list(tensors)
        for name, array in tensors.items():
            np.testing.assert_array_equal(np.asarray(loaded[name]), np.asarray(array), strict=True)


@pytest.mark.parametrize("tensor", [WEIGHTS > 0, WEIGHTS.astype("i2")], ids=["bool", "int16"])
def test_types_that_core_lacks(tensor):
    with pytest.raises((ValueError, apr.UnsupportedError), match="'w'"):
        apr.save_to_bytes({"w": tensor}, layout="v2")


def test_a_type_mix_uses_only_types_that_core_reads():
    data = apr.save_to_bytes(
        {"a.weight": WEIGHTS, "b.weight": WEIGHTS[:, :96]}, layout="v2", quantize="q4_k_m"
    )
    assert [tensor.dtype for tensor in apr.inspect_bytes(data).tensors] == ["Q4_K", "F32"]


@pytest.mark.parametrize(
    "tensors", [{"n" * 257: WEIGHTS}, {"w": np.zeros((1,) * 9, "f4")}], ids=["name", "rank"]
)
def test_what_aprender_would_cut_is_refused(tensors):
    with pytest.raises(apr.LimitError):
        apr.save_to_bytes(tensors, layout="v2")


def test_compression_is_refused():
    with pytest.raises((ValueError, apr.UnsupportedError), match="compression"):
        apr.save_to_bytes(GOLDEN, layout="v2", compression="lz4")


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (2, "Q4_0"),
        (3, "Q4_1"),
        (6, "Q5_0"),
        (7, "Q5_1"),
        (8, "Q8_0"),
        (9, "Q6_K"),
        (10, "Q8_0"),
        (13, "Q5_K"),
    ],
)
def test_clashing_codes_are_told_apart_by_size(code, dtype):
    stored, values = blocks_of(dtype, 2 if dtype.endswith("K") else 16)
    tensor = load_one(code, (2, 256), stored)
    assert tensor.dtype == dtype
    np.testing.assert_array_equal(apr.dequantize(tensor).ravel(), values)


def test_the_old_code_of_bf16_in_an_early_file():
    half = WEIGHTS.astype(ml_dtypes.bfloat16)
    for magic in (b"APR2", b"APRN"):
        np.testing.assert_array_equal(load_one(2, half.shape, half.tobytes(), magic=magic), half, strict=True)


def test_the_inference_engines_codes():
    engine = {"flags": 0x20, "footer": False}
    assert load_one(8, (256,), bytes(144), **engine).dtype == "Q4_K"
    assert load_one(8, (256,), bytes(144), footer=False, header_crc=False).dtype == "Q4_K"
    assert load_one(8, (256,), bytes(144)).dtype == np.float32
    assert load_one(0, (256,), bytes(84), **engine).dtype == "Q2_K"
    with pytest.raises(apr.UnsupportedError, match="Q5_0_OR_Q5_K"):
        load_one(0, (256,), bytes(176), **engine)


@pytest.mark.parametrize("code", [8, 128])
def test_aprenders_q4(code):
    scales = [0.5, float("nan"), 6e-5, -2.0]
    nibbles = np.random.default_rng(2).integers(0, 16, 128).tolist()
    stored = b"".join(
        struct.pack("<e", scale)
        + bytes(nibbles[at] | nibbles[at + 1] << 4 for at in range(32 * block, 32 * block + 32, 2))
        for block, scale in enumerate(scales)
    )
    expected = np.reshape([(nibbles[at] - 8) * [0.5, 0, 0, -2][at // 32] for at in range(105)], (15, 7))
    with apr.open(io.BytesIO(v2_file([("w", code, (15, 7), stored)]))) as reader:
        np.testing.assert_array_equal(reader["w"], expected.astype("f4"), strict=True)
        np.testing.assert_array_equal(reader.read_tensor("w", rows=slice(3, 14)), expected[3:14])


@pytest.mark.parametrize("code", [9, 129])
def test_aprenders_q8(code):
    assert load_one(code, (3,), struct.pack("<f3b", 0.25, -127, 0, 6)).tolist() == [-31.75, 0, 1.5]
    assert load_one(code, (0, 2), b"").shape == (0, 2)


def test_the_arrangements_of_q4_k():
    stored, values = blocks_of("Q4_K", 6)
    np.testing.assert_array_equal(load_one(12, (3, 300), stored), values.reshape(3, 512)[:, :300])
    np.testing.assert_array_equal(load_one(12, (5, 300), stored), values[:1500].reshape(5, 300))
    with pytest.raises(apr.UnsupportedError, match="FLAT_OR_PADDED"):
        load_one(12, (3, 500), stored)


def test_a_decoded_tensor_of_many_pieces():
    stored, values = blocks_of("Q4_K", 2400)
    np.testing.assert_array_equal(load_one(12, (1200, 300), stored), values.reshape(1200, 512)[:, :300])


def test_a_tied_output_without_bytes():
    entries = [
        ("lm_head.weight", 0, (4, 256), b""),
        ("model.embed_tokens.weight", 0, (4, 256), WEIGHTS.tobytes()),
    ]
    np.testing.assert_array_equal(apr.load_from_bytes(v2_file(entries))["lm_head.weight"], WEIGHTS)
    with pytest.raises(apr.FormatError, match="lm_head"):
        apr.load_from_bytes(v2_file(entries[:1]))


def test_the_first_of_equal_names_wins(tmp_path):
    data = v2_file([*ENTRIES, ("bias", 0, (1,), bytes(4))])
    assert is_golden(apr.load_from_bytes(data))
    assert "repeat" in " ".join(apr.convert(io.BytesIO(data), tmp_path / "m.apr").notes)


@pytest.mark.parametrize(
    ("flag", "compress"),
    [(1, bytes), (2, bytes), (1, lz4.block.compress), (3, lz4.block.compress), (2, zstandard.compress)],
)
def test_compression_flags(flag, compress):
    data = v2_file(ENTRIES, flags=flag)
    packed = data[:64] + compress(data[64:])
    assert is_golden(apr.load_from_bytes(packed))
    assert all(map(is_golden, survivors([*cuts(packed), *flips(packed)])))


def test_old_metadata():
    text = b'{"model_type":"","name":null,"hidden_size":1,"hidden_size":2,"mine":null,"param_count":0}'
    assert apr.inspect_bytes(v2_file([], text)).metadata.to_dict() == {
        "custom": {"hidden_size": 2, "mine": None}
    }


def test_keys_that_would_upset_aprender_are_moved_aside():
    custom = {
        "architecture": {"n_layers": 2},
        "special_tokens": {"eos_token": 1},
        "name": "mine",
        "param_count": None,
        "vocab_size": 2,
        "n_vocab": 2,
        "d_model": "wide",
        "license": "MIT",
    }
    data = apr.save_to_bytes(GOLDEN, layout="v2", metadata=custom)
    written = json_of(data)
    assert {key: written[key] for key in written.keys() & custom.keys()} == {
        "param_count": 0,
        "vocab_size": 2,
        "license": "MIT",
    }
    assert apr.inspect_bytes(data).metadata.custom == custom


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (v2_file(ENTRIES, flags=0x0004), apr.UnsupportedError),
        (v2_file(ENTRIES, flags=0x0800), apr.UnsupportedError),
        (v2_file([("w", 99, (1,), bytes(4))]), apr.UnsupportedError),
        (v2_file([("x" * 0x7B5B, 0, (1,), bytes(4))]), apr.UnsupportedError),
        (v2_file([("w", 0, (2,), bytes(4))]), apr.FormatError),
        (v2_file([("w", 0, (2**63, 0), b"")]), apr.FormatError),
        (v2_file([("w", 0, (1,) * 33, bytes(4))]), apr.LimitError),
    ],
    ids=["encrypted", "column-major", "code", "json-index", "size", "shape", "rank"],
)
def test_files_that_are_refused(data, error):
    with pytest.raises(error):
        apr.inspect_bytes(data)


def test_another_programs_format():
    with pytest.raises((apr.FormatError, apr.UnsupportedError), match="another program"):
        apr.inspect(sample("sentiment_mini.apr"))


def test_every_cut_and_flip():
    data = v2_file(ENTRIES, GOLDEN_METADATA)
    assert not survivors([*flips(data), data + b"\0"])
    # Without its last four bytes it is a valid file that has no checksum.
    (footless,) = survivors(cuts(data))
    assert is_golden(footless)
    assert not apr.verify(io.BytesIO(data[:-4])).checksummed
    # Without checksums, the parsers see the damage, and may raise nothing but an AprError.
    assert survivors(flips(v2_file(ENTRIES, GOLDEN_METADATA, footer=False, header_crc=False)))
    assert survivors(map(with_crc, flips(data[:-4])))


def test_tensors_travel_to_workers_with_their_check_done(tmp_path):
    (tmp_path / "v2.apr").write_bytes(v2_file([*ENTRIES, ("q", 129, (2,), struct.pack("<f2b", 0.5, 1, -4))]))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        apr.convert(tmp_path / "v2.apr", tmp_path / "m.apr", shard_size=1024, executor=executor)
    assert apr.load(tmp_path / "m.apr")["q"].tolist() == [0.5, -2]


@pytest.mark.parametrize("flag", [1, 2])
def test_a_cut_file_that_is_only_flagged_as_compressed(flag):
    with pytest.raises(apr.FormatError, match="cut short"):
        apr.load_from_bytes(v2_file(ENTRIES, GOLDEN_METADATA, flags=flag)[:-10])


def test_a_substituted_type_has_its_reason(tmp_path):
    tensors = {"token_embd.weight": WEIGHTS, "blk.0.attn_v.weight": WEIGHTS + 1}
    row = apr.save(tensors, tmp_path / "m.apr", layout="v2", quantize="q4_k_s").tensors[1]
    assert (row.dtype, row.reason) == ("Q6_K", "the v2 layout cannot hold Q5_K")
