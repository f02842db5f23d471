import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apr.errors import FormatError, LimitError
from apr.metadata import ModelCard, TrainingDataInfo

CARD = ModelCard(
    model_id="pets/classifier",
    name="Pets: cats & dogs",
    version="1.10",
    author="no",
    description="Tells them apart.\n\n---\n\n## Limits\n\nNo rabbits.",
    license="Apache-2.0",
    training_data=TrainingDataInfo(name="pets", samples=10, hash="sha256:00"),
    hyperparameters={"lr": 1e-5, "note": "a\n---\nb"},
    metrics={"accuracy": 0.5, "f1": 1},
    architecture="MLP",
    param_count=12,
    target_hardware=["cpu"],
    extra={"language": ["en"], "pipeline_tag": "image-classification"},
)

README = """---
language: [en, de]
license: [mit, other]
metrics: [wer]
version: 2
released: 2024-01-01
commit: 1234567890123456789012345678901234567890
names: {0: cat, no: dog}
model-index:
- name: tiny
  results:
  - task: {type: asr}
    dataset: {type: libri, name: Libri, split: clean}
    metrics: [{type: wer, value: 7.5}, {type: cer, value: 2}]
  - task: {type: asr}
    dataset: {type: libri, name: Libri, split: other}
    metrics: [{type: wer, value: 17.1}]
---

# Tiny

Text.
"""


def test_json_round_trip():
    assert ModelCard.from_json(CARD.to_json()) == CARD


@pytest.mark.parametrize(("text", "message"), [("[]", "must be a map"), ("{}", "model_id"), ("{", "JSON")])
def test_bad_json(text, message):
    with pytest.raises(FormatError, match=message):
        ModelCard.from_json(text)


def test_the_hub_parses_our_readme():
    parsed = huggingface_hub.ModelCard(CARD.to_huggingface())
    assert (parsed.data.license, parsed.data.language) == ("apache-2.0", ["en"])
    results = [
        (result.task_type, result.metric_type, result.metric_value) for result in parsed.data.eval_results
    ]
    assert results == [("image-classification", "accuracy", 0.5), ("image-classification", "f1", 1)]
    assert parsed.text.strip() == f"# {CARD.name}\n\n{CARD.description}"
    assert ModelCard.from_huggingface(str(parsed)).metrics == CARD.metrics


def test_readme_round_trip():
    assert ModelCard.from_huggingface(CARD.to_huggingface()) == CARD


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.text(min_size=1)
    | st.sampled_from(["---", "a\n---\nb: c", "x\u2028y", "null", "1e3", "<<", "=", "custom"])
)
def test_text_stays_text(text):
    card = ModelCard(model_id=text, author=text, metrics={text: text}, hyperparameters={text: [text]})
    readme = card.to_huggingface()
    assert ModelCard.from_huggingface(readme) == card
    assert huggingface_hub.ModelCard(readme).data["author"] == text


@pytest.mark.parametrize(
    "text", [README, "\ufeff" + README.replace("\n", "\r\n"), README.replace("\n", "\r")]
)
def test_a_readme_from_the_hub(text):
    card = ModelCard.from_huggingface(text, "folder")
    assert (card.model_id, card.name, card.description, card.created_at) == ("folder", "Tiny", "Text.", "")
    assert card.metrics == {"Libri/clean/wer": 7.5, "cer": 2, "Libri/other/wer": 17.1}
    assert (card.extra["released"], card.extra["names"]) == ("2024-01-01", {"0": "cat", "no": "dog"})
    before, after = (huggingface_hub.ModelCard(each).data for each in (README, card.to_huggingface()))
    for key in ("language", "license", "metrics", "version", "eval_results"):
        assert after[key] == before[key]


def test_changed_metrics_replace_the_index():
    card = ModelCard.from_huggingface(README, "folder")
    card.metrics = {"wer": 1.0}
    assert ModelCard.from_huggingface(card.to_huggingface(), "folder").metrics == {"wer": 1.0}


def test_metrics_as_aprender_writes_them():
    text = "---\nmodel-index:\n- results:\n  - metrics:\n    - {name: f1, type: custom, value: 0.5}\n---\n"
    assert ModelCard.from_huggingface(text, "m").metrics == {"f1": 0.5}


@pytest.mark.parametrize("text", ["", "Just text.", "---\n---\nJust text."])
def test_no_front_matter(text):
    card = ModelCard.from_huggingface(text, "m")
    assert (card.name, card.description) == ("m", "Just text." if text else None)


@pytest.mark.parametrize(
    "front",
    ["a: [", "- a", "a: &x [*x]", "a: !!binary AA==", "a: !!python/name:os.getcwd", "? [a]\n: b", "a: \0"]
    + [f"a: !!{tag} ''" for tag in ("int", "bool", "float")],
)
def test_bad_front_matter(front):
    with pytest.raises(FormatError):
        ModelCard.from_huggingface(f"---\n{front}\n---\n", "m")


def test_aliases_and_depth_are_bounded():
    assert ModelCard.from_huggingface("---\na: &a [1]\nb: *a\n---\n", "m").extra == {"a": [1], "b": [1]}
    doubling = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
    for front in (doubling, f"a: {'[' * 100}{']' * 100}\n"):
        with pytest.raises(LimitError):
            ModelCard.from_huggingface(f"---\n{front}---\n", "m")
