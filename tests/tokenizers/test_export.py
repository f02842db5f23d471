import json

import pytest

import apr
from tests.tiny import BYTE_LEVEL, END, MERGES, TEMPLATE, TOKENS, decoder, sentencepiece, tokenizer

MODEL = decoder()
KEY = "tokenizer.ggml."
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
PIECES = [
    ("<unk>", 0, 2),
    ("<s>", 0, 3),
    ("</s>", 0, 3),
    ("<0x0A>", 0, 6),
    ("\u2581a", -1.5, 1),
    ("a", -2, 1),
]


def with_model(**changes):
    return tokenizer(model=tokenizer()["model"] | changes)


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def splitting(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return sequence(split, BYTE_LEVEL | {"use_regex": False})


def adding(*tokens):
    pieces = [{"SpecialToken": {"id": token}} if token else {"Sequence": {"id": "A"}} for token in tokens]
    return {"type": "Sequence", "processors": [BYTE_LEVEL, {"type": "TemplateProcessing", "single": pieces}]}


def test_tokens_types_and_fillers(export):
    added = [(8, END, True), (9, "<|looks|>", False), (10, "\u2581plain", False)]
    listed = [dict(zip(("id", "content", "special"), token, strict=True)) for token in added]
    out = export(*MODEL, {"tokenizer.json": tokenizer(added_tokens=listed)})
    assert out[KEY + "tokens"] == [*TOKENS, END, "<|looks|>", "\u2581plain", "[PAD11]"]
    assert out[KEY + "token_type"] == [1] * 8 + [3, 3, 4, 5]
    assert out.kinds[KEY + "token_type"] == ["ARRAY", "INT32"]
    assert [out[KEY + key] for key in ("model", "pre", "bos_token_id", "eos_token_id")] == [
        "gpt2",
        "gpt-2",
        8,
        8,
    ]
    assert not out.report.notes


def test_every_spelling_of_the_merges_gives_the_same_file(export):
    joined = [" ".join(pair) for pair in MERGES]
    text = "\r\n".join(["#version: 0.2", *joined, ""])
    slow = {
        "vocab.json": tokenizer()["model"]["vocab"],
        "added_tokens.json": {END: 8},
        "tokenizer.json": None,
    }
    slow["tokenizer_config.json"] = {"eos_token": END, "tokenizer_class": "GPT2Tokenizer"}
    pairs = export(*MODEL)
    assert pairs[KEY + "merges"] == joined
    for files in (
        {"tokenizer.json": with_model(merges=joined)},
        {"tokenizer.json": json.loads(json.dumps(tokenizer()), parse_int=float)},
        {"tokenizer.json": with_model(merges=[]), "merges.txt": text.encode("utf-8-sig")},
        {"tokenizer.json": json.dumps(tokenizer(), ensure_ascii=False).encode("utf-8-sig")},
        slow | {"merges.txt": "\n".join(joined).encode("utf-16")},
    ):
        assert export(*MODEL, files).path.read_bytes() == pairs.path.read_bytes()


@pytest.mark.parametrize(
    ("pre_tokenizer", "name"),
    [
        ({"type": "ByteLevel", "add_prefix_space": False}, "gpt-2"),
        (sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), "smollm"),
        (splitting(QWEN), "qwen2"),
        (splitting(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "llama-bpe"),
    ],
)
def test_the_splitting_rule_comes_from_the_structure(export, pre_tokenizer, name):
    out = export(
        *MODEL, {"tokenizer.json": tokenizer(pre_tokenizer=pre_tokenizer, normalizer={"type": "NFC"})}
    )
    assert (out[KEY + "pre"], out[KEY + "normalizer.nfc"]) == (name, True)


@pytest.mark.parametrize(
    ("file", "error", "message"),
    [
        (tokenizer(pre_tokenizer=splitting(r"\w+")), apr.UnsupportedError, "pre-tokenizer"),
        (
            tokenizer(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}),
            apr.UnsupportedError,
            "pre-tokenizer",
        ),
        (tokenizer(pre_tokenizer=None), apr.UnsupportedError, "pre-tokenizer"),
        (tokenizer(normalizer={"type": "Lowercase"}), apr.UnsupportedError, "Lowercase"),
        (tokenizer(post_processor=adding("a", "b", None)), apr.UnsupportedError, r"adds \['a', 'b'\]"),
        (tokenizer(post_processor={"type": "BertProcessing"}), apr.UnsupportedError, "BertProcessing"),
        (with_model(type="WordLevel"), apr.UnsupportedError, "WordLevel"),
        (with_model(merges=[]), apr.FormatError, "no merges"),
        (with_model(merges=["a b c"]), apr.FormatError, "'a b c'"),
        (with_model(merges=["a b c", "ab"]), apr.FormatError, "'a b c'"),
        (with_model(merges=[7]), apr.FormatError, r"merges\[0\]"),
        (with_model(vocab={"a": 0, "b": 0}), apr.FormatError, "id of its own"),
        (with_model(vocab={"a": 2**40}), apr.FormatError, "12 rows"),
        (tokenizer(added_tokens=[{"content": "[PAD11]"}]), apr.FormatError, "under two ids"),
        ("{", apr.FormatError, r"tokenizer\.json is not valid JSON"),
        (None, apr.FormatError, r"no tokenizer\.json"),
    ],
)
def test_tokenizers_that_llama_cpp_would_get_wrong(export, file, error, message):
    with pytest.raises(error, match=message):
        export(*MODEL, {"tokenizer.json": file})


@pytest.mark.parametrize(
    ("post_processor", "configured", "expected"),
    [(adding(END, None), False, True), (BYTE_LEVEL, True, False), (None, True, False)],
)
def test_the_post_processor_decides_on_bos(export, post_processor, configured, expected):
    config = {"eos_token": END, "add_bos_token": configured}
    files = {"tokenizer.json": tokenizer(post_processor=post_processor), "tokenizer_config.json": config}
    assert export(*MODEL, files)[KEY + "add_bos_token"] is expected


def test_the_tokenizers_special_tokens_win_and_other_ends_are_kept(export):
    config, weights = MODEL
    config = config | {"bos_token_id": 1, "eos_token_id": [2, 8], "pad_token_id": -1}
    out = export(config, weights, {"tokenizer_config.json": {"eos_token": {"content": END}}})
    assert [out[f"{KEY}{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 8, 2]
    assert KEY + "padding_token_id" not in out.kinds


def test_chat_templates(export):
    def configured(template):
        return {"tokenizer_config.json": {"eos_token": END, "chat_template": template}}

    edited = TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")
    for files in (
        configured(TEMPLATE),
        configured("old") | {"chat_template.json": {"chat_template": TEMPLATE}},
        configured("old") | {"chat_template.jinja": edited},
    ):
        assert export(*MODEL, files)["tokenizer.chat_template"] == TEMPLATE
    out = export(
        *MODEL, configured([{"name": "default", "template": "d"}, {"name": "tool use", "template": "t"}])
    )
    assert [out[f"tokenizer.chat_template{end}"] for end in ("", ".tool_use", "s")] == [
        "d",
        "t",
        ["tool_use"],
    ]


class TestSentencePiece:
    @staticmethod
    def files(model, **config):
        return {"tokenizer.model": model, "tokenizer.json": None, "tokenizer_config.json": config}

    def test_pieces_added_tokens_and_fillers(self, export):
        files = self.files(
            sentencepiece(PIECES),
            add_bos_token=True,
            added_tokens_decoder={"6": {"content": "word"}, "7": {"content": "[END]", "special": True}},
        )
        out = export(*MODEL, files)
        assert out[KEY + "tokens"][3:9] == ["<0x0A>", "\u2581a", "a", "word", "[END]", "[PAD8]"]
        assert out[KEY + "token_type"][:9] == [2, 3, 3, 6, 1, 1, 4, 3, 5]
        assert out[KEY + "scores"][3:9] == [0, -1.5, -2, -1000, -1000, -10000]
        keys = ("model", "pre", "bos_token_id", "eos_token_id", "add_bos_token", "add_space_prefix")
        assert [out[KEY + key] for key in keys] == ["llama", "default", 1, 2, True, True]

    def test_a_unigram_model_is_refused(self, export):
        with pytest.raises(apr.UnsupportedError, match="not a BPE model"):
            export(*MODEL, self.files(sentencepiece(PIECES, algorithm=1)))

    @pytest.mark.parametrize(
        "content", [sentencepiece(PIECES)[:30], b"version https://git-lfs", b"\x08\x01", b""]
    )
    def test_a_damaged_model_is_refused(self, export, content):
        with pytest.raises(apr.FormatError, match=r"tokenizer\.model"):
            export(*MODEL, self.files(content))
