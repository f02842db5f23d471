"""Calibrating, evaluating and making an importance matrix on two workers of a real cluster."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import apr
from tests.calibration.test_encoder import CALIBRATED, UNSEEN
from tests.dask_cluster import dask_cluster
from tests.decoders import TEXT, save_decoder
from tests.mapping.tiny_encoders import ENCODERS, save_tiny_encoder
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.tiny import Gguf

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("dask")) as started:
        yield started


@pytest.fixture
def client(cluster):
    import distributed

    with distributed.Client(cluster[0]) as connected:
        yield connected


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_two_workers_lose_as_little_as_one_process(tmp_path, client, family):
    save_decoder(model := tmp_path / "model", family)
    apr.convert(model, tmp_path / "here.apr", **CALIBRATED)
    apr.convert(model, tmp_path / "there.apr", **CALIBRATED, executor=client.get_executor())
    files = [tmp_path / "here.apr", tmp_path / "there.apr"]
    here, there = apr.evaluate(model, files, text=[UNSEEN], tokens=2048, threads=1)
    assert there.kl == pytest.approx(here.kl, rel=0.1)
    assert not [name for name in os.listdir(tmp_path) if "calibration" in name]


def test_an_embedding_model_on_two_workers(tmp_path, client):
    model, executor = save_tiny_encoder(tmp_path / "model", ENCODERS["bert-mean"]), client.get_executor()
    options = {
        "quantize": "q4_0",
        "calibration": True,
        "calibration_tokens": 2048,
        "threads": 1,
        "sync": False,
    }
    apr.convert(model, tmp_path / "here.apr", **options)
    apr.convert(model, tmp_path / "there.apr", **options, executor=executor)
    (here,) = apr.evaluate(model, tmp_path / "here.apr", threads=1)
    same, there = apr.evaluate(model, [tmp_path / "here.apr", tmp_path / "there.apr"], executor=executor)
    assert 1 - same.cosine == pytest.approx(1 - here.cosine, rel=1e-3)
    assert 1 - there.cosine == pytest.approx(1 - here.cosine, rel=0.3)


def test_encrypted_output(tmp_path, client, keys):
    save_decoder(model := tmp_path / "model", tie_word_embeddings=True)
    options = CALIBRATED | {"executor": client.get_executor()}
    apr.convert(model, tmp_path / "clear.apr", **options)
    apr.convert(model, tmp_path / "locked.apr", **options, recipients=keys / "alice.pub")
    locked = apr.load(tmp_path / "locked.apr", dtype="f32", identity=keys.alice)
    np.testing.assert_equal(locked, apr.load(tmp_path / "clear.apr", dtype="f32"))


def test_the_commands_give_the_figures_of_one_process(run, tmp_path, cluster):
    save_decoder(tmp_path / "model", "mixtral")
    (tmp_path / "text.txt").write_text(TEXT[:1000], "utf-8")
    run("convert", "model", "m.gguf", "-q", "q4_0")
    there = ("--cluster", cluster[0])
    run("imatrix", "model", "text.txt", "here.gguf")
    run("imatrix", "model", "text.txt", "there.gguf", *there)
    expected, found = (Gguf(tmp_path / name).tensors for name in ("here.gguf", "there.gguf"))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-2)
    evaluating = ("eval", "model", "m.gguf", "--text", "text.txt", "--runtime", "torch")
    assert run(*evaluating, *there).stdout == run(*evaluating).stdout


def test_a_calibrated_and_measured_release(run, tmp_path, cluster):
    save_tiny_model(tmp_path / "model", TINY["qwen3"])
    (tmp_path / "text.txt").write_text(TEXT + UNSEEN, "utf-8")
    flags = (
        "-q",
        "q4_0",
        "--target-size",
        "7bpw",
        "--calibrate",
        "text.txt",
        "--text",
        "text.txt",
        "--threads",
        1,
    )
    run("release", "model", "here", *flags)
    run("release", "model", "there", *flags, "--cluster", cluster[0])
    here, there = (
        [*map(float, re.findall(r'"kl": ?([\d.e-]+)', (tmp_path / name / ".apr-release.json").read_text()))]
        for name in ("here", "there")
    )
    assert len(here) == 4  # Each file is measured beside its plain form.
    assert there == pytest.approx(here, rel=0.2)


def test_an_error_on_a_worker_keeps_its_words(tmp_path, client):
    model = save_decoder(tmp_path / "model")
    model.model.layers[2].mlp.up_proj.weight.fill_(np.inf)
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(apr.QuantizationError, match="layer 2 is not finite"):
        apr.convert(tmp_path / "model", tmp_path / "m.apr", **CALIBRATED, executor=client.get_executor())
    assert os.listdir(tmp_path) == ["model"]


def test_only_dask_can_run_a_model(tmp_path):
    save_decoder(tmp_path)
    with ThreadPoolExecutor() as pool, pytest.raises(TypeError, match="Dask"):
        apr.imatrix(tmp_path, [TEXT], tmp_path / "i.gguf", executor=pool)


def test_a_killed_worker_costs_only_its_own_work(tmp_path, cluster, client, monkeypatch):
    """The worker dies in the middle of a layer. This test comes last, since it leaves only the other."""
    from apr.calibration import encoder

    save_decoder(model := tmp_path / "model", tie_word_embeddings=True)
    options, victim = CALIBRATED | {"executor": client.get_executor()}, cluster[1][1]
    total, sums, fatal = encoder._total, [], None

    def counted(hessians):
        sums.append(total(hessians))
        if len(sums) == fatal:
            victim.kill()
        return sums[-1]

    monkeypatch.setattr(encoder, "_total", counted)
    apr.convert(model, tmp_path / "whole.apr", **options)
    undisturbed, fatal = len(sums), len(sums) + 11
    apr.convert(model, tmp_path / "m.apr", **options)
    assert victim.wait() == -signal.SIGKILL
    assert len(sums) == 2 * undisturbed  # No group was measured again.
    np.testing.assert_equal(*(apr.load(tmp_path / name, dtype="f32") for name in ("m.apr", "whole.apr")))


def test_the_workers_write_the_text(tmp_path, client, monkeypatch):
    save_decoder(model := tmp_path / "model")
    monkeypatch.setattr("apr.texts.samples._MOST_IN_A_BATCH", 20)
    options = CALIBRATED | {"calibration": True}
    apr.convert(model, tmp_path / "here.apr", **options)
    monkeypatch.setattr("apr.texts.writer.TokenGenerator.start", lambda *_: pytest.fail("written here"))
    apr.convert(model, tmp_path / "there.apr", **options, executor=client.get_executor())
    here, there = (apr.inspect(tmp_path / name).metadata.custom for name in ("here.apr", "there.apr"))
    assert there["quantize.calibration.sha256"] == here["quantize.calibration.sha256"]
