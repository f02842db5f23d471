import json
import os

import pytest

import apr
from tests import tiny
from tests.hub import GPT2, GRANITE_350M, MINILM, model_folder, small_model

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

TEXTS = ["The capital of France is Paris, and the capital of Italy is", "Zwölf 東京 🙂  1234"]


def with_dequantized_weights(model_class, folder, path):
    config = model_class.config_class.from_pretrained(folder)
    return model_class.from_pretrained(None, config=config, state_dict=apr.torch.load(path), dtype="float32")


def assert_same_logits(torch, model, reference, ids):
    with torch.no_grad():
        for length in (1, 3, ids.shape[1]):
            found, expected = (each(ids[:, :length]).logits for each in (model, reference))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.fixture
def write_tiny(tmp_path, path):
    def write_tiny(settings=None, files=None, change=lambda weights: None):
        config, weights = tiny.decoder()
        change(weights)
        files = {"config.json": json.dumps(config | (settings or {})).encode()} | (files or {})
        blocks = {name: apr.quantize(x, "q8_0") for name, x in weights.items() if x.ndim == 2}
        apr.save(weights | blocks, path, files=files)
        return path

    return write_tiny


def test_a_lack_of_memory_is_not_blamed_on_the_file(torch, write_tiny, monkeypatch):
    monkeypatch.setattr("apr.torch.building._usual_class", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match="tried to allocate"):
        apr.torch.from_pretrained(write_tiny())


def test_a_signed_and_encrypted_language_model(torch, transformers, path, keys):
    folder, plain = model_folder(small_model(GRANITE_350M)), path.with_name("plain.apr")
    apr.convert(folder, plain, quantize="q8_0", sync=False)
    apr.convert(plain, path, sign=keys.signer, recipients=keys / "alice.pub", sync=False)
    model, tokenizer = apr.torch.from_pretrained(path, trust=keys / "signer.pub", identity=keys.alice)

    original = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer(TEXTS).input_ids == original(TEXTS).input_ids
    assert tokenizer.chat_template == original.chat_template
    assert model.generation_config.eos_token_id == original.eos_token_id
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(type(module) in (torch.nn.Linear, torch.nn.Embedding) for module in model.modules())
    assert "weight=Q8_0" in repr(model)
    reference = with_dequantized_weights(type(model), folder, plain)
    assert model.num_parameters() == reference.num_parameters()
    assert_same_logits(torch, model, reference, torch.tensor([tokenizer(TEXTS[0] * 20).input_ids]))

    with pytest.raises(apr.DecryptionError):
        apr.torch.from_pretrained(path)
    with pytest.raises(apr.SignatureError):
        apr.torch.from_pretrained(path, trust=keys / "other_signer.pub", identity=keys.alice)


def test_gpt2_keeps_its_conv1d_quantized(torch, transformers, path):
    apr.convert(model_folder(GPT2), path, quantize="q4_k_m", sync=False)
    model, tokenizer = apr.torch.from_pretrained(path)
    assert model.transformer.h[0].mlp.c_fc.weight.blocks.dtype == "Q4_K"
    assert model.lm_head.weight.blocks.dtype == "Q6_K"
    reference = with_dequantized_weights(transformers.GPT2LMHeadModel, model_folder(GPT2), path)
    assert_same_logits(torch, model, reference, torch.tensor([tokenizer(TEXTS[0]).input_ids]))


def test_an_encoders_embeddings(torch, transformers, path):
    folder = model_folder(MINILM)
    apr.convert(folder, path, quantize="q8_0", sync=False)
    model, tokenizer = apr.torch.from_pretrained(path)
    assert model.encoder.layer[0].output.dense.weight.blocks.dtype == "Q8_0"
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert (
        batch.input_ids.tolist()
        == transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True).input_ids
    )
    found, expected = (
        (each(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        for each in (model, transformers.AutoModel.from_pretrained(folder))
    )
    assert torch.cosine_similarity(found, expected).min() > 0.999


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_load_model_rebuilds_the_buffers_of_a_meta_model(torch, transformers, path, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)
    reference = transformers.AutoModel.from_config(config).eval()
    apr.torch.save(reference.state_dict(), path, quantize="q8_0")
    reference.load_state_dict(apr.torch.load(path))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config).eval()
    apr.torch.load_model(model, path)
    assert dict(reference.named_buffers())
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(*(each(torch.arange(9)[None])[0] for each in (model, reference)))


def test_a_gguf_file(torch, transformers, tmp_path):
    folder, path = tiny.write_folder(tmp_path / "tiny", *tiny.decoder()), tmp_path / "model.gguf"
    for destination in (path, tmp_path / "model.apr"):
        apr.convert(folder, destination, quantize="q8_0")
    model, tokenizer = apr.torch.from_pretrained(path)
    assert tokenizer.tokenize("abc a") == ["abc", "\u0120a"]
    reference = with_dequantized_weights(transformers.LlamaForCausalLM, folder, tmp_path / "model.apr")
    assert_same_logits(torch, model, reference, torch.arange(9)[None])


def test_another_dtype_and_no_tokenizer(torch, write_tiny):
    model, tokenizer = apr.torch.from_pretrained(write_tiny(), dtype=torch.bfloat16)
    assert tokenizer is None
    assert model.lm_head.weight.blocks.dtype == "Q8_0"
    assert model(torch.arange(3)[None]).logits.dtype == torch.bfloat16


def test_saving_as_floats_is_refused(write_tiny, tmp_path):
    model, _ = apr.torch.from_pretrained(write_tiny())
    with pytest.raises(RuntimeError, match=r"apr\.torch\.save"):
        model.save_pretrained(tmp_path / "saved")


def test_attached_code_is_never_run(write_tiny, tmp_path):
    files = {
        "custom.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode(),
        "tokenizer.json": json.dumps(tiny.tokenizer(added_tokens=[])).encode(),
    }
    settings = {"auto_map": {"AutoConfig": "custom.C"}, "attn_implementation": "a kernel to fetch"}
    model, tokenizer = apr.torch.from_pretrained(write_tiny(settings, files))
    assert model.config._attn_implementation == "sdpa"
    assert type(tokenizer).__module__.startswith("transformers.")
    with pytest.raises(apr.UnsupportedError, match="runs no code"):
        apr.torch.from_pretrained(write_tiny(settings | {"model_type": "custom"}, files))
    files["tokenizer_config.json"] = b'{"auto_map": {"AutoTokenizer": ["custom.T", "custom.T"]}}'
    with pytest.raises(apr.UnsupportedError, match="runs no code"):
        apr.torch.from_pretrained(write_tiny(settings, files))
    assert not (tmp_path / "ran").exists()


def test_only_small_files_are_unpacked_and_none_is_left(write_tiny, transformers, tmp_path, monkeypatch):
    (memory := tmp_path / "memory").mkdir()
    monkeypatch.setattr("apr.runner.pretrained._IN_MEMORY", str(memory))
    seen, read_config = [], transformers.AutoConfig.from_pretrained

    def watch(folder, **options):
        seen.extend(file.name for file in memory.glob("*/*"))
        return read_config(folder, **options)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", watch)
    apr.torch.from_pretrained(write_tiny(files={"head.safetensors": b"", "vocab.pkl": b""}))
    assert (seen, os.listdir(memory)) == (["config.json"], [])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"change": lambda weights: weights.pop("model.norm.weight")}, apr.FormatError, "lacks: 'model.norm"),
        ({"settings": {"vocab_size": 13}}, apr.FormatError, r"\(13, 32\), found \(12, 32\)"),
        ({"settings": {"hidden_size": "wide"}}, apr.FormatError, "cannot use its config"),
        ({"settings": {"architectures": ["pipeline"]}}, apr.UnsupportedError, "no model class 'pipeline'"),
        ({"settings": {"quantization_config": {"bits": 4}}}, apr.UnsupportedError, "another library"),
        ({"files": {"config.json": b"[]"}}, apr.FormatError, "no model_type"),
        ({"files": {"tokenizer.json": b"{}"}}, apr.FormatError, "cannot use its config or tokenizer"),
    ],
)
def test_a_file_that_makes_no_model(write_tiny, arguments, error, message):
    with pytest.raises(error, match=rf"model\.apr: .*{message}"):
        apr.torch.from_pretrained(write_tiny(**arguments))


ENCODER = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 64}


@pytest.mark.parametrize(
    ("saved", "named", "dropped"),
    [
        ("MPNetModel", "MPNetForMaskedLM", ()),  # as all-mpnet-base-v2 is published
        ("BertForMaskedLM", "BertForMaskedLM", ("cls.",)),  # which has no pooler either
        ("RobertaModel", "RobertaModel", ("pooler.",)),
        ("Qwen3Model", "Qwen3ForCausalLM", ()),  # as Qwen3's larger embedding models are published
    ],
)
def test_weights_without_the_head_that_the_config_names(torch, transformers, path, saved, named, dropped):
    model_class = getattr(transformers, saved)
    config = model_class.config_class(**ENCODER, architectures=[named], num_key_value_heads=2)
    original = model_class(config).eval()
    weights = {name: each for name, each in original.state_dict().items() if not name.startswith(dropped)}
    apr.torch.save(weights, path, files={"config.json": config.to_json_string()})
    model, _ = apr.torch.from_pretrained(path)
    assert type(model) is type(original.base_model)
    assert {name.split(".")[0] for name in model.state_dict()}.isdisjoint(each[:-1] for each in dropped)
    torch.testing.assert_close(*(each(torch.arange(2, 9)[None])[0] for each in (model, original.base_model)))


def test_a_head_that_is_damaged_or_asked_for_is_never_random(transformers, write_tiny, path):
    with pytest.raises(apr.FormatError, match=r"lacks: 'lm_head\.weight'"):
        apr.torch.from_pretrained(write_tiny({"tie_word_embeddings": False}))
    with pytest.raises(apr.FormatError, match=r"lacks: 'score\.weight'"):
        apr.torch.from_pretrained(path, model_class=transformers.AutoModelForSequenceClassification)


def test_a_class_of_the_callers_choice(torch, transformers, write_tiny):
    path, ids = write_tiny({"architectures": ["MyOwnForCausalLM"]}), torch.arange(5)[None]
    whole, _ = apr.torch.from_pretrained(path, model_class=transformers.AutoModelForCausalLM)
    for model_class in (transformers.AutoModel, transformers.LlamaModel):
        model, _ = apr.torch.from_pretrained(path, model_class=model_class)
        assert type(model) is transformers.LlamaModel
        assert model.embed_tokens.weight.blocks.dtype == "Q8_0"
        assert torch.equal(model(ids)[0], whole.model(ids)[0])
    with pytest.raises(TypeError, match="model_class must be"):
        apr.torch.from_pretrained(path, model_class="AutoModel")


def test_a_file_without_a_config(path):
    apr.save(tiny.decoder()[1], path)
    with pytest.raises(apr.FormatError, match=r"no config\.json"):
        apr.torch.from_pretrained(path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("T5ForConditionalGeneration", {"d_ff": 64}),
        ("DistilBertForMaskedLM", {"hidden_dim": 64}),
        ("DebertaV2Model", {"intermediate_size": 64, "relative_attention": True}),
        ("MixtralForCausalLM", {"intermediate_size": 64, "num_key_value_heads": 2}),  # fused on loading
        ("MambaForCausalLM", {"time_step_rank": 32}),  # multiplies by its modules' weights itself
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_architectures_in_inference_mode(torch, transformers, tmp_path, path, name, settings):
    model_class = getattr(transformers, name)
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    original = model_class(model_class.config_class(**sizes, **settings)).eval()
    original.save_pretrained(tmp_path / "original")
    apr.convert(tmp_path / "original", path, quantize="q8_0", sync=False)
    inputs = ["input_ids", "decoder_input_ids"] if name.startswith("T5") else ["input_ids"]
    with torch.inference_mode():
        model, _ = apr.torch.from_pretrained(path)
        found, expected = (
            each(**dict.fromkeys(inputs, torch.arange(9)[None]))[0] for each in (model, original)
        )
    assert "weight=Q8_0" in repr(model)
    assert (found - expected).norm() < 0.03 * expected.norm()
