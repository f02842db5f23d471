"""One token through all layers in C, beside transformers' own layers on the same weights."""

import copy

import pytest

import apr
from tests.decoders import save_decoder

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 1024}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1},
    "smollm3": {"no_rope_layers": [1, 0]},
}


@pytest.fixture
def load(torch, tmp_path):
    def load(family="llama", **changes):
        model = save_decoder(tmp_path / "model", family, **SIZES | FAMILIES.get(family, {}) | changes)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / "model")
        apr.convert(tmp_path / "model", tmp_path / "m.apr", quantize="q8_0", sync=False)
        return apr.torch.from_pretrained(tmp_path / "m.apr", activations="int8")[0]

    with torch.no_grad():
        yield load


@pytest.fixture
def steps(monkeypatch):
    from apr.torch.fused import _Sequence

    calls, step = [], _Sequence.step
    monkeypatch.setattr(_Sequence, "step", lambda *arguments: calls.append(1) or step(*arguments))
    return calls


@pytest.fixture
def exact_products():
    """The scalar backend does not round activations, so only the layers themselves can differ."""
    from apr import _kernels

    before = apr.backend()
    _kernels.use_backend("scalar")
    yield
    _kernels.use_backend(before)


def one_by_one(torch, model, ids, start, cache=None):
    from transformers import DynamicCache

    if cache is None:
        model(ids[:, :start], **{cache_keyword(): (cache := DynamicCache(config=model.config))})
    later = range(start, ids.shape[1])
    return torch.cat(
        [model(ids[:, at : at + 1], **{cache_keyword(): cache}).logits for at in later], 1
    ), cache


def cache_keyword():
    import dataclasses

    from transformers.modeling_outputs import BaseModelOutputWithPast

    return dataclasses.fields(BaseModelOutputWithPast)[1].name


@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_transformers_own(torch, load, steps, family):
    model, ids = load(family), torch.randint(260, (1, 12))
    found, _ = one_by_one(torch, model, ids, 3)
    assert len(steps) == 9
    torch.testing.assert_close(found, model(ids).logits[:, 3:], atol=2e-4, rtol=0)


def test_a_long_sequence_on_this_cpu_s_kernels(torch, load, steps):
    """It outgrows its cache, and attention takes more than one pass."""
    model, ids = load(initializer_range=0.1), torch.randint(260, (1, 300))
    found, expected = one_by_one(torch, model, ids, 2)[0], model(ids).logits[:, 2:]
    assert len(steps) == 298
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.03


@pytest.mark.usefixtures("exact_products")
def test_a_cache_can_be_copied_cropped_and_continued(torch, load):
    model, ids = load(), torch.randint(260, (1, 12))
    other = torch.cat([ids[:, :6], torch.randint(260, (1, 6))], 1)
    _, cache = one_by_one(torch, model, ids[:, :8], 3)
    twin, early = copy.deepcopy(cache), cache.layers[0].keys
    before = early.clone()
    cache.crop(-2)
    for tokens, start, own in ((other, 6, cache), (ids, 8, twin)):
        found, _ = one_by_one(torch, copy.deepcopy(model), tokens, start, own)
        torch.testing.assert_close(found, model(tokens).logits[:, start:], atol=2e-4, rtol=0)
    assert torch.equal(early, before)


@pytest.mark.parametrize("case", ["plain", "batch", "padding", "hook", "wrapped", "states", "window", "gelu"])
def test_generating_takes_the_short_way_only_where_it_is_right(torch, load, steps, case):
    changes = {"window": {"family": "mistral", "sliding_window": 4}, "gelu": {"hidden_act": "gelu"}}
    model, ids = load(**changes.get(case, {})), torch.randint(1, 260, (1 + (case == "batch"), 5))
    mask, mlp = torch.ones_like(ids), model.model.layers[1].mlp
    mask[0, 0] = case != "padding"
    if case == "hook":
        mlp.register_forward_hook(lambda *_: None)
    if case == "wrapped":
        mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    options = {"output_hidden_states": True, "return_dict_in_generate": True} if case == "states" else {}
    model.generate(ids, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, pad_token_id=0, **options)
    assert len(steps) == (3 if case == "plain" else 0)


def test_asking_for_hidden_states_once_leaves_the_short_way_open(torch, load, steps):
    model, ids = load(), torch.randint(1, 260, (1, 5))
    model(ids, output_hidden_states=True)
    model.generate(ids, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    assert len(steps) == 3
