"""What a release makes by default, and with an importance matrix, adapters, a name, a dry run or a gate."""

import hashlib
import json
import os
import shlex

import numpy as np
import pytest

import apr
from apr.releases import folder as folder_module
from apr.releases.usual import usual_recipes
from apr.tensors.source import Source, Tensor
from tests import tiny
from tests.decoders import TEXT
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.releases.releases import (
    STEM,
    card_of,
    contents,
    listed,
    measure_as,
    release,
    rows,
    write_adapter,
    write_model,
)
from tests.tiny import Gguf

pytestmark = pytest.mark.usefixtures("fixed_clock")


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / STEM)


def labels(out):
    return [name.rpartition("-")[2].partition(".")[0] for name in rows(out)]


def write_imatrix(path, seed=0):
    parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    generator = np.random.default_rng(seed)
    names = [f"blk.{layer}.{part}.weight" for layer in range(2) for part in parts]
    return tiny.write_imatrix(path, {name: (generator.random((1, 256)) ** 4, [[9]]) for name in names})


@pytest.mark.parametrize(
    ("billions", "guided", "lowest"),
    [
        (0.5, False, "Q4_K_M"),
        (0.5, True, "IQ3_M"),
        (8, False, "Q3_K_M"),
        (8, True, "IQ2_M"),
        (70, False, "Q2_K"),
    ],
)
def test_a_larger_model_gets_fewer_bits(billions, guided, lowest):
    source = Source(name="", format="", tensors={"w": Tensor("F16", (int(billions * 1e9),), None)})
    recipes = usual_recipes(source, None, guided=guided)
    assert (recipes[0], recipes[-1]) == ("Q8_0", lowest)


def test_the_usual_ladder_has_only_files_that_save_something(model, tmp_path):
    assert labels(release(model, quantize=None)) == ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M"]
    narrow = tiny.write_folder(tmp_path / "Narrow", *tiny.decoder(width=96, inner=160))  # Q6_K falls back.
    assert "Q6_K" not in labels(release(narrow, "narrow", quantize=None))
    apr.convert(model, tmp_path / "m.gguf", quantize="q5_k_s")
    with pytest.warns(UserWarning, match="already quantized"):
        assert labels(release(tmp_path / "m.gguf", "again", quantize=None)) == ["Q5_K_M", "Q4_K_M"]


@pytest.mark.parametrize("kind", ["gguf", "apr"])
def test_with_a_matrix_and_an_adapter_each_file_is_what_convert_writes(model, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("apr.tensors.data.Data.step", 3072)  # Pieces of this size would end within rows.
    shared = {"imatrix": write_imatrix(tmp_path / "i.gguf"), "lora": (write_adapter(tmp_path / "sql"), 0.5)}
    out = release(model, quantize="q4_k_m,q4_0", target_size="5bpw", format=kind, **shared)
    for label, choice in (("Q4_K_M", "quantize"), ("Q4_0", "quantize"), ("5bpw", "target_size")):
        apr.convert(model, alone := tmp_path / f"alone.{kind}", **shared, **{choice: label}, sync=False)
        assert (out / f"{STEM}-sql-{label}.{kind}").read_bytes() == alone.read_bytes()
    text = card_of(out).text
    assert "The importance matrix i.gguf guided every model here" in text
    assert "--lora sql:0.5 --imatrix i.gguf" in text
    assert str(tmp_path) not in text + (out / ".apr-release.json").read_text()
    assert len(listed(release(model, quantize="q8_0", format=kind, lora=shared["lora"]))) == 4


def test_work_from_another_matrix_is_not_used(model, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    options = {"quantize": "q4_0", "imatrix": write_imatrix(tmp_path / "i.gguf")}
    with monkeypatch.context() as patch:
        patch.setattr(folder_module.Folder, "finish", stop)
        with pytest.raises(KeyboardInterrupt):
            release(model, **options)
    write_imatrix(tmp_path / "i.gguf", seed=1)
    assert contents(release(model, **options)) == contents(release(model, "whole", **options))
    write_imatrix(tmp_path / "i.gguf", seed=2)
    with pytest.raises(FileExistsError, match="without that importance matrix"):
        release(model, **options)


def test_a_tuned_model_is_not_taken_for_its_base_on_the_hub(tmp_path):
    base = write_model(tmp_path / f"models--zoo--{STEM}/snapshots/0a1b")
    data = card_of(release(base, quantize="q8_0", lora=write_adapter(tmp_path / "sql"))).data
    assert (data.base_model, data.base_model_relation) == (f"zoo/{STEM}", "finetune")
    with pytest.raises(FileExistsError, match="other weights"):
        release(base, quantize="q8_0")


def test_a_name_names_the_files_the_model_and_the_repository(model):
    out = release(model, quantize="q8_0", name="me/Tuned-1B-GGUF")
    assert Gguf(out / "Tuned-1B-Q8_0.gguf")["general.name"] == "Tuned-1B"
    card = card_of(release(model, quantize="q4_0", name="Tuned-1B"))
    assert "hf download me/Tuned-1B-GGUF Tuned-1B-Q4_0.gguf" in card.text
    assert "-q q8_0,q4_0 --name Tuned-1B\n" in card.text
    assert card.data.base_model is None


def test_a_name_does_not_change_how_llama_cpp_tokenizes(model, tmp_path):
    apr.convert(model, tmp_path / "m.gguf")
    out = release(tmp_path / "m.gguf", quantize="q8_0", name="my-phi3")
    assert Gguf(out / "my-phi3-Q8_0.gguf")["general.name"] == Gguf(tmp_path / "m.gguf")["general.name"]


def test_a_dry_run_gives_the_sizes_and_the_refusals_and_writes_nothing(model, run, tmp_path):
    flags = "release", model, "new/out", "-q", "q8_0,q4_0", "--no-sync"
    planned = json.loads(run(*flags, "--dry-run", "--json").stdout)["planned"]
    assert os.listdir(tmp_path) == [STEM]
    run(*flags)
    out = tmp_path / "new/out"
    assert {file["name"]: file["size"] for file in planned} == {
        n: (out / n).stat().st_size for n in listed(out)
    }

    (out / f"{STEM}-Q4_0.gguf").write_bytes(b"cut short")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert run(*flags, "--dry-run").stdout.count("(there already)") == 1
    assert "is damaged" in run("release", model, out, "-q", "q5_0", "--dry-run", code=1).stderr
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_the_gate_has_its_own_exit_code_and_a_verdict(model, run, monkeypatch, tmp_path):
    measure_as(monkeypatch, {"Q8_0": 0.001, "Q4_1": 0.3, "Q4_0": 0.2})
    flags = "release", model, "out", "-q", "q8_0,q4_1,q4_0", "--no-sync", "--max-kl"
    assert "measuring the files takes more time" in run(*flags, 0.25, "--dry-run").stdout
    failed = run(*flags, 0.25, "--json", code=3)
    result, name = json.loads(failed.stdout), f"{STEM}-Q4_1.gguf"
    assert f"{name}: its KL divergence, 0.3, is above 0.25" in failed.stderr
    assert result["verdict"] == {"passed": False, "max_kl": 0.25, "failed": [name]}
    assert (result["ok"], result["upload"]) == (False, None)
    assert [(each["evaluation"]["kl"], each["beaten_by"]) for each in result["models"]] == [
        (0.001, None),
        (0.3, f"{STEM}-Q4_0.gguf"),
        (0.2, None),
    ]
    assert result["contents"] == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in contents(tmp_path / "out").items()
    }
    assert "hf upload" not in run(*flags, 0.25, code=3).output
    assert json.loads(run(*flags, 0.3, "--json").stdout)["verdict"]["passed"]
    assert "0 or more" in run(*flags, "nan", code=2).stderr


def test_neither_a_dry_run_nor_a_failed_gate_uploads_to_a_url(model, run, monkeypatch, tmp_path, keys):
    import fsspec

    monkeypatch.setenv("APR_UPLOAD_DIR", str(tmp_path))
    measure_as(monkeypatch, {"Q8_0": 0.2})
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out"
    flags = "release", model, url, "-q", "q8_0", "--sign", keys / "signer.key", "--no-sync"
    run(*flags, "--dry-run")
    run(*flags, "--max-kl", 0.1, code=3)
    assert store.find(url) == []
    assert "hf upload" not in run(*flags, "--max-kl", 0.3).output
    store.get(url, str(tmp_path / "fetched"), recursive=True)
    assert apr.verify(tmp_path / "fetched", trust=keys / "signer.pub").trusted


@pytest.mark.parametrize("stray", [".old.gguf.bad", "me.key"])
def test_the_last_line_uploads_the_release_and_nothing_else(model, run, tmp_path, monkeypatch, stray):
    from click.testing import CliRunner
    from huggingface_hub import HfApi
    from huggingface_hub.cli.hf import app
    from huggingface_hub.utils import filter_repo_objects

    (out := tmp_path / "my out").mkdir()
    (out / stray).write_text("Private")
    line = run("release", model, "my out", "-q", "q8_0", "--name", "me/Cat", "--no-sync").stdout.splitlines()[
        -1
    ]
    uploaded = {}

    def upload_folder(_, *, repo_id, folder_path, path_in_repo, allow_patterns, ignore_patterns, **__):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        uploaded[repo_id, path_in_repo] = set(filter_repo_objects(os.listdir(folder_path), **patterns))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(HfApi, "create_repo", lambda _, repo_id, **__: type("Url", (), {"repo_id": repo_id}))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert uploaded == {("me/Cat-GGUF", "."): {"Cat-Q8_0.gguf", "README.md", "SHA256SUMS"}}


@pytest.mark.models
def test_a_calibrated_release_is_compared_with_plain_files(torch, tmp_path, run, monkeypatch):
    from matplotlib.figure import Figure

    save_tiny_model(model := tmp_path / STEM, TINY["qwen3"])
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    flags = "release", model, "out", "-q", "q4_0,f16", "--calibrate", "text.txt", "--threads", 1, "--json"
    assert json.loads(run(*flags, "--dry-run").stdout)["estimate"]["seconds"] > 0
    assert not (tmp_path / "out").exists()

    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda *given, **more: figures.append(given[0]) or save(*given, **more)
    )
    exact, rounded = json.loads(run(*flags, "--text", "text.txt", "--tokens", 512).stdout)["models"]
    apr.convert(model, "plain.gguf", quantize="q4_0")
    (plain,) = apr.evaluate(model, "plain.gguf", text="text.txt", tokens=512, threads=1)
    assert (exact["plain"], rounded["plain"]["kl"]) == (None, pytest.approx(plain.kl))
    assert f"Rounded plainly, it has {plain.kl:.5f}" in card_of(tmp_path / "out").text
    drawn = [tuple(point) for line in figures[0].axes[0].lines for point in line.get_xydata()]
    assert pytest.approx((plain.size / 1e6, plain.kl)) in drawn
    assert not list((tmp_path / "out").rglob("plain*"))


@pytest.mark.models
@pytest.mark.parametrize("base", ["folder", "base.gguf"])
def test_a_tuned_model_is_measured_against_the_merged_one(torch, tmp_path, run, base):
    save_tiny_model(tmp_path / "folder", TINY["llama2"])
    apr.convert(tmp_path / "folder", tmp_path / "base.gguf")
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    write_adapter(tmp_path / "sql", width=64)
    flags = "-q", "f32", "--lora", "sql:100", "--text", "text.txt", "--tokens", 512, "--threads", 1
    run("release", base, "out", *flags, "--max-kl", 0.005)
    (beside_base,) = apr.evaluate(
        "folder", next((tmp_path / "out").glob("*.gguf")), text="text.txt", tokens=512
    )
    assert beside_base.kl > 0.05
