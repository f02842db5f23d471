"""Files in aprender's layouts: the vectors, real ones, and ones built here from the format's description."""

import json
import struct
import zlib
from pathlib import Path

import pytest

import apr
from apr.security import Identity, SigningKey

VECTORS = Path(__file__).parent / "data/vectors"
SPEC = json.loads((VECTORS / "vectors.json").read_text())
SIGNER = SigningKey(bytes.fromhex(SPEC["signer_seed_hex"]))
IDENTITY = Identity(bytes.fromhex(SPEC["identity_hex"]))
KEYS = {"trust": SIGNER.public_key, "identity": IDENTITY, "password": SPEC["password"]}


def vectors(group, word):
    cases = [case for case in SPEC[group] if word in case["file"]]
    return [pytest.param(case, {key: KEYS[key] for key in case["with"]}, id=case["file"]) for case in cases]


def sample(name):
    path = Path(__file__).parents[2] / "shared/samples" / name
    if not path.exists():
        pytest.skip(f"{name} is another project's file, expected in ../shared/samples")
    return path


def with_crc(data):
    return data + struct.pack("<I", zlib.crc32(data))


def apr1_file(index, data, metadata=b"", count=None):
    text = json.dumps(index).encode()
    counts = struct.pack("<II", len(index) if count is None else count, len(text))
    return with_crc(b"APR1" + struct.pack("<I", len(metadata)) + metadata + counts + text + data)


def _padded(data):
    return data + bytes(-len(data) % 64)


def v2_file(tensors, metadata=b"{}", *, flags=0x400, magic=b"APR\0", footer=True, header_crc=True):
    """`tensors` lists (name, code, shape, bytes), in the order of their data."""
    entries, data = [], b""
    for name, code, shape, stored in tensors:
        entry = struct.pack("<H", len(name.encode())) + name.encode() + bytes([code, len(shape)])
        entries.append((name, entry + struct.pack(f"<{len(shape) + 2}Q", *shape, len(data), len(stored))))
        data += _padded(stored)
    index = _padded(b"".join(entry for _, entry in sorted(entries, key=lambda pair: pair[0])))
    start = 64 + len(_padded(metadata))
    head = struct.pack(
        "<4sBBHIQIQQ", magic, 2, 0, flags, len(entries), 64, len(metadata), start, start + len(index)
    )
    crc = zlib.crc32(head + bytes(20)) if header_crc else 0
    body = head + struct.pack("<I20x", crc) + _padded(metadata) + index + data
    return with_crc(body) if footer else body


def cuts(data):
    return (data[:length] for length in range(len(data)))


def flips(data):
    for at in range(len(data)):
        for mask in (0x01, 0xFF):
            yield data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]


def survivors(files, **options):
    """The values of those of `files` that load. Every other one must raise an AprError."""
    values = []
    for data in files:
        try:
            values.append(apr.load_from_bytes(data, **options))
        except apr.AprError:
            continue
    return values
