"""Damaged, altered and malformed streamed files."""

import itertools
import struct

import lz4.block
import numpy as np
import pytest
import zstandard

import apr
from tests.support import Anatomy, assert_same, flipped, forge, weights

MODEL = {"a": weights(3, 100), "b": np.arange(9, dtype=np.int8)}
U8 = {"name": "t", "dtype": "U8", "shape": [64], "size": 64, "chunk": 64}


@pytest.mark.parametrize("signed", [False, True])
def test_a_file_cut_at_any_length_gives_both_sizes(keys, signed):
    data = apr.save_to_bytes(MODEL, sign=keys.signer if signed else None)
    for length in range(len(data)):
        with pytest.raises(apr.FormatError, match=rf"expected (at least )?[\d,]+ bytes, found {length:,}\b"):
            apr.inspect_bytes(data[:length])


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_any_flipped_byte_fails_verification_and_is_located(path, compression):
    data = apr.save_to_bytes(MODEL, compression=compression)
    anatomy = Anatomy(data)
    for position in range(len(data)):
        path.write_bytes(flipped(data, position))
        owners = [name for name, [chunk] in anatomy.chunks_of.items() if chunk.start <= position < chunk.stop]
        place = f"tensor '{owners[0]}'" if owners else "header|padding|last CRC32"
        with pytest.raises(apr.AprError, match=place):
            apr.verify(path)


def protected(keys, kind):
    signs, encrypts = kind != "encrypted", kind != "signed"
    data = apr.save_to_bytes(
        MODEL, sign=keys.signer if signs else None, recipients=keys.alice.public_key if encrypts else None
    )
    return data, {
        "trust": keys.signer.public_key if signs else None,
        "identity": keys.alice if encrypts else None,
    }


def assert_refused(path, data, options):
    path.write_bytes(data)
    with pytest.raises(apr.AprError):
        apr.verify(path, **options)
    for load in (apr.load, apr.load_mmap):
        try:
            loaded = load(path, check=False, **options)
        except apr.AprError:
            continue
        assert_same(loaded, MODEL)


@pytest.mark.parametrize("kind", ["signed", "encrypted", "both"])
def test_no_change_passes_with_the_crcs_mended(path, keys, small_chunks, kind):
    data, options = protected(keys, kind)
    anatomy = Anatomy(data)
    for position in range(len(data)):
        altered = anatomy.mended(flipped(data, position))
        if altered != data:  # A flip in a CRC32 is undone by the mending.
            assert_refused(path, altered, options)


@pytest.mark.parametrize("kind", ["signed", "encrypted", "both"])
@pytest.mark.parametrize("with_records", [False, True])
def test_swapped_chunks_are_refused(path, keys, small_chunks, kind, with_records):
    data, options = protected(keys, kind)
    anatomy = Anatomy(data)
    records = [slice(start, start + anatomy.record_size) for start in anatomy.records]
    for first, second in itertools.combinations(range(3), 2):
        swapped = bytearray(data)
        for spans in (anatomy.chunks, records)[: 1 + with_records]:
            swapped[spans[first]], swapped[spans[second]] = data[spans[second]], data[spans[first]]
        assert_refused(path, anatomy.mended(swapped), options)


def test_damage_spoils_only_its_own_chunk(path, small_chunks):
    data = apr.save_to_bytes(MODEL)
    path.write_bytes(flipped(data, Anatomy(data).chunks[1].start))
    for mmap in (True, False):
        with apr.open(path, mmap=mmap) as reader:
            np.testing.assert_array_equal(reader.read_tensor("a", rows=slice(2, 3)), MODEL["a"][2:])
            with pytest.raises(apr.ChecksumError, match=r"model\.apr: tensor 'a': chunk 1"):
                reader.read_tensor("a", rows=slice(1, 2))
    assert apr.load(path, check=False)["a"][1, 0] != MODEL["a"][1, 0]
    for options in ({}, {"quantize": "q8_0"}, {"compression": "lz4"}):
        with pytest.raises(apr.ChecksumError):
            apr.convert(path, path.with_name("copy.apr"), **options)
    with pytest.raises(apr.ChecksumError):
        apr.verify(path, check=False)


def zstd(data, sized=True):
    return zstandard.ZstdCompressor(write_content_size=sized).compress(data)


def planes(*parts, width=2, rotate=0):
    return struct.pack("<HB", width, rotate) + b"".join(struct.pack("<I", len(part)) + part for part in parts)


@pytest.mark.parametrize(
    ("codec", "stored"),
    [
        *((1, zstd(bytes(size), sized)) for size in (0, 63, 65, 1 << 20) for sized in (True, False)),
        *((1, zstd(bytes(64), sized) + more) for more in (b"\0", zstd(b"")) for sized in (True, False)),
        (1, zstd(bytes(64))[:-1]),
        (1, zstd(bytes(64), sized=False)[:-1]),
        (1, b"\x50\x2a\x4d\x18\0\0\0\0" + zstd(bytes(64))),
        *((2, lz4.block.compress(bytes(size), store_size=False)) for size in (63, 65)),
        (2, lz4.block.compress(bytes(64), store_size=False) + b"\0"),
        (3, b"\2"),
        (3, planes(zstd(bytes(32)))),
        (3, planes(zstd(bytes(32)), zstd(bytes(32))) + b"\0"),
        (3, planes(zstd(bytes(32)), zstd(bytes(31)))),
        (3, planes(zstd(bytes(32)), zstd(bytes(32)), rotate=2)),
        (3, planes(zstd(bytes(32)), b"")),
        (3, planes(zstd(bytes(64)), width=1)),
        (3, planes(width=0)),
        (3, planes(width=3)),
        (3, planes(width=8, rotate=1)),
    ],
    ids=itertools.count(),
)
def test_a_chunk_must_decode_to_exactly_its_size(codec, stored):
    with pytest.raises(apr.FormatError, match="tensor 't'"):
        apr.load_from_bytes(forge([U8], [(codec, stored)], compression=1))
    assert not apr.load_from_bytes(forge([U8], [(1, zstd(bytes(64), sized=False))], compression=1))["t"].any()


@pytest.mark.parametrize(
    "table",
    [
        {},
        [[]],
        [{}],
        [{"name": "", "dtype": "U8", "shape": [0], "size": 0, "chunk": 1}],
        [{"name": "t", "dtype": "U8", "shape": [0], "size": 0, "chunk": 0}],
        [{"name": "t", "dtype": "F32", "shape": [0], "size": 0, "chunk": 6}],
        [{"name": "t", "dtype": "Q8_0", "shape": [0, 33], "size": 0, "chunk": 34}],
        [{"name": "t", "dtype": "U8", "shape": [0, 1 << 59], "size": 0, "chunk": 1}],
        [{"name": "t", "dtype": "U8", "size": 0, "chunk": 1}],
        [{"name": "t", "file": "f", "size": 0, "chunk": 1}],
        [{"name": "t", "alias": "absent"}],
        [U8 | {"shape": [0], "size": 0}, {"name": "u", "alias": "t"}, {"name": "v", "alias": "u"}],
        *(
            [{"file": path, "size": 0, "chunk": 1}]
            for path in ("/a", "a//b", "./a", "a\\b", "c:a", "a\n", "a/")
        ),
        *(
            [{"file": path, "size": 0, "chunk": 1} for path in pair]
            for pair in (("a", "A"), ("a/b", "a-b", "A"))
        ),
    ],
    ids=itertools.count(),
)
def test_a_malformed_table_is_refused(table):
    with pytest.raises(apr.FormatError):
        apr.inspect_bytes(forge(table))


def test_what_a_later_writer_may_add_is_unsupported_or_skipped(path):
    for data in (forge([U8], [(4, b"x")], compression=1), forge(digest_kind=2), forge(compression=4)):
        with pytest.raises(apr.UnsupportedError, match="newer apr"):
            apr.inspect_bytes(data)
    assert apr.load_from_bytes(forge([U8 | {"later": [{}]}], [(0, bytes(64))]))["t"].shape == (64,)

    path.write_bytes(forge([U8 | {"dtype": "Q9_Z", "shape": [7]}], [(0, bytes(range(64)))]))
    apr.convert(path, path, compression="zstd")
    apr.convert(path, path)
    assert apr.verify(path).tensors == (apr.TensorInfo("t", "Q9_Z", (7,), 64),)
    assert bytes(range(64)) in path.read_bytes()
    with pytest.raises(apr.UnsupportedError, match="tensor 't': its type 'Q9_Z'"):
        apr.load(path)
