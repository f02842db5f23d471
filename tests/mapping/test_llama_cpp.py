"""A file that loads can still be wrong, so llama.cpp runs ours beside transformers and llama-quantize."""

import io
import json
import shutil

import numpy as np
import pytest

import apr
from apr.planning.recipes import RECIPES
from tests import llamacpp
from tests.hub import GPT2, SMOLLM_135M, model_folder
from tests.llamacpp import PROSE
from tests.tiny import Gguf, decoder, gpt2, random_weights, write_folder, write_imatrix

pytestmark = pytest.mark.models

TEXTS = [
    "Hello, world! It's McDonald's HTTPServer; they'LL pay.",
    "In 2024 it cost 1234567.89, or 3,000 and 007.",
    "a  b   c    d\t\te \n\n\n  f\r\ng     ",
    "\u4f60\u597d\u4e16\u754c \u3053\u3093\u306b\u3061\u306f \uc548\ub155 caf\u00e9",
    "Emoji \U0001f999\U0001f680 and \U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f",
    "def f(x):\n    return x ** 2  # a/b//\n",
    PROSE[:2000].strip(),
]
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}
TINY = {
    "qwen2": ("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "qwen3-yarn": (
        "qwen3",
        "qwen2",
        {
            "head_dim": 16,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, **ORIGINAL},
        },
    ),
    "llama3": ("llama", "llama-bpe", {"head_dim": 32, "rope_parameters": LLAMA3 | ORIGINAL}),
    "llama2": ("llama", "sentencepiece", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama-biases": ("llama", "sentencepiece-json", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", "tekken", {"sliding_window": None}),
}
REAL = {"smollm": SMOLLM_135M, "gpt2": GPT2}
SIMPLE_TYPES = {"F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}


def save_byte_level_tokenizer(folder, rule):
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
    from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer
    from transformers.convert_slow_tokenizer import TikTokenConverter

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=rule != "qwen2"))
    if rule == "qwen2":
        qwen = Qwen2Tokenizer().backend_tokenizer
        tokenizer.normalizer, tokenizer.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    else:
        pattern = tokenizers.Regex(TEKKEN if rule == "tekken" else TikTokenConverter().pattern)
        tokenizer.pre_tokenizer = Sequence([Split(pattern, "isolated"), ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([PROSE[:30000], *TEXTS * 20], trainer)
    tokenizer.add_special_tokens(["<|begin|>", "<|endoftext|>"])
    tokenizer.add_tokens(["<think>"])
    if rule != "qwen2":
        begin = ("<|begin|>", tokenizer.token_to_id("<|begin|>"))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<|begin|> $A", special_tokens=[begin]
        )
    special = {"bos_token": "<|begin|>", "eos_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def save_sentencepiece_tokenizer(folder, *, as_json):
    import sentencepiece
    from transformers import AutoTokenizer

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE[:30000].split("\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if as_json:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()


def save_tiny_model(folder, model_type, rule, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 928}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    rope = {"rope_type": "default", "rope_theta": 30000.0} | settings.get("rope_parameters", {})
    config = AutoConfig.for_model(model_type, **sizes | settings | {"rope_parameters": rope})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Large enough that attention matters, and with no bias at 0 or norm at 1.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder)
    if rule.startswith("sentencepiece"):
        save_sentencepiece_tokenizer(folder, as_json=rule.endswith("json"))
    else:
        save_byte_level_tokenizer(folder, rule)
    return folder


class Subject:
    """A Hugging Face model, what transformers makes of it, and our float32 GGUF of it."""

    def __init__(self, name, place):
        self.place = place
        self.folder = model_folder(REAL[name]) if name in REAL else save_tiny_model(place / name, *TINY[name])
        self.gguf = place / "model.gguf"
        apr.convert(self.folder, self.gguf, dtype="float32", sync=False)
        tokenizer = tokenizer_of(self.folder)
        special = f"one{tokenizer.eos_token}two{tokenizer.bos_token}3<think>{tokenizer.eos_token}"
        self.ids = {text: tokenizer(text).input_ids for text in (*TEXTS, special)}
        self.prompt = self.ids[TEXTS[-1]][:300]
        self.logits = logits_of(self.folder, self.prompt)


def tokenizer_of(folder):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # AutoTokenizer's classes may replace the steps in tokenizer.json, with which the model was trained.
    if (folder / "tokenizer.json").exists() and "eos_token" in (folder / "tokenizer_config.json").read_text():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


def logits_of(folder, ids):
    import torch
    from transformers import AutoModelForCausalLM

    model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"]
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def relative_error(found, expected):
    """A shift of all a token's logits changes no probability, so it does not count."""
    return (found - expected).std(axis=-1).mean() / expected.std(axis=-1).mean()


@pytest.fixture(scope="module", params=[*TINY, *REAL])
def subject(request, tmp_path_factory):
    place = tmp_path_factory.mktemp(request.param)
    yield Subject(request.param, place)
    shutil.rmtree(place)


def test_token_ids_equal_hugging_faces(subject):
    with llamacpp.load(subject.gguf, vocab_only=True) as model:
        assert {text: llamacpp.token_ids(model, text) for text in subject.ids} == subject.ids


def test_logits_match_transformers(subject):
    with llamacpp.load(subject.gguf, logits_all=True) as model:
        found = llamacpp.logits(model, subject.prompt)
        # ggml looks GELU up in a table of float16.
        tolerance = 2e-3 if model.metadata["general.architecture"] == "gpt2" else 1e-4
    assert relative_error(found, subject.logits) < tolerance


def test_the_restored_folder_is_the_same_model(subject):
    from transformers import AutoTokenizer

    restored = subject.place / "restored"
    apr.convert(subject.gguf, f"{restored}/", sync=False)
    tokenizer, original = AutoTokenizer.from_pretrained(restored), tokenizer_of(subject.folder)
    assert {text: tokenizer(text).input_ids for text in subject.ids} == subject.ids
    assert tokenizer.encode("cafe\u0301") == original.encode("cafe\u0301")  # Qwen applies NFC.
    assert tokenizer.decode(subject.prompt) == original.decode(subject.prompt)
    assert (tokenizer.eos_token, tokenizer.chat_template) == (original.eos_token, original.chat_template)
    assert relative_error(logits_of(restored, subject.prompt), subject.logits) < 1e-5


def test_a_chat_reply_ends(tmp_path):
    apr.convert(f"hf://{SMOLLM_135M}", tmp_path / "smol.gguf", quantize="q4_k_m", sync=False)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with llamacpp.load(tmp_path / "smol.gguf") as model:
        (reply,) = model.create_chat_completion(question, temperature=0, max_tokens=300)["choices"]
    assert reply["finish_reason"] == "stop"
    assert "Paris" in reply["message"]["content"]


def assert_same_mix(ours, theirs):
    """Opened with apr, since gguf-py takes seconds over a real vocabulary."""
    with apr.open(ours) as found, apr.open(theirs) as expected:
        types = {tensor.name: tensor.dtype for tensor in expected.info.tensors}
        assert {tensor.name: tensor.dtype for tensor in found.info.tensors} == types
        assert found.get_metadata("general.file_type") == expected.get_metadata("general.file_type")
        for name in (name for name in types if types[name] in SIMPLE_TYPES):
            assert bytes(found[name].data) == bytes(expected[name].data), name


MIXED = {
    "llama": lambda: decoder(layers=9, width=256, inner=256, tied=False),
    "llama-70b": lambda: decoder(layers=80, width=256, inner=32),
    "llama-rows-of-172": lambda: decoder(layers=2, width=96, inner=172),
    "qwen2": lambda: decoder("qwen2", layers=7, width=256, inner=96, head=64),
    "qwen1.5-72b": lambda: decoder("qwen2", layers=80, width=256, inner=32, kv_heads=4, head=64),
    "qwen2-72b": lambda: decoder("qwen2", layers=80, width=32, inner=32),
    "qwen3": lambda: decoder("qwen3", layers=17, width=96, inner=256),
    "gpt2": lambda: gpt2(layers=8, width=256),
}


@pytest.mark.parametrize("name", MIXED)
def test_every_recipe_mixes_as_llama_quantize_does(tmp_path, name):
    folder, plain = write_folder(tmp_path / "model", *MIXED[name]()), tmp_path / "f32.gguf"
    apr.convert(folder, plain, sync=False)
    for recipe, pure in [*((recipe, False) for recipe in RECIPES), ("Q4_0", True), ("Q5_K_M", True)]:
        theirs = llamacpp.quantize(plain, tmp_path / "theirs.gguf", recipe, pure=pure)
        for source in (folder, plain):
            apr.convert(source, tmp_path / "ours.gguf", quantize=recipe, pure=pure, sync=False)
            assert_same_mix(tmp_path / "ours.gguf", theirs)


@pytest.mark.parametrize("experts", [4, 8])
def test_a_mixture_of_experts_mixes_as_llama_quantize_does(tmp_path, experts):
    apr.convert(
        write_folder(tmp_path / "model", *decoder(layers=8, width=256, head=64)), tmp_path / "dense.gguf"
    )
    shapes = {f"blk.{at}.ffn_gate_inp.weight": (experts, 256) for at in range(8)}
    shapes |= {
        f"blk.{at}.ffn_{part}_exps.weight": (experts, 2, 256) for at in range(8) for part in ("up", "down")
    }
    with apr.open(tmp_path / "dense.gguf") as dense:
        tensors = {name: dense[name] for name in dense if ".ffn_" not in name} | random_weights(shapes)
        files = {"metadata.gguf": dense.read_file("metadata.gguf")}
    counts = {"llama.expert_count": experts, "llama.expert_used_count": 2}
    apr.save(tensors, tmp_path / "f32.gguf", files=files, metadata=counts)
    for recipe in RECIPES:
        apr.convert(tmp_path / "f32.gguf", tmp_path / "ours.gguf", quantize=recipe, sync=False)
        assert_same_mix(
            tmp_path / "ours.gguf", llamacpp.quantize(tmp_path / "f32.gguf", tmp_path / "theirs.gguf", recipe)
        )


@pytest.mark.parametrize(("name", "recipe"), [("smollm", "q4_k_m"), ("smollm", "q4_0"), ("gpt2", "q5_1")])
def test_real_models_quantize_as_llama_quantize_does(tmp_path, name, recipe):
    folder = model_folder(REAL[name])
    apr.convert(folder, tmp_path / "plain.gguf", sync=False)
    apr.convert(folder, tmp_path / "ours.gguf", quantize=recipe, sync=False)
    assert_same_mix(
        tmp_path / "ours.gguf", llamacpp.quantize(tmp_path / "plain.gguf", tmp_path / "theirs.gguf", recipe)
    )
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("recipe", ["q4_0", "q5_0", "q4_k_m", "q5_k_s"])
def test_an_importance_matrix_serves_as_well_as_in_llama_quantize(tmp_path, recipe):
    folder = write_folder(tmp_path / "model", *gpt2(layers=8, width=256))
    apr.convert(folder, tmp_path / "f32.gguf", sync=False)
    plain, generator = Gguf(tmp_path / "f32.gguf").tensors, np.random.default_rng(0)
    importance = {
        name: generator.lognormal(0, 1, values.shape[1]).astype(np.float32)
        for name, values in plain.items()
        if name.startswith("blk.") and values.ndim == 2
    }
    imatrix = write_imatrix(
        tmp_path / "i.gguf", {name: (4 * weights, [4]) for name, weights in importance.items()}
    )
    apr.convert(folder, tmp_path / "ours.gguf", quantize=recipe, imatrix=imatrix, sync=False)
    llamacpp.quantize(tmp_path / "f32.gguf", tmp_path / "theirs.gguf", recipe, importance=importance)
    ours, theirs = Gguf(tmp_path / "ours.gguf"), Gguf(tmp_path / "theirs.gguf")
    assert ours.types == theirs.types

    def error(quantized):
        return sum(
            (importance[name] * (quantized.values(name) - plain[name]) ** 2).sum() for name in importance
        )

    assert error(ours) <= error(theirs)
