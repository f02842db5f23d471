import itertools
import zlib
from unittest import mock

import blake3
import ml_dtypes
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

import apr
from apr.dtypes import DTYPES
from apr.quant.arrays import numpy_dtype
from tests.support import Anatomy, Watched, assert_same, raw, small_model, weights

COMPRESSIONS = ["none", "zstd", "zstd-max", "lz4"]
ALL_OPTIONS = list(
    itertools.product(COMPRESSIONS, [None, "password", "recipients"], [False, True], [None, "q8_0"])
)


def through_reader(source, **options):
    with apr.open(source, **options) as reader:
        return dict(reader)


@pytest.mark.usefixtures("small_chunks", "quick_passwords")
@pytest.mark.parametrize(("compression", "encryption", "signed", "quantize"), ALL_OPTIONS)
def test_every_combination_loads_every_way(path, keys, compression, encryption, signed, quantize):
    model, saving, opening = small_model(), {"compression": compression}, {}
    if encryption == "password":
        saving["password"] = opening["password"] = "open sesame"
    if encryption == "recipients":
        saving["recipients"], opening["identity"] = (
            [keys / "alice.pub", keys.bob.public_key],
            keys / "bob.key",
        )
    if signed:
        saving["sign"], opening["trust"] = (
            keys / "signer.key",
            [keys / "other_signer.pub", keys / "signer.pub"],
        )
    kept = {"blocks": "keep"}
    report = apr.save(
        model, path, quantize=quantize, tensor_types=kept, files={"a/b": b"\xa1" * 999}, **saving
    )
    if quantize:
        model |= {name: apr.quantize(model[name], quantize) for name in ("dense", "embedding", "head")}

    data = path.read_bytes()
    assert report.size == len(data)
    assert zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]
    for load in (apr.load, apr.load_mmap, apr.load_auto, through_reader):
        assert_same(load(path, **opening), model)
        assert_same(load(path, mmap=False, check=False, threads=3, **opening), model)
    assert_same(apr.load_from_bytes(data, **opening), model)
    with path.open("rb") as file, apr.open(file, **opening) as reader:
        assert reader.read_file("a/b") == b"\xa1" * 999
        assert raw(reader.read_tensor("dense", rows=slice(3, 11))) == raw(model["dense"][3:11])
    info = apr.verify(path, **opening)
    assert (info.signed, info.trusted, info.encrypted) == (signed, signed, bool(encryption))
    assert str(info.compression) == compression
    assert apr.verify(path).locked == bool(encryption)
    assert (apr.Flags.ALIGNED in info.header.flags) == (compression == "none" and not encryption)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_every_dtype_keeps_every_bit(compression):
    noise = np.random.default_rng(0).integers(0, 4, 1 << 16, np.uint8)
    model = {}
    for name, dtype in DTYPES.items():
        data = noise[: 6 * 8 * dtype.block_bytes] % (2 if name == "BOOL" else 4)
        shape = (6, 8 * dtype.block_length)
        model[name] = (
            apr.QuantizedTensor(data, name, shape)
            if dtype.quantized
            else data.view(numpy_dtype(dtype)).reshape(shape)
        )
    assert_same(apr.load_from_bytes(apr.save_to_bytes(model, compression=compression)), model)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("dtype", ["IQ4_XS", "MXFP4"])
def test_blocks_split_between_chunks_decode_as_the_first_release_copied_them(tmp_path, dtype, compression):
    q = apr.quantize(np.random.default_rng(0).standard_normal((40, 512), np.float32), dtype)
    with mock.patch.dict(DTYPES), mock.patch("apr.container.writing.CHUNK_TARGET", 1024):
        del DTYPES[dtype]
        apr.save({"w": q}, tmp_path / "old.apr", compression=compression)
    for name in COMPRESSIONS:
        apr.convert(tmp_path / "old.apr", tmp_path / f"{name}.apr", compression=name)
    for name in ("old", *COMPRESSIONS):
        with apr.open(tmp_path / f"{name}.apr") as reader:
            assert reader["w"].data.tobytes() == q.data.tobytes()
            np.testing.assert_array_equal(reader.read_tensor("w", dtype="float32"), apr.dequantize(q))


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_all_patterns_of_a_small_float_survive_and_widen(dtype):
    size = np.dtype(dtype).itemsize
    model = {"all": np.arange(256**size, dtype=f"u{size}").view(dtype)}
    data = apr.save_to_bytes(model, compression="zstd")
    assert_same(apr.load_from_bytes(data), model)
    with np.errstate(invalid="ignore"):
        expected = model["all"].astype(np.float32)
    np.testing.assert_array_equal(apr.load_from_bytes(data, dtype="float32")["all"], expected)


@pytest.mark.usefixtures("small_chunks", "fixed_clock")
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_the_bytes_depend_on_neither_threads_nor_backend(keys, compression):
    model, default = {"a": weights(64, 256), "b": weights(64, 96), "c": weights(999)}, apr.backend()
    files = set()
    try:
        for backend, threads in itertools.product(apr.backends(), (1, 2, 7)):
            apr._kernels.use_backend(backend)
            options = {"compression": compression, "threads": threads, "sign": keys.signer}
            files.add(apr.save_to_bytes(model, quantize="q4_k", **options))
    finally:
        apr._kernels.use_backend(default)
    assert len(files) == 1


def test_metadata_order_does_not_matter_but_tensor_order_does(fixed_clock):
    a, b = weights(4), weights(5)
    data = apr.save_to_bytes({"a": a, "b": b}, metadata={"x": 1, "y": 2})
    assert data == apr.save_to_bytes({"a": a, "b": b}, metadata={"y": 2, "x": 1})
    assert data != apr.save_to_bytes({"b": b, "a": a}, metadata={"x": 1, "y": 2})
    assert apr.inspect_bytes(data).metadata.created_at == "1700000000"


def test_encrypted_files_always_differ_and_hide_the_weights(keys, fixed_clock):
    model = {"w": np.frombuffer(b"secret weights! " * 64, np.uint8)}
    first, second = (apr.save_to_bytes(model, recipients=keys.alice.public_key) for _ in range(2))
    assert first[Anatomy(first).chunks[0]] != second[Anatomy(second).chunks[0]]
    assert b"secret" not in first


def test_other_libraries_agree_with_the_signature_and_digests(keys, small_chunks):
    data = apr.save_to_bytes(small_model(), sign=keys.signer, compression="zstd")
    anatomy = Anatomy(data)
    assert data[-36:-4] == bytes(keys.signer.public_key)
    Ed25519PublicKey.from_public_bytes(data[-36:-4]).verify(data[-100:-36], data[: anatomy.header_block_size])
    for record, chunk in zip(anatomy.records, anatomy.chunks, strict=True):
        assert data[record + 9 : record + 41] == blake3.blake3(data[chunk]).digest()
    assert anatomy.mended(data) == data


def test_rows_read_only_the_header_block_the_signature_and_their_chunks(keys, small_chunks):
    options = {"sign": keys.signer, "recipients": keys.alice.public_key, "compression": "zstd"}
    data = apr.save_to_bytes(small_model(), **options)
    anatomy, file = Anatomy(data), Watched(data)
    with apr.open(file, trust=keys.signer.public_key, identity=keys.alice) as reader:
        opening = {*range(anatomy.header_block_size), *range(len(data) - 100, len(data) - 4)}
        assert file.touched == opening
        rows = reader.read_tensor("dense", rows=slice(3, 6))
    assert raw(rows) == raw(small_model()["dense"][3:6])
    _, second, third, *_ = anatomy.chunks_of["dense"]  # two rows a chunk
    assert file.touched - opening == set(range(second.start, third.stop))


def test_each_chunk_gets_the_codec_that_suits_it():
    model = {
        "weights": weights(64, 1024, dtype=ml_dtypes.bfloat16),
        "noise": np.random.default_rng(0).integers(0, 1 << 32, 9999, np.uint32),
        "table": np.tile(weights(200), 300),
    }
    data = apr.save_to_bytes(model, compression="zstd", files={"text": b"the cat sat " * 999})
    anatomy = Anatomy(data)
    assert anatomy.codecs[:2] == [3, 0]
    assert anatomy.codecs[3] == 1
    assert anatomy.chunks[2].stop - anatomy.chunks[2].start < 0.02 * model["table"].nbytes
    assert anatomy.chunks[0].stop - anatomy.chunks[0].start < 0.68 * model["weights"].nbytes
    assert len(apr.save_to_bytes(model, compression="zstd-max")) <= len(
        apr.save_to_bytes(model, compression="zstd")
    )
    assert Anatomy(apr.save_to_bytes(model, compression="lz4")).codecs[1:] == [0, 2]
