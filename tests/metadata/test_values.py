import enum
import json
import math
import subprocess
import sys
import tracemalloc

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apr.errors import AprError, FormatError, LimitError
from apr.metadata.values import check_value, pack_map, parse_json, strict_json, unpack_map

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (np.float32(0.5), 0.5),
        (np.float64(0.25), 0.25),
        (np.longdouble(2), 2.0),
        (ml_dtypes.bfloat16(1.5), 1.5),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.bool_(True), True),
        (np.str_("é"), "é"),
        (Colour.RED, "red"),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ((1, (np.int8(2),)), [1, [2]]),
    ],
)
def test_values_become_plain(value, plain):
    assert repr(check_value(value, "key")) == repr(plain)


@pytest.mark.parametrize(
    ("value", "error", "path"),
    [
        ({"a": [1, b"x"]}, TypeError, r"key\.a\[1\] is of type bytes"),
        ({"a": {1: 2}}, TypeError, r"key\.a has the key 1"),
        (["ok", "\ud800"], ValueError, r"key\[1\] holds a lone surrogate"),
        ({"\ud800": 1}, ValueError, r"key\.\\ud800 holds"),
        ([0, 2**64], ValueError, r"key\[1\] is an integer"),
        (-(2**63) - 1, ValueError, "key is an integer"),
        ({1, 2}, TypeError, "key is of type set"),
        (np.complex64(1), TypeError, "key is of type complex64"),
        (np.datetime64(1, "ns"), TypeError, "key is of type datetime64"),
        (type("Image", (), {"__array_interface__": {}})(), TypeError, "key is of type Image"),
        (nested(65), LimitError, "nested more than 64"),
    ],
)
def test_unfit_values_name_their_key(value, error, path):
    with pytest.raises(error, match=path):
        check_value(value, "key")


def test_depth_is_limited_alike_on_writing_and_reading():
    assert unpack_map(pack_map({"a": nested(63)})) == {"a": nested(63)}
    with pytest.raises(LimitError):
        pack_map({"a": nested(64)})
    for depth in (64, 100_000):
        with pytest.raises(LimitError):
            unpack_map(b"\x81\xa1a" + b"\x91" * depth + b"\0")


def test_size_is_limited():
    with pytest.raises(LimitError, match="16,777,216"):
        pack_map({"a": "x" * 2**24})


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_messagepack_agrees_with_the_reference_library(mapping):
    assert msgpack.unpackb(pack_map(mapping)) == mapping
    assert unpack_map(msgpack.packb(mapping)) == mapping
    assert pack_map(dict(reversed(mapping.items()))) == pack_map(mapping)


@pytest.mark.parametrize(
    "data",
    [b"", b"\x90", b"\x80\0", b"\x81\x01\x01", b"\x81\x80\x01", b"\x81\xa1\xff\0"]
    + [b"\x81\xa1a" + value for value in (b"\xc4\0", b"\xd4\x01\0", b"\xd6\xff\0\0\0\0", b"\xc1")],
)
def test_bad_messagepack(data):
    with pytest.raises(FormatError):
        unpack_map(data)


def test_a_count_allocates_nothing():
    unpack_map(b"\x80")
    data = b"\x81\xa1a" + b"\xdd\x00\x01\x00\x00" * 50 + bytes(70_000)
    tracemalloc.start()
    with pytest.raises(FormatError):
        unpack_map(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_every_changed_byte_reads_or_is_refused():
    data = pack_map({"a": [1.5, "text", {"b": None}], "c": 2**40})
    refused = 0
    for at in range(len(data)):
        for byte in range(256):
            try:
                pack_map(unpack_map(data[:at] + bytes([byte]) + data[at + 1 :]))
            except AprError:
                refused += 1
    assert refused


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_python_writes_it(encoding):
    text = '{"limit": Infinity, "word": "Infinity é"}'
    assert parse_json(memoryview(text.encode(encoding)), "x") == {"limit": math.inf, "word": "Infinity é"}


@pytest.mark.parametrize("data", [b"", b"{", b'"\xff"', b'"\\ud800"', '"\ud800"', b"1" * 5000])
def test_bad_json(data):
    with pytest.raises(FormatError, match=r"config\.json is not valid JSON"):
        parse_json(data, "config.json")


def test_deep_json():
    with pytest.raises(LimitError):
        parse_json(b"[" * 100_000, "x")


def test_strict_json():
    text = strict_json({"é": (math.nan, -math.inf, 1.5)})
    assert text.isascii()
    assert json.loads(text, parse_constant=pytest.fail) == {"é": ["NaN", "-Infinity", 1.5]}


def test_importing_metadata_loads_nothing_heavy():
    code = "import sys, apr.metadata.core; print(sorted({'numpy', 'yaml'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
