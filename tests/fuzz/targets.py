"""What the fuzzer runs, one target for each parser. Any exception but an AprError is a fault.

Each target first mends the CRC32s that a mutation broke, so that inputs get past them.
"""

import contextlib
import enum
import io
import struct
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import apr
from apr.aprender import Matrix, Vector, f32, i128, u8, u32
from apr.container import bincode
from apr.metadata.summary import describe
from apr.security import Identity
from tests.support import VECTORS, Anatomy, weights

IDENTITY = Identity(bytes(range(32)))
LIMIT = 1 << 20


def exercise(data):
    """Open, describe, read, verify and convert, each as far as it goes."""
    try:
        info = apr.inspect_bytes(data, max_size=LIMIT)
    except apr.AprError:
        return
    describe(info.metadata)
    options = {"max_size": LIMIT, "threads": 1, "identity": IDENTITY if info.encrypted else None}
    with contextlib.suppress(apr.AprError):
        apr.load_from_bytes(data, check=False, dtype="float32", **options)
    with contextlib.suppress(apr.AprError):
        apr.verify(io.BytesIO(data), **options)
    with contextlib.suppress(apr.AprError), apr.open(io.BytesIO(data), check=False, **options) as reader:
        copy = apr.save_to_bytes(reader, decrypt=True, threads=1)
        try:
            apr.inspect_bytes(copy)
        except apr.AprError as error:
            raise AssertionError("a file was written that does not open") from error


def with_last_crc(data):
    return data[:-4] + struct.pack("<I", zlib.crc32(data[:-4]))


def aprn(data):
    data = b"APRN" + data[4:]
    size = int.from_bytes(data[24:32], "little")
    if 36 <= size <= len(data):
        data = with_last_crc(data[:size]) + data[size:]
        with contextlib.suppress(Exception):  # The table may be past following.
            if int.from_bytes(data[36 + int.from_bytes(data[8:12], "little") :][:4], "little") < 999:
                data = Anatomy(data).mended(data)
    exercise(with_last_crc(data))


def v2(data):
    if len(data) >= 68:
        data = data[:40] + struct.pack("<I", zlib.crc32(data[:40] + data[44:64])) + data[44:]
        data = with_last_crc(data) if len(data) % 64 == 4 else data
    exercise(data)


class Colour(enum.Enum):
    RED = 0
    GREEN = 1


@dataclass
class Leaf:
    weight: f32
    colour: Colour


@dataclass
class Branch:
    children: "list[Leaf | Branch]"
    next: "Branch | None"


@dataclass
class Everything:
    tree: Branch
    counts: dict[str, dict[tuple[u8, bool], u32]]
    big: i128
    blob: bytes
    vector: Vector | None
    matrix: Matrix


def decode_bincode(data):
    try:
        value = bincode.decode(data, Everything)
    except apr.AprError:
        return
    assert len(bincode.encode(value)) <= len(data)


def bincode_seeds():
    tree = Branch([Leaf(1.5, Colour.GREEN), Branch([], None)], Branch([], None))
    return [bincode.encode(Everything(tree, {"é": {(1, True): 2}}, -5, b"\xa1", weights(3), weights(2, 2)))]


def saved(name, *variants):
    floats = {"w": np.ones((2, 256), "f4"), "b": weights(3)}
    seeds = []
    with tempfile.TemporaryDirectory() as folder:
        for options in variants:
            apr.save(floats, Path(folder, name), metadata={"vocab": ["a", 1.5, None]}, exact="b", **options)
            seeds.append(Path(folder, name).read_bytes())
    return seeds


def vectors(*patterns):
    return [file.read_bytes() for pattern in patterns for file in sorted(VECTORS.glob(pattern))]


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


TARGETS = {
    "aprn": Target(
        aprn,
        lambda: (
            vectors("streamed-planes.apr", "streamed.apr", "plain*.apr", "bad-[a-m]*.apr", "sharded.apr")
            + saved(
                "m.apr",
                {"compression": "zstd", "quantize": "q4_k"},
                {"compression": "lz4", "files": {"a/b": bytes(99)}},
                {"compression": "zstd", "recipients": IDENTITY.public_key},
            )
        ),
    ),
    "bincode": Target(decode_bincode, bincode_seeds),
    "apr1": Target(
        lambda data: exercise(with_last_crc(data) if data.startswith(b"APR1") else data),
        lambda: vectors("apr1*.apr") + saved("m.apr", {"layout": "apr1", "compression": "lz4"}),
    ),
    "v2": Target(
        v2, lambda: saved("m.apr", {"layout": "v2", "dtype": "f16"}, {"layout": "v2", "quantize": "q4_k"})
    ),
    "gguf": Target(exercise, lambda: saved("m.gguf", {"quantize": "q8_0"}, {"quantize": "q6_k"})),
    "safetensors": Target(exercise, lambda: saved("m.safetensors", {"dtype": "bf16"})),
}
