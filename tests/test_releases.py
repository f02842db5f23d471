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


@pytest.mark.parametrize(
    "folder", sorted(DATA.glob("releases/*/signed-release")), ids=lambda folder: folder.parent.name
)
def test_a_signed_release_still_verifies(folder):
    assert apr.verify(folder, trust=KEYS["trust"]).trusted


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:Trying to unpickle")  # scikit-learn's warning about another version
@pytest.mark.parametrize(
    "file", sorted(DATA.glob("releases/*/estimator.apr")), ids=lambda file: file.parent.name
)
def test_a_released_estimator_still_predicts(file):
    """It was fitted to y = 1 + 2a - 3b."""
    import apr.sklearn

    estimator = apr.sklearn.load(file, apr.ModelType.LINEAR_REGRESSION, trust=KEYS["trust"])
    assert estimator.predict([[2, 5]]) == pytest.approx([-10])
