"""Every statement of a release's card is true: of the model, its source, its licence and its files."""

import os

import numpy as np
import pytest

import apr
from tests.decoders import TEXT, save_decoder
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.releases.releases import STEM, card_of, contents, listed, release, rows, write_adapter, write_model
from tests.tiny import Gguf

CACHED = f"models--zoo--{STEM}/snapshots/0a1b"
HOUSE = "---\nlicense: other\nlicense_name: house\nlicense_link: LICENSE\n---\n"


def lineage(out):
    data = card_of(out).data.to_dict()
    return data.get("base_model"), data.get("base_model_relation")


@pytest.mark.parametrize(
    ("base_as", "merged_as"),
    [(None, "m/"), (None, "m.gguf"), ("base.apr", "m.apr"), ("base.gguf", "m.gguf"), ("base.gguf", "m/")],
)
def test_a_merged_model_is_told_from_its_base(tmp_path, base_as, merged_as):
    base = write_model(tmp_path / CACHED, _name_or_path=f"zoo/{STEM}")
    if base_as:
        apr.convert(base, tmp_path / base_as, sync=False)
        base = tmp_path / base_as
    apr.convert(base, f"{tmp_path}/{merged_as}", lora=write_adapter(tmp_path / "sql"), sync=False)
    out = release(tmp_path / merged_as, quantize="q8_0")
    assert listed(out) == {f"{STEM}-sql-Q8_0.gguf"}
    assert (*lineage(out), card_of(out).data.license) == (f"zoo/{STEM}", "finetune", "mit")
    assert "with sql merged into it" in card_of(out).text
    file = Gguf(next(out.glob("*.gguf")))
    assert file["general.name"].endswith("Instruct Sql")
    assert file["general.base_model.0.repo_url"] == f"https://huggingface.co/zoo/{STEM}"
    assert "general.organization" not in file.kinds


def test_a_folder_with_a_model_and_its_adapter_is_a_fine_tune(tmp_path):
    out = release(write_adapter(write_model(tmp_path / STEM)), quantize="q8_0")
    assert (listed(out), lineage(out)) == ({f"{STEM}-tuned-Q8_0.gguf"}, (None, None))
    assert f"a fine-tune: {STEM}, with the adapter in its folder merged" in card_of(out).text


def test_an_adapter_s_licence_applies_too(tmp_path):
    base = write_model(tmp_path / STEM, {"LICENSE": "Of the base"})
    files = {"README.md": "---\nlicense: cc-by-nc-4.0\n---\n", "LICENSE": "Of the adapter"}
    apr.convert(base, tmp_path / "m.apr", lora=write_adapter(tmp_path / "sql", files))
    data = card_of(out := release(tmp_path / "m.apr", quantize="q8_0")).data
    assert (data.license, data.license_name) == ("other", "mit-and-cc-by-nc-4.0")
    assert {path.read_text() for path in out.glob("LICENSE*")} == {"Of the base", "Of the adapter"}


@pytest.mark.parametrize(
    ("folder", "card", "stem", "expected"),
    [
        (CACHED, "base_model: zoo/Base-1M", STEM, (f"zoo/{STEM}", "quantized")),
        ("Helper-1M", "", "Helper-1M", (None, None)),
        ("Helper-1M", "base_model: zoo/Base-1M", "Helper-1M", ("zoo/Base-1M", "finetune")),
        ("Helper-1M", "base_model: [a/b, c/d]", "Helper-1M", (["a/b", "c/d"], "merge")),
        ("Helper-1M", "base_model: ./my models/x", "Helper-1M", (None, None)),
        ("checkpoint-500", "", "Base-1M-checkpoint-500", (None, None)),
        ("output", "", "Base-1M-output", (None, None)),
    ],
)
def test_the_base_model_is_never_invented(tmp_path, folder, card, stem, expected):
    files = {"README.md": f"---\n{card}\n---\n"}
    out = release(write_model(tmp_path / folder, files, _name_or_path="zoo/Base-1M"), quantize="q8_0")
    assert (listed(out), lineage(out)) == ({f"{stem}-Q8_0.gguf"}, expected)


def test_the_licence_s_files_go_with_the_release(tmp_path):
    model = write_model(tmp_path / STEM, {"README.md": HOUSE, "LICENSE": "Terms", "NOTICE.txt": "Credit"})
    card = card_of(out := release(model, quantize="q8_0"))
    assert ((out / "LICENSE").read_text(), (out / "NOTICE.txt").read_text()) == ("Terms", "Credit")
    assert (card.data.license, card.data.license_name, card.data.license_link) == (
        "other",
        "house",
        "LICENSE",
    )

    (out / "LICENSE").write_text("Mine")
    link = card_of(release(model, quantize="q8_0")).data.license_link
    assert ((out / "LICENSE").read_text(), (out / link).read_text()) == ("Mine", "Terms")


def test_the_file_that_a_card_links_as_its_licence_goes_too(tmp_path):
    files = {"README.md": HOUSE.replace("LICENSE", "TERMS.md"), "TERMS.md": "Terms"}
    out = release(write_model(tmp_path / STEM, files), quantize="q8_0")
    assert (out / card_of(out).data.license_link).read_text() == "Terms"


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("Apache-2.0", ("apache-2.0", None)),
        ("[mit, cc0-1.0]", (["mit", "cc0-1.0"], None)),
        ("My Own!", ("other", "my-own")),
    ],
)
def test_a_licence_is_stated_in_a_form_that_the_hub_takes(tmp_path, stated, expected):
    apr.convert(
        write_model(tmp_path / STEM, {"README.md": f"---\nlicense: {stated}\n---\n"}), tmp_path / "m.gguf"
    )
    data = card_of(release(tmp_path / "m.gguf", quantize="q8_0")).data
    assert (data.license, data.license_name) == expected


@pytest.mark.parametrize("source", ["m.gguf", "m.apr"])
def test_a_quantized_source_is_named(tmp_path, source):
    apr.convert(model := write_model(tmp_path / STEM), tmp_path / source, quantize="q4_0")
    assert "already quantized (Q4_0)" in card_of(release(tmp_path / source, quantize="f16")).text
    assert "quantized" not in card_of(release(model, "plain", quantize="f16")).text


@pytest.mark.filterwarnings("ignore:already quantized")
def test_a_packed_checkpoint_is_named_and_can_be_added_to(tmp_path):
    from tests.checkpoints.test_lora import FORMS, write_llama

    packed, _ = write_llama(tmp_path, *next(FORMS[name] for name in FORMS if "gptq" in name))
    release(packed, quantize="q4_0")
    assert len(listed(out := release(packed, quantize="f16"))) == 2
    assert "already quantized (gptq)" in card_of(out).text


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"tokenizer.ggml.pre": "minicpm5"}, "Use llama.cpp b9445 or newer"),
        ({"llama.pooling_type": 3}, "-Q8_0.gguf --embedding\n"),
        ({"llama.attention.causal": False}, "-Q8_0.gguf --embedding --pooling mean\n"),
        ({"llama.pooling_type": 4}, "-Q8_0.gguf --reranking\n"),
    ],
)
def test_the_card_says_how_llama_cpp_runs_the_file(tmp_path, metadata, words):
    apr.convert(model := write_model(tmp_path / STEM), tmp_path / "m.gguf", metadata=metadata)
    assert words in card_of(release(tmp_path / "m.gguf", quantize="q8_0")).text
    assert words not in card_of(release(model, "plain", quantize="q8_0")).text


def test_bare_tensors_get_no_command_that_would_fail(tmp_path):
    apr.save({"w": np.ones((32, 32), np.float32)}, tmp_path / "m.apr")
    text = card_of(release(tmp_path / "m.apr", quantize="q8_0")).text
    assert "llama-server" not in text
    assert "llama.cpp cannot run" in text


@pytest.mark.models
def test_a_file_with_dead_logits_is_not_published(torch, tmp_path, monkeypatch):
    from apr.releases import making

    save_tiny_model(model := tmp_path / STEM, TINY["qwen3"])
    apr.convert(model, source := tmp_path / "m.gguf", dtype="f32")
    hash_files = making.hash_files

    def zeroing(folder, names, *rest):
        if "Q4_0" in names[0]:
            import gguf

            tensors = gguf.GGUFReader(os.path.join(folder, names[0]), "r+").tensors
            next(each for each in tensors if each.name == "output_norm.weight").data[:] = 0
        return hash_files(folder, names, *rest)

    monkeypatch.setattr(making, "hash_files", zeroing)
    options = {"text": [TEXT], "tokens": 512, "threads": 1}
    with pytest.raises(apr.QuantizationError, match="taken out of the release"):
        release(source, quantize="q4_0,q8_0", **options)
    out = release(source, quantize="q8_0", **options)
    assert {path.name for path in out.glob("*.gguf")} == listed(out) == set(rows(out))
    assert [row["Measured in"] for row in rows(out).values()] == ["llama.cpp"]


@pytest.mark.models
@pytest.mark.parametrize("key", [{"tokenizer.ggml.add_bos_token": True}, {"tokenizer.ggml.merges": ["x y"]}])
def test_a_file_with_other_token_ids_in_llama_cpp_is_not_published(torch, tmp_path, key):
    """The key reaches the GGUF file, while transformers tokenizes the source by its tokenizer.json."""
    save_decoder(tmp_path / STEM, num_hidden_layers=2)
    apr.convert(tmp_path / STEM, source := tmp_path / "m.apr", metadata=key)
    out = release(source, quantize="q8_0")
    [name] = listed(out)
    for _ in range(2):  # First it is there from the run that measured nothing, and then it is made anew.
        with pytest.raises(apr.ModelTypeError, match=r"other token ids .* taken out of the release"):
            release(source, quantize="q8_0", text=[TEXT], tokens=192, threads=1)
        assert contents(out) == {}
    assert (out / f".{name}.bad").exists()
