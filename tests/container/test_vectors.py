"""The conformance vectors of the streamed layout, which an independent implementation wrote."""

import hashlib
import json

import pytest

import apr
from apr.security import Identity
from tests.support import VECTORS, raw

SUITE = json.loads((VECTORS / "vectors.json").read_text())
OPTIONS = {
    "trust": VECTORS / "test-signer.pub",
    "password": SUITE["password"],
    "identity": Identity(bytes.fromhex(SUITE["identity_hex"])),
}


def cases(kind, keep=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(keep, SUITE[kind])), ids=lambda case: case["file"])


def options_of(case):
    return {name: OPTIONS[name] for name in case["with"]}


@cases("valid", lambda case: case["contents"] in ("tensors", "nothing"))
@pytest.mark.parametrize("load", [apr.load, apr.load_mmap])
def test_a_valid_file_gives_its_contents(case, load):
    file, options = VECTORS / case["file"], options_of(case)
    tensors, contents = load(file, **options), SUITE["contents"][case["contents"]]
    assert list(tensors) == [item["name"] for item in contents if "name" in item]
    with apr.open(file, **options) as reader:
        described = {tensor.name: tensor for tensor in reader.info.tensors}
        for item in contents:
            if "alias" in item:
                assert tensors[item["name"]] is tensors[item["alias"]]
                continue
            data = reader.read_file(item["file"]) if "file" in item else raw(tensors[item["name"]])
            assert hashlib.sha256(data).hexdigest() == item["sha256"]
            if info := described.get(item.get("name")):
                assert (info.dtype, list(info.shape)) == (item["dtype"], item["shape"])
                assert info.exact == item.get("exact", False)
        assert reader.metadata.to_dict() == SUITE["metadata"][case["metadata"]]


@cases("valid")
def test_a_valid_file_verifies_with_and_without_keys(case):
    assert apr.verify(VECTORS / case["file"], **options_of(case)).trusted == ("trust" in case["with"])
    assert not apr.verify(VECTORS / case["file"]).trusted


@cases("invalid")
def test_an_invalid_file_raises_its_error(case):
    file, options, error = VECTORS / case["file"], options_of(case), getattr(apr, case["error"])
    with pytest.raises(error, match=case["file"]):
        apr.verify(file, **options)
    for load in (apr.load, apr.load_mmap):
        if case["loads"]:
            assert load(file, **options)
        else:
            with pytest.raises(error):
                load(file, **options)
