"""The second promise: files keep opening. Those under data/releases are never regenerated.

Each release's expected.json has digests of the arrays that were saved, not of what was read back.
"""

import hashlib
import json

import pytest

import apr
from apr.security import Identity, SigningKey
from tests.support import DATA, raw

SEED = bytes(range(32))
KEYS = {"trust": SigningKey(SEED).public_key, "identity": Identity(SEED), "password": "fixture"}
CASES = [
    pytest.param(listing.with_name(name), case, id=f"{listing.parent.name}/{name}")
    for listing in sorted(DATA.glob("releases/*/expected.json"))
    for name, case in json.loads(listing.read_text()).items()
]


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.mark.parametrize(("file", "case"), CASES)
def test_a_released_file_opens_whole(file, case):
    options = {name: KEYS[name] for name in case["with"]}
    metadata = apr.verify(file, **options).metadata
    assert (metadata.model_name, metadata.custom["vocab"]) == ("fixture", ["a", "é"])
    assert (metadata.metrics, metadata.model_card.license) == ({"f1": 0.5}, "MIT")
    loaded = apr.load(file, **options)
    if isinstance(loaded, bytes):
        assert digest(loaded) == case["contents"]
    else:
        found = {
            name: f"{item.dtype} {list(item.shape)} {digest(raw(item))}" for name, item in loaded.items()
        }
        assert found == case["contents"]
    with apr.open(file, **options) as reader:
        assert {path: digest(reader.read_file(path)) for path in case["files"]} == case["files"]


def test_every_layout_is_kept():
    formats = {apr.inspect(case.values[0]).format for case in CASES}
    assert formats >= {"streamed", "plain", "apr1", "v2"}
