import copy
import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from apr.constants import VERSION, ModelType
from apr.errors import FormatError
from apr.metadata import (
    DistillationInfo,
    DistillationParams,
    DistillMethod,
    LicenseInfo,
    LicenseTier,
    Metadata,
    ModelCard,
    TeacherProvenance,
    TrainingInfo,
)
from apr.metadata.core import stamped
from apr.metadata.record import variant_name
from apr.metadata.summary import describe

FULL = json.loads((Path(__file__).parents[1] / "data/vectors/vectors.json").read_text())["metadata"]["full"]


def changed(path, value):
    mapping = inner = copy.deepcopy(FULL)
    *parents, last = path.split(".")
    for key in parents:
        inner = inner[key]
    inner[last] = value
    return mapping


def licence(expiry):
    return LicenseInfo(uuid="u", hash="h", tier=LicenseTier.TEAM, expiry=expiry)


def test_every_key_is_typed():
    metadata = Metadata.from_dict(FULL)
    assert metadata.training == TrainingInfo(samples=1000, duration_ms=250, source="synthetic")
    assert metadata.distillation_info.method is DistillMethod.PROGRESSIVE
    assert metadata.distillation_info.teacher.model_type is ModelType.NEURAL_SEQUENTIAL
    assert metadata.distillation_info.layer_mapping[0].teacher_layer == 2
    assert metadata.license.tier is LicenseTier.TEAM
    assert metadata.model_card.extra == {"language": "en"}
    assert metadata.extra == {"key_from_a_later_writer": [1, 2]}
    assert metadata.to_dict() == FULL


@pytest.mark.parametrize(
    "parent",
    [
        "training",
        "license",
        "distillation_info.teacher",
        "distillation_info.params",
        "model_card.training_data",
    ],
)
@pytest.mark.parametrize("key", ["later", "extra"])
def test_unknown_keys_are_kept_at_every_level(parent, key):
    mapping = changed(f"{parent}.{key}", {"a": None})
    assert Metadata.from_dict(mapping).to_dict() == mapping


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model_name", 1),
        ("custom", []),
        ("training", "much"),
        ("training.samples", -1),
        ("training.samples", True),
        ("license.tier", "Gold"),
        ("license.seats", 2**32),
        ("license.uuid", None),
        ("distillation_info.teacher.model_type", 32),
        ("distillation_info.layer_mapping", {}),
        ("model_card.target_hardware", "cpu"),
    ],
)
def test_a_bad_key_in_a_file_is_named(path, value):
    with pytest.raises(FormatError, match=path):
        Metadata.from_dict(changed(path, value))


@pytest.mark.parametrize(
    ("metadata", "path"),
    [
        (Metadata(metrics={"loss": [b""]}), r"metrics\.loss\[0\]"),
        (Metadata(training=TrainingInfo(samples=1.5)), r"training\.samples"),
        (Metadata(model_card=ModelCard(model_id="m", extra={"name": "n"})), r"model_card\.name"),
        (Metadata(license="MIT"), "license must be a map with the keys of LicenseInfo"),
    ],
)
def test_a_value_that_cannot_be_saved_is_named(metadata, path):
    with pytest.raises((TypeError, ValueError), match=path):
        metadata.to_dict()


def test_an_ensemble_with_numpy_scalars():
    member = TeacherProvenance(hash="b", model_type=ModelType.KMEANS, param_count=np.int64(7))
    info = DistillationInfo(
        method=DistillMethod.ENSEMBLE,
        teacher=TeacherProvenance(
            hash="a", model_type=ModelType.PCA, param_count=1, ensemble_teachers=[member]
        ),
        params=DistillationParams(temperature=np.float32(2), alpha=1, epochs=np.uint8(3)),
    )
    mapping = json.loads(json.dumps(info.to_dict()))
    assert mapping["teacher"]["ensemble_teachers"] == [
        {"hash": "b", "model_type": "KMeans", "param_count": 7}
    ]
    assert DistillationInfo.from_dict(mapping) == info
    assert ("teacher[0]", "KMeans, 7 parameters") in describe(Metadata(distillation_info=info))


def test_model_types_are_spelt_as_in_rust():
    assert " ".join(map(variant_name, ModelType)) == (
        "LinearRegression LogisticRegression DecisionTree RandomForest GradientBoosting KMeans Pca "
        "NaiveBayes Knn Svm NgramLm Tfidf CountVectorizer NeuralSequential NeuralCustom ContentRecommender "
        "MixtureOfExperts Custom"
    )


def test_shards_are_never_copied():
    assert Metadata.from_dict({"shards": []}).to_dict() == {}


def test_stamping(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    undated = Metadata(model_card=ModelCard(model_id="m", created_at=""))
    written = stamped(undated)
    assert (written.created_at, written.aprender_version) == ("1700000000", f"apr {VERSION}")
    assert written.model_card.created_at == "2023-11-14T22:13:20Z"
    assert (undated.created_at, undated.model_card.created_at) == (None, "")
    assert stamped(Metadata(created_at="yesterday")).created_at == "yesterday"
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "soon")
    with pytest.raises(ValueError, match="SOURCE_DATE_EPOCH"):
        stamped(undated)


@pytest.mark.parametrize(
    ("expiry", "shown"),
    [
        ("2001-01-01", "2001-01-01 (EXPIRED)"),
        ("2001-01-01T00:00:00+02:00", "2001-01-01T00:00:00+02:00 (EXPIRED)"),
        ("9999-12-31T00:00:00Z", "9999-12-31T00:00:00Z"),
        ("never", "never (not an ISO 8601 date)"),
    ],
)
def test_an_expired_licence_is_marked(expiry, shown):
    assert dict(describe(Metadata(license=licence(expiry))))["license.expiry"] == shown


def test_a_licence_lasts_through_its_last_day():
    assert not licence(datetime.now(UTC).date().isoformat()).expired
    assert not licence(None).expired


def test_the_summary_shows_everything():
    rows = dict(describe(Metadata.from_dict(FULL)))
    assert rows["created"] == "2023-11-14T22:13:20Z"
    assert rows["teacher"] == "NeuralSequential, 7,000,000,000 parameters"
    assert rows["student layer 0"] == "from teacher layer 2, weight 0.5"
    assert rows["custom.vocab"] == '["<pad>", "the"]'
    for label in ("training.source", "metrics.accuracy", "license.seats", "card.training_data.samples"):
        assert label in rows


def test_the_summary_abbreviates():
    custom = {"vocab": ["token"] * 50_000, "text": "word\n" * 9999} | {str(at): at for at in range(999)}
    rows = dict(describe(Metadata(custom=custom)))
    assert rows["custom.vocab"].endswith("... 50,000 in all]")
    assert len(rows) < 50
    assert all(len(text) < 150 and "\n" not in text for text in rows.values())
