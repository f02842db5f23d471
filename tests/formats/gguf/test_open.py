import io
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import apr
from apr.dtypes import BY_GGML_ID
from tests.tiny import Gguf, random_weights, write_gguf

NUMBERS = {
    "uint8": 200,
    "int8": -100,
    "uint16": 60000,
    "int16": -30000,
    "uint32": 7,
    "int32": 7,
    "uint64": 2**63 + 1,
    "int64": -(2**62),
    "float32": 1e-5,
    "float64": 0.1,
    "bool": True,
}


def every_kind_of_key(writer):
    writer.add_name("tiny \u6a21\u578b")
    for kind, value in NUMBERS.items():
        getattr(writer, f"add_{kind}")(f"test.{kind}", value)
        item_type = gguf.GGUFValueType[kind.upper()]
        writer.add_key_value(f"test.{kind}s", [value] * 2, gguf.GGUFValueType.ARRAY, item_type)
    writer.add_float32("test.nan", float("nan"))
    writer.add_key_value(
        "test.bytes", [b"\xa1", b"\x00", b""], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
    )
    writer.add_array("test.vocabulary", [f"token {number}" for number in range(3000)])


def every_type_of_tensor():
    generator = np.random.default_rng(1)
    tensors = {
        dtype: np.arange(6, dtype=dtype).reshape(2, 3) for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
    }
    for dtype in (
        Type.BF16,
        Type.Q4_0,
        Type.Q2_K,
        Type.Q6_K,
        Type.IQ2_XXS,
        Type.IQ4_XS,
        Type.TQ1_0,
        Type.MXFP4,
        Type.Q8_K,
    ):
        tensors[dtype.name] = (
            generator.integers(0, 256, (3, gguf.GGML_QUANT_SIZES[dtype][1]), np.uint8),
            dtype,
        )
    return tensors


@pytest.fixture
def rich(tmp_path):
    return write_gguf(tmp_path / "rich.gguf", every_type_of_tensor(), every_kind_of_key)


@pytest.fixture
def small(tmp_path):
    def fill(writer):
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("scores", [0.5, 1.5])
        writer.add_uint32("general.alignment", 32)

    tensors = {"q": (np.ones((1, 18), np.uint8), Type.Q4_0), "w": np.ones((2, 4), np.float32)}
    return write_gguf(tmp_path / "small.gguf", tensors, fill).read_bytes()


def test_block_sizes_are_ggmls():
    for dtype, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = BY_GGML_ID[dtype]
        assert ours.name == dtype.name
        # Some releases of gguf-py give Q8_1 two float32 fields, where ggml has two of float16.
        assert (ours.block_length, ours.block_bytes) == sizes or dtype is Type.Q8_1


def test_reads_what_gguf_py_wrote(rich):
    with apr.open(rich) as reader:
        assert reader.info.format == "gguf"
        assert reader.metadata.model_name == "tiny \u6a21\u578b"
        assert {kind: reader.get_metadata(f"test.{kind}") for kind in NUMBERS} == NUMBERS
        assert list(reader) == list(every_type_of_tensor())
        assert reader["i2"].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert reader["Q6_K"].shape == (3, 256)
        assert reader["Q6_K"].data.tobytes() == every_type_of_tensor()["Q6_K"][0].tobytes()
        with pytest.raises(apr.UnsupportedError, match="Q8_K"):
            reader.read_tensor("Q8_K", dtype="float32")


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_trip_through_apr_gives_the_same_file(rich, tmp_path, compression):
    apr.convert(rich, tmp_path / "m.apr", compression=compression)
    apr.convert(tmp_path / "m.apr", tmp_path / "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == rich.read_bytes()


def test_the_attached_keys_are_a_gguf_file(rich, tmp_path):
    with apr.open(rich) as reader:
        (tmp_path / "keys.gguf").write_bytes(reader.read_file("metadata.gguf"))
    keys = Gguf(tmp_path / "keys.gguf")
    assert keys.stored == Gguf(rich).stored
    assert not keys.tensors


def test_changed_metadata_keeps_each_keys_type(rich, tmp_path):
    changes = {"test.uint16": 5, "test.float32": 2, "test.int8": 1000, "test.int32": 9.0, "added": 3}
    apr.convert(rich, tmp_path / "out.gguf", metadata=changes)
    out = Gguf(tmp_path / "out.gguf")
    assert {key: out[key] for key in changes} == changes
    assert [out.kinds[key] for key in changes] == [["UINT16"], ["FLOAT32"], ["UINT32"], ["INT32"], ["UINT32"]]
    assert out.stored["test.bytes"] == Gguf(rich).stored["test.bytes"]


def test_another_alignment_is_read_and_kept(tmp_path):
    weights = random_weights({"a": (3,), "b": (5,)})
    path = write_gguf(tmp_path / "m.gguf", weights, lambda writer: writer.add_custom_alignment(256))
    apr.convert(path, tmp_path / "out.gguf")
    assert apr.load(path)["b"].tolist() == weights["b"].tolist()
    assert (tmp_path / "out.gguf").read_bytes() == path.read_bytes()


def test_versions(small):
    def with_version(version):
        return io.BytesIO(small[:4] + version + small[8:])

    assert apr.load(with_version(struct.pack("<I", 2)))["w"].sum() == 8
    for version, message in (
        (b"\1\0\0\0", "version 1"),
        (b"\4\0\0\0", "version 4"),
        (b"\0\0\0\3", "big-endian"),
    ):
        with pytest.raises(apr.UnsupportedError, match=message):
            apr.open(with_version(version))


def test_cut_at_every_length(small):
    for length in range(len(small)):
        with pytest.raises(apr.FormatError, match="cut short" if length >= 64 else None):
            apr.open(io.BytesIO(small[:length]))


@pytest.mark.parametrize("mask", [0x01, 0x80, 0xFF])
def test_each_byte_flipped_is_read_or_refused_clearly(small, mask):
    refused = 0
    for at in range(len(small)):
        damaged = bytearray(small)
        damaged[at] ^= mask
        try:
            apr.verify(io.BytesIO(damaged))
        except apr.AprError:
            refused += 1
    assert refused > 100


def named(name):
    return struct.pack("<Q", len(name)) + name


def entry(name, offset, length=8, number=0):
    return named(name) + struct.pack("<IQIQ", 1, length, number, offset)


@pytest.mark.parametrize(
    ("tensors", "keys", "body", "error", "message"),
    [
        (2**40, 0, b"", apr.LimitError, "number of tensors"),
        (0, 2**40, b"", apr.LimitError, "number of keys"),
        (0, 1, named(b"k") + struct.pack("<IIQ", 9, 8, 2**61), apr.FormatError, "cut short"),
        (0, 1, named(b"k") + struct.pack("<IIQ", 9, 6, 2**61), apr.FormatError, "cut short"),
        (0, 1, named(b"k") + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), apr.FormatError, "cut short"),
        (0, 1, named(b"k") + struct.pack("<IIQ", 9, 9, 1), apr.UnsupportedError, "array of arrays"),
        (0, 2, (named(b"k") + struct.pack("<IB", 0, 1)) * 2, apr.FormatError, "'k' appears twice"),
        (0, 1, named(b"general.alignment") + struct.pack("<II", 4, 0), apr.FormatError, "power of two"),
        (0, 1, named(b"general.alignment") + struct.pack("<II", 4, 2**31), apr.LimitError, "alignment"),
        (2, 0, entry(b"a", 0) + entry(b"a", 32), apr.FormatError, "'a' appears twice"),
        (2, 0, entry(b"a", 0, 9) + entry(b"b", 32), apr.FormatError, "'b'.*inside another"),
        (1, 0, entry(b"a", 4), apr.FormatError, "multiple of the alignment"),
        (1, 0, entry(b"a", 0, 2**62), apr.FormatError, "too large"),
        (1, 0, entry(b"a", 0, 100, 23), apr.FormatError, "whole IQ4_XS blocks"),
        (1, 0, entry(b"a", 0, 8, 99), apr.UnsupportedError, "'a'.*number 99"),
    ],
)
def test_malformed_headers(tensors, keys, body, error, message):
    with pytest.raises(error, match=message):
        apr.open(io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body + bytes(256)))


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    class Counting(io.BytesIO):
        sizes = ()

        def read(self, size):
            self.sizes += (size,)
            return super().read(size)

    tokens = b"".join(named(b"token %d" % number) for number in range(200_000))
    header = (
        b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + named(b"k") + struct.pack("<IIQ", 9, 8, 200_000) + tokens
    )
    file = Counting(header + entry(b"w", 0, 8 << 20) + bytes(33 << 20))
    assert apr.inspect(file).tensors[0].shape == (8 << 20,)
    assert len([size for size in file.sizes if size]) <= 5
    assert sum(file.sizes) < 16 << 20


class TestSplitFiles:
    WEIGHTS = random_weights({f"w{number}": (2, 4) for number in range(5)})

    @pytest.fixture
    def parts(self, tmp_path):
        write_gguf(tmp_path / "m.gguf", self.WEIGHTS, split_max_tensors=2)
        return sorted(tmp_path.glob("m-*.gguf"))

    @pytest.mark.parametrize("opened", range(3))
    def test_any_part_opens_the_whole(self, parts, tmp_path, opened):
        apr.convert(parts[opened], tmp_path / "joined.gguf")
        whole = write_gguf(tmp_path / "whole.gguf", self.WEIGHTS)
        assert (tmp_path / "joined.gguf").read_bytes() == whole.read_bytes()
        assert apr.inspect(parts[opened]).size == sum(part.stat().st_size for part in parts)

    def test_a_missing_part_is_named(self, parts, tmp_path):
        parts[1].unlink()
        with pytest.raises(apr.FormatError, match=r"m-00002-of-00003\.gguf"):
            apr.convert(parts[0], tmp_path / "out.apr")
        assert not (tmp_path / "out.apr").exists()

    def test_a_part_in_the_wrong_place(self, parts):
        parts[2].write_bytes(parts[1].read_bytes())
        with pytest.raises(apr.FormatError, match="expected part 3 of 3, found 2 of 3"):
            apr.open(parts[0])

    def test_a_tensor_in_two_parts(self, parts):
        parts[2].write_bytes(parts[2].read_bytes().replace(b"w4", b"w0"))
        with pytest.raises(apr.FormatError, match="'w0' is in an earlier part"):
            apr.open(parts[0])

    def test_a_renamed_part_says_what_to_do(self, parts, tmp_path):
        with pytest.raises(apr.FormatError, match=r"-00001-of-00003\.gguf"):
            apr.open(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("count", [1, 600])
def test_keys_too_large_for_metadata_survive_a_trip_through_apr(tmp_path, count):
    """Some files hold a whole tokenizer.json as one string."""
    value = struct.pack("<I", 8) + named(b"x" * ((17 << 20) // count))
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, count + 1)
    header += b"".join(named(b"big.%d" % number) + value for number in range(count))
    header += named(b"small") + struct.pack("<II", 4, 7)
    (tmp_path / "m.gguf").write_bytes(header + bytes(-len(header) % 32))
    apr.convert(tmp_path / "m.gguf", tmp_path / "m.apr")
    apr.convert(tmp_path / "m.apr", tmp_path / "back.gguf")
    assert apr.inspect(tmp_path / "m.apr").metadata.custom["small"] == 7
    assert (tmp_path / "back.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()


def test_large_metadata_comes_back(rich, tmp_path):
    custom = {f"text.{number}": "x" * 900_000 for number in range(6)} | {"test.vocabulary": ["y"] * 9000}
    apr.convert(rich, tmp_path / "out.gguf", metadata=custom)
    found = apr.inspect(tmp_path / "out.gguf").metadata.custom
    assert all(found[key] == custom[key] for key in custom if key != "test.vocabulary")
    assert Gguf(tmp_path / "out.gguf")["test.vocabulary"] == ["y"] * 9000


def test_a_value_that_no_key_can_hold_leaves_no_old_one(rich, tmp_path):
    changes = {"test.uint16": None, "test.int8": {"a": 1}, "added": None}
    apr.convert(rich, tmp_path / "out.gguf", metadata=changes)
    assert not changes.keys() & Gguf(tmp_path / "out.gguf").kinds.keys()
    assert changes.items() <= apr.inspect(tmp_path / "out.gguf").metadata.custom.items()
