"""The `general.` keys that come from the card, the names and generation_config.json."""

import itertools
import json
import random

import gguf
import pytest

import apr
from apr.mapping.model_names import name_keys, rounded_count
from apr.metadata import ModelCard
from tests.mapping import converter
from tests.tiny import Gguf, decoder, write_folder

CARD = """---
license: other
license_name: tiny-license
license_link: https://example.org/LICENSE
model_creator: Somebody
base_model:
- Qwen/Qwen3-4B-Instruct-2507
- https://huggingface.co/mistralai/Mistral-7B-v0.1
- https://example.org/weights
- gpt2
- name: By hand
  doi: 10.1000/182
datasets: allenai/c4
language:
- en
- no
tags: [chat, "a: b", "\u2192"]
pipeline_tag: text-generation
---
# A title that is not its name

Some text.
"""
NAMED = (
    "---\nname: My model\ndescription: Short\nversion: v2\nlicense: [mit, cc0-1.0]\n---\n# Title\n\nLong\n"
)
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}


def general(path):
    file = Gguf(path)
    names = [name for name in file.kinds if name.startswith("general.") and "quantization" not in name]
    return {name.removeprefix("general."): (file.kinds[name], file[name]) for name in names}


def values(path):
    return {name: value for name, (_, value) in general(path).items()}


@pytest.fixture
def convert(tmp_path):
    def run(name="tiny", files=None, settings=None, **options):
        config, weights = decoder()
        folder = write_folder(tmp_path / name, config | (settings or {}), weights, files)
        run.notes = " ".join(apr.convert(folder, tmp_path / f"{name}.gguf", **options).notes)
        return tmp_path / f"{name}.gguf"

    return run


def test_names_are_split_as_gguf_py_splits_them():
    words = "Llama qwen2.5 3 v0.1 iter2 7B 0_5b 7b1 8x7B A3B 128k mini XL Instruct lora fp16 Q4_K it 4bit "
    generator, split = random.Random(0), gguf.Metadata.get_model_id_components
    for _ in range(3000):
        name = "-".join(generator.choices(words.split(" "), k=generator.randint(1, 6)))
        model_id = generator.choice(["", "meta-llama/", "./", "two words/"]) + name
        weights = generator.choice([500_000_000, 7_000_000_000])
        name, owner, *parts = split(model_id, weights)
        titles = [gguf.Metadata.id_to_title(text or "") for text in (name, owner)]
        keys = ("name", "organization", "basename", "finetune", "version", "size_label")
        expected = {key: value for key, value in zip(keys, titles + parts, strict=True) if value}
        assert name_keys(model_id, weights) == expected, model_id


def test_counts_are_rounded_as_gguf_py_rounds_them():
    for digits, power in itertools.product((1, 4.9, 9.4, 9.6, 13.5, 999.7), range(1, 14)):
        count = int(digits * 10**power)
        assert rounded_count(count) == gguf.model_weight_count_rounded_notation(count)


@pytest.mark.models
@pytest.mark.parametrize(
    ("row", "name", "card", "path"),
    [
        ("llama3", "Tiny-Llama-3.1-120K-Instruct-v2", CARD, None),
        ("llama3", "output", None, "some-org/tiny-mini-chat"),
        ("granitemoe", "mixture", NAMED, "/a/long/path"),
    ],
)
def test_the_keys_equal_the_converters(tmp_path, row, name, card, path):
    from tests.mapping.tiny_models import TINY, save_tiny_model
    from tests.tokenizers.generated import edit

    folder = save_tiny_model(tmp_path / name, TINY[row])
    edit(folder / "generation_config.json", **SAMPLING, mirostat=2, min_p=0, sequence="top_k;top_p")
    if path:
        edit(folder / "config.json", _name_or_path=path)
    if card:
        (folder / "README.md").write_text(card, "utf-8")
    apr.convert(folder, tmp_path / "ours.gguf", dtype="float32")
    theirs = converter.convert(folder, tmp_path / "theirs.gguf", splitting_rule=TINY[row].tokenizer)
    assert general(tmp_path / "ours.gguf") == general(theirs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_card_as_people_save_it(convert, encoding):
    found = values(convert(files={"README.md": CARD.replace("\n", "\r\n").encode(encoding)}))
    assert (found["name"], found["author"], found["license.name"]) == ("Tiny", "Somebody", "tiny-license")
    assert found["languages"] == ["en", "no"]
    assert found["tags"] == ["chat", "a: b", "\u2192", "text-generation"]
    assert (found["dataset.count"], found["dataset.0.repo_url"]) == (1, "https://huggingface.co/allenai/c4")
    assert (found["base_model.count"], found["base_model.1.version"]) == (5, "v0.1")


def test_values_of_other_types_are_text_or_left_out(convert):
    card = (
        "---\nlanguage: no\ntags: [1.10, {a: b}, null]\nversion: 1.5\nlicense: {}\nbase_model: [null, 7]\n---"
    )
    sampling = {"top_k": 40.0, "temperature": "hot", "top_p": None, "min_p": 1e99}
    found = values(convert(files={"README.md": card, "generation_config.json": sampling}))
    assert (found["languages"], found["tags"], found["version"]) == (["no"], ["1.10"], "1.5")
    assert (found["base_model.count"], "license" in found) == (1, False)
    assert {key: found[key] for key in found if "sampling" in key} == {"sampling.top_k": 40}
    assert "'temperature' of generation_config.json" in convert.notes


def test_broken_yaml_is_reported_and_the_name_still_gives_keys(convert):
    found = values(convert("tiny-chat", {"README.md": "---\ntags: [a\n---\n"}))
    assert (found["finetune"], "tags" in found) == ("chat", False)
    assert "not valid YAML" in convert.notes


def test_a_card_cannot_make_more_keys_than_a_file_holds(convert):
    path = convert(files={"README.md": f"---\ndatasets: {['a'] * 1001}\n---\n"})
    assert apr.inspect(path).metadata.custom["general.dataset.count"] == 1000
    assert "only the first 1,000" in convert.notes


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("Qwen/Qwen3-0.6B", "Qwen3 0.6B"),
        ("/data/models/my-model/", "My Model"),
        ("runs/my-model/checkpoint-100", "My Model"),
        ("C:\\models\\my-model", "My Model"),
        (None, "Llama"),
    ],
)
def test_a_checkpoint_takes_its_name_from_the_config(convert, path, name):
    found = values(convert("checkpoint-500", settings={"_name_or_path": path}))
    assert (found["name"], found.get("version")) == (name, None)


def test_a_model_from_the_hub_goes_by_its_id(convert, tmp_path):
    (tmp_path / "models--owner--tiny-chat/snapshots").mkdir(parents=True)
    found = values(
        convert("models--owner--tiny-chat/snapshots/0a1b", settings={"_name_or_path": "a/base-v1"})
    )
    assert (found["name"], found["organization"], found.get("version")) == ("owner/tiny-chat", "Owner", None)


def test_a_name_that_somebody_chose_stays(convert):
    path = convert(settings={"_name_or_path": "a/b"}, metadata=apr.Metadata(model_name="my-own"))
    assert values(path)["name"] == "my-own"


@pytest.mark.parametrize("card", [CARD, NAMED, None])
@pytest.mark.parametrize("route", ["folder/", "model.apr"])
def test_a_second_export_gives_the_same_keys_with_the_overrides(convert, tmp_path, card, route):
    overrides = {"name": "Mine", "license": "mit", "tags": ["x"], "sampling.temp": 0.25, "languages": None}
    metadata = {f"general.{key}": value for key, value in overrides.items()}
    files = {"README.md": card, "generation_config.json": SAMPLING}
    first = convert("tiny-7K-chat", files, {"_name_or_path": "org/base-v3"}, metadata=metadata)
    assert {key: values(first).get(key) for key in overrides} == overrides
    apr.convert(first, f"{tmp_path}/{route}")
    apr.convert(tmp_path / route, tmp_path / "second.gguf")
    assert general(tmp_path / "second.gguf") == general(first)


def test_a_file_without_a_card_gets_one_from_its_keys(convert, tmp_path):
    first = values(convert(files={"README.md": CARD}))
    keys = {f"general.{key}": value for key, value in first.items()}
    apr.convert(convert("bare", metadata=keys), f"{tmp_path}/back/")
    card = ModelCard.from_huggingface((tmp_path / "back/README.md").read_text("utf-8"))
    assert (card.license, card.extra["language"]) == ("other", ["en", "no"])
    assert (card.extra["base_model"][1], card.extra["datasets"]) == (
        "mistralai/Mistral-7B-v0.1",
        ["allenai/c4"],
    )
    apr.convert(tmp_path / "back", tmp_path / "second.gguf")
    assert values(tmp_path / "second.gguf") == first


def test_an_edit_to_the_restored_folder_reaches_the_next_export(convert, tmp_path):
    apr.convert(convert(files={"README.md": CARD, "generation_config.json": SAMPLING}), f"{tmp_path}/back/")
    generation, readme = tmp_path / "back/generation_config.json", tmp_path / "back/README.md"
    assert SAMPLING.items() <= json.loads(generation.read_text()).items()
    generation.unlink()
    readme.write_text("---\nlicense: mit\n---\n")
    apr.convert(tmp_path / "back", tmp_path / "second.gguf")
    found = values(tmp_path / "second.gguf")
    assert found.keys() == {"architecture", "type", "file_type", "name", "size_label", "license"}


@pytest.mark.parametrize("card", [CARD, NAMED, None])
def test_the_way_through_apr_gives_the_keys_of_a_direct_export(convert, tmp_path, card):
    direct = convert("tiny-7K-chat", {"README.md": card, "generation_config.json": SAMPLING})
    apr.convert(tmp_path / "tiny-7K-chat", tmp_path / "m.apr")
    apr.convert(tmp_path / "m.apr", tmp_path / "second.gguf")
    assert general(tmp_path / "second.gguf") == general(direct)


def test_a_greedy_model_s_sampling_settings_get_a_note(convert):
    convert(files={"generation_config.json": SAMPLING | {"do_sample": False}})
    assert "turns sampling off" in convert.notes
