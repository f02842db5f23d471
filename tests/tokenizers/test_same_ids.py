"""llama.cpp's ids equal transformers', on the way to GGUF and on the way back, or else apr refuses."""

import os
import re
from random import Random

import pytest

import apr
from tests.llamacpp import PROSE
from tests.tokenizers.generated import ADDED, KINDS, SAMPLES, generate
from tests.tokenizers.peers import export_folder, llama_cpp_ids, restore_folder, transformers_ids

pytestmark = pytest.mark.models

SEEDS = range(int(os.environ.get("APR_TOKENIZER_SEEDS", "25")))
SPECIAL = ["<s>", "</s>", "<unk>", "<sep>", "<|end|>", "[MASK]", "[SEP]", "<mask>"]
WORDS = [*PROSE[:3000].split(), "unmerged", "\u65e5\u65e5", "Zork", "qux", "<gap>", "12345"]


def random_texts(random):
    def text():
        parts = [random.choice(random.choice([WORDS, WORDS, ADDED, SPECIAL])) for _ in range(5)]
        return "".join(random.choice(["", " ", " ", "  ", "\n"]) + part for part in parts)

    return ["", *SAMPLES, " ".join(WORDS), *ADDED, *SPECIAL, *(text() for _ in range(60))]


def within_limits(texts, notes, folder):
    """Without the texts on which the notes say that llama.cpp differs."""
    from transformers import AutoTokenizer

    said = " ".join(notes)
    if "leading space" not in said and "adds another" not in said:
        return texts
    added = "|".join(map(re.escape, AutoTokenizer.from_pretrained(folder).get_added_vocab()))
    differs = rf"^[ \u2581]|({added})" + ("." if "after each special token" in said else r"[ \u2581]")
    return [text for text in texts if not re.search(differs, text, re.DOTALL)]


@pytest.mark.parametrize("kind", KINDS)
def test_generated_tokenizers(tmp_path, kind):
    refused = 0
    for seed in SEEDS:
        random = Random(f"{kind} {seed}")
        folder, path = generate(tmp_path / str(seed), kind, random), tmp_path / f"{seed}.gguf"
        try:
            notes = export_folder(folder, path)
        except apr.UnsupportedError:
            refused += 1
            continue
        texts = random_texts(random)
        expected = transformers_ids(folder, texts)
        comparable = within_limits(texts, notes, folder)
        assert llama_cpp_ids(path, comparable) == {text: expected[text] for text in comparable}, seed
        assert transformers_ids(restore_folder(path, tmp_path / f"{seed}-back"), texts) == expected, seed
    assert refused < len(SEEDS) / 2
