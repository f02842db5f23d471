"""Estimators in the streamed layout. scikit-learn is imported in each test, since the quick ones lack it."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest

import apr
from apr import ModelType
from tests.support import Anatomy, flipped, python

pytestmark = pytest.mark.models

X = np.random.default_rng(0).standard_normal((60, 4))
Y = (X[:, 0] + X[:, 1] > 0).astype(int)
TREE = "sklearn.tree._tree.Tree"


@pytest.fixture
def pipeline():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)


@pytest.fixture
def no_pickle(monkeypatch):
    for name in ("load", "loads", "dump", "dumps", "Pickler", "Unpickler"):
        monkeypatch.delattr(pickle, name)


def with_archive(entries, compression=zipfile.ZIP_STORED):
    """A file whose archive has these entries."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w", compression) as file:
        for name, content in entries.items():
            file.writestr(name, content)
    return io.BytesIO(apr.save_to_bytes({}, files={"estimator.skops": archive.getvalue()}))


def entries_of(estimator):
    import skops.io

    with zipfile.ZipFile(io.BytesIO(skops.io.dumps(estimator))) as file:
        return {name: file.read(name) for name in file.namelist()}


def test_a_protected_pipeline(pipeline, path, keys, request):
    save, load = apr.sklearn.save, apr.sklearn.load
    request.getfixturevalue("no_pickle")
    options = {"sign": keys.signer, "recipients": keys.alice.public_key, "compression": "zstd"}
    save(pipeline, path, metadata={"auc": 0.9}, quality_score=80, **options)

    access = {"trust": keys.signer.public_key, "identity": keys.alice}
    loaded = load(path, ModelType.LOGISTIC_REGRESSION, **access)
    assert np.array_equal(loaded.predict_proba(X), pipeline.predict_proba(X))
    info = apr.verify(path, **access)
    assert (info.metadata.custom, info.quality_score) == ({"auc": 0.9}, 80)
    assert info.compression == apr.Compression.ZSTD
    assert b"StandardScaler" not in path.read_bytes()

    with pytest.raises(apr.DecryptionError):
        load(path)
    with pytest.raises(apr.ModelTypeError, match="expected a model of type SVM"):
        load(path, ModelType.SVM, **access)
    data = path.read_bytes()
    anatomy = Anatomy(data)
    path.write_bytes(anatomy.mended(flipped(data, anatomy.chunks[0].start)))
    with pytest.raises(apr.SignatureError):
        load(path, **access)


def test_apr_save_takes_an_estimator_and_skops_reads_it(pipeline, path):
    import skops.io

    apr.save(pipeline, path)
    with apr.open(path) as file:
        assert np.array_equal(
            skops.io.loads(file.read_file("estimator.skops")).predict(X), pipeline.predict(X)
        )
    data = apr.save_to_bytes(pipeline, model_type=ModelType.CUSTOM)
    assert apr.sklearn.load(io.BytesIO(data), ModelType.CUSTOM).score(X, Y) == pipeline.score(X, Y)


def test_it_survives_the_commands(run, pipeline, path, keys):
    apr.save(pipeline, path)
    run("convert", path, "signed.apr", "--sign", keys / "signer.key", "--compress", "lz4")
    run("meta", "signed.apr", "--set", "owner=1", "--sign", keys / "signer.key")
    assert "estimator.skops" in run("inspect", "signed.apr").stdout
    assert apr.sklearn.load("signed.apr", trust=keys / "signer.pub").score(X, Y) == pipeline.score(X, Y)


def test_other_types_need_the_callers_trust(path):
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    from sklearn.tree._tree import Tree

    model = make_pipeline(FunctionTransformer(np.sort), RandomForestClassifier(3)).fit(X, Y)
    needed = ["numpy.sort", TREE]
    assert apr.save(model, path).notes == (f"loading it needs trusted={needed}",)
    for trusted in (None, [TREE]):
        with pytest.raises(apr.UnsupportedError) as caught:
            apr.sklearn.load(path, trusted=trusted)
        assert str(caught.value).endswith(f"trusted={needed}")
    for trusted in (True, TREE):
        with pytest.raises(TypeError, match="must be a list"):
            apr.sklearn.load(path, trusted=trusted)
    loaded = apr.sklearn.load(path, trusted=["numpy.sort", Tree])
    assert np.array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_an_archive_that_names_another_class_builds_nothing(tmp_path):
    """Building this object would make a file."""

    class MakesAFile:
        def __reduce__(self):
            return MakesAFile, (str(tmp_path / "made"), "w")

    schema = json.loads(entries_of(MakesAFile())["schema.json"]) | {"__module__": "io", "__class__": "FileIO"}
    with pytest.raises(apr.UnsupportedError, match=r"io\.FileIO"):
        apr.sklearn.load(with_archive({"schema.json": json.dumps(schema)}))
    assert not (tmp_path / "made").exists()
    apr.sklearn.load(with_archive({"schema.json": json.dumps(schema)}), trusted=["io.FileIO"]).close()
    assert (tmp_path / "made").exists()


def test_an_array_that_is_a_pickle_is_refused(pipeline):
    entries = entries_of(pipeline)
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    entries[next(name for name in entries if name.endswith(".npy"))] = pickled.getvalue()
    with pytest.raises(apr.FormatError, match="allow_pickle=False"):
        apr.sklearn.load(with_archive(entries))


def test_a_malformed_or_inflated_archive_is_refused():
    for entries in ({}, {"schema.json": "["}, {"schema.json": '{"protocol": 0}'}):
        with pytest.raises(apr.FormatError, match="skops cannot read"):
            apr.sklearn.load(with_archive(entries))
    with pytest.raises(apr.FormatError, match="not a zip file"):
        apr.sklearn.load(io.BytesIO(apr.save_to_bytes({}, files={"estimator.skops": b"text"})))
    with pytest.raises(apr.LimitError):
        apr.sklearn.load(with_archive({"schema.json": " " * 10**6}, zipfile.ZIP_DEFLATED), max_size=10**5)


def test_what_skops_could_not_read_again_is_not_written(path):
    from sklearn.preprocessing import FunctionTransformer

    with pytest.raises(apr.UnsupportedError, match=r"cannot hold this FunctionTransformer.*<lambda>"):
        apr.save(FunctionTransformer(lambda x: x).fit(X), path)
    assert not path.exists()


def test_a_key_that_is_false_stays_false():
    from sklearn.preprocessing import FunctionTransformer

    settings = {"python": {True: 2, False: 1}, "numpy": {np.False_: 3}, "text": {"false": 4}}
    file = io.BytesIO(apr.save_to_bytes(FunctionTransformer(kw_args=settings)))
    assert apr.sklearn.load(file).kw_args == settings


def test_an_estimator_is_never_taken_for_no_tensors(run, pipeline, path, tmp_path):
    for name, options in (("m.gguf", {}), ("m.safetensors", {}), ("m/", {}), ("m.apr", {"layout": "v2"})):
        with pytest.raises(ValueError, match="holds a scikit-learn estimator"):
            apr.save(pipeline, f"{tmp_path}/{name}", **options)
    apr.save(pipeline, path)
    run("convert", path, "m.gguf", code=2)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(apr.ModelTypeError, match=r"use apr\.sklearn\.load"):
        apr.load(path)


def test_tensors_are_not_taken_for_an_estimator(path):
    with pytest.raises(TypeError, match="not dict"):
        apr.sklearn.save({"weight": X}, path)
    apr.save({"weight": X}, path)
    with pytest.raises(apr.ModelTypeError, match="no estimator"):
        apr.sklearn.load(path)


def test_a_search_has_the_type_of_its_winner(pipeline):
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    search = GridSearchCV(pipeline, {"logisticregression": [SVC()]}, cv=2).fit(X, Y)
    assert apr.inspect_bytes(apr.save_to_bytes(search)).model_type == ModelType.SVM


def test_scikit_learn_is_imported_only_for_an_estimator_and_a_missing_extra_is_named():
    code = """
import sys, apr
apr.load_from_bytes(apr.save_to_bytes({}))
assert "sklearn" not in sys.modules and "sklearn" not in dir(apr)
sys.modules["sklearn"] = None
apr.sklearn
"""
    assert "comes with apr's 'sklearn' extra" in python(code, check=False).stderr


def test_diff_tells_two_estimators_apart(pipeline, run, keys):
    apr.save(pipeline, "a.apr")
    apr.save(pipeline.fit(X, 1 - Y), "b.apr")
    apr.convert("a.apr", "signed.apr", sign=keys.signer, compression="zstd")
    assert "1 identical" in run("diff", "a.apr", "signed.apr").stdout
    assert "1 different" in run("diff", "a.apr", "b.apr", code=1).stdout
