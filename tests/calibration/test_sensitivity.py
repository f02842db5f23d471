"""Types chosen by what a text shows of each tensor."""

import numpy as np
import pytest

import apr
from apr.dtypes import DTYPES
from tests.calibration.test_encoder import edit_weights
from tests.calibration.test_paired import open_model
from tests.decoders import FAMILIES, TEXT, save_decoder
from tests.mapping.tiny_models import Tiny, save_tiny_model
from tests.runner.test_model import TOKENS, open_runner
from tests.tiny import Gguf

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

OPTIONS = {"calibration": [TEXT], "calibration_tokens": 256, "threads": 1, "sync": False}


def sensitivities(folder):
    from apr.calibration.sensitivity import measure_sensitivities

    subject = open_model(folder, 256)
    return measure_sensitivities(subject, list(subject.stored)), subject.sequences.tokens


def test_it_predicts_the_divergence_that_noise_causes_in_transformers(torch, tmp_path, monkeypatch):
    monkeypatch.setattr("apr.calibration.sensitivity.column_importance", lambda hessian, _: hessian.H.diag())
    model = save_decoder(tmp_path, num_hidden_layers=2)
    found, tokens = sensitivities(tmp_path)
    expected = model(torch.from_numpy(tokens)).logits.log_softmax(-1)
    assert len(found) == 2 * 7 + 2
    ratios = []
    for name, (scale, *_) in found.items():
        weight, total = model.get_parameter(name), 0
        original = weight.clone()
        for _ in range(8):
            weight.copy_(original + 0.02 * original.std() * torch.randn_like(weight))
            noisy = model(torch.from_numpy(tokens)).logits.log_softmax(-1)
            total += float((expected.exp() * (expected - noisy)).sum()) / 8
        weight.copy_(original)
        ratios.append(total / (scale * 0.02**2 / 2))
    assert np.median(ratios) == pytest.approx(1, abs=0.2)
    # Tokens are taken as independent, but attention adds up what is common to their values.
    assert 0.5 < min(ratios) < max(ratios) < 3


def test_a_layers_fisher_estimate_is_that_of_autograd_on_the_whole_model(torch, tmp_path):
    from apr.calibration.sensitivity import _LayerFisher

    model, seen = save_decoder(tmp_path, num_hidden_layers=1), []
    module = model.model.layers[0]
    for each in (module.mlp.up_proj, module):
        each.register_forward_hook(lambda _, inputs, output: seen.extend((inputs[0], output)))
    model(inputs_embeds=model.model.embed_tokens(torch.from_numpy(TOKENS)).requires_grad_())
    x, product, before, after = seen
    gradient = torch.randn_like(after)
    g, expected = torch.autograd.grad(after, (product, before), gradient)

    runner = open_runner(tmp_path)
    with runner.layer(0) as layer:
        fisher = _LayerFisher(layer)
        gradients = fisher.backward(runner.start(TOKENS).batches[0], {(0,): layer.spill.store(gradient)})
        torch.testing.assert_close(gradients[0,].load(), expected, atol=1e-3, rtol=1e-3)
    hessian = torch.einsum("stk,sti,stj->ij", g.square(), x, x)
    found = fisher._hessians["model.layers.0.mlp.up_proj.weight"].H
    torch.testing.assert_close(found.triu(), hessian.triu(), atol=1e-4 * hessian.max().item(), rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_meets_its_size(tmp_path, family):
    save_decoder(tmp_path / "model", family)
    whole = apr.convert(tmp_path / "model", tmp_path / "m.apr", quantize="q5_1", pure=True, sync=False).size
    report = apr.convert(tmp_path / "model", tmp_path / "m.apr", target_size=whole, **OPTIONS)
    assert 0.97 * whole <= report.size <= whole
    assert "calibrated on 256 tokens" in report.notes


def test_a_resumed_job_keeps_its_plan(tmp_path, monkeypatch):
    """Measuring again could give another plan, since torch's sums depend on the machine and its threads."""
    save_decoder(model := tmp_path / "model")
    options = OPTIONS | {"target_size": "8bpw"}
    whole = apr.convert(model, tmp_path / "whole.apr", **options)

    def stop_at_third_layer(done, _):
        if done == 2 and len(list(tmp_path.glob("m.apr.calibration/*.blocks"))) > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        apr.convert(model, tmp_path / "m.apr", **options, progress=stop_at_third_layer)
    monkeypatch.setattr(
        "apr.calibration.sensitivity.measure_sensitivities", lambda *_: pytest.fail("measured")
    )
    resumed = apr.convert(model, tmp_path / "m.apr", **options)
    assert resumed.tensors == whole.tensors
    assert "calibrated on 256 tokens; an earlier run had finished 2 of the layers" in resumed.notes


def test_a_layer_that_hardly_matters_gets_the_fewest_bits(tmp_path):
    save_decoder(model := tmp_path / "model")
    edit_weights(
        model, "model.layers.2.mlp.down_proj.weight", lambda values: np.multiply(values, 1e-3, values)
    )
    report = apr.convert(model, tmp_path / "m.apr", target_size="9.5bpw", **OPTIONS)
    sizes = {row.name: 8 * row.nbytes / row.weights for row in report.tensors if "mlp" in row.name}
    assert {bits for name, bits in sizes.items() if ".2." in name} == {4.5}
    assert min(bits for name, bits in sizes.items() if ".0." in name) > 5


def test_llama_cpp_gets_short_blocks_where_outliers_would_ruin_its_rounding_of_the_inputs(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    folder = save_tiny_model(tmp_path / "model", Tiny("llama", "llama-bpe", sizes))
    # The model computes the same, but one input of this layer's feed-forward block is huge.
    outlier = np.float32([512, *[1] * 255])
    factors = {"post_attention_layernorm": outlier, "mlp.gate_proj": 1 / outlier, "mlp.up_proj": 1 / outlier}
    for name, factor in factors.items():
        edit_weights(folder, f"model.layers.1.{name}.weight", lambda w, by=factor: np.multiply(w, by, w))
    apr.convert(folder, tmp_path / "m.gguf", target_size="4.4bpw", **OPTIONS | {"calibration_tokens": 512})
    types = Gguf(tmp_path / "m.gguf").types
    assert [DTYPES[types[f"blk.{layer}.ffn_up.weight"]].block_length for layer in (0, 1)] == [256, 32]


def test_a_repacked_checkpoint_runs_with_its_scales(tmp_path):
    """NVFP4 weights keep their blocks for GGUF. The embedding's rounding shows which model was run."""
    from tests.checkpoints.packing import write_llama
    from tests.checkpoints.test_schemes import FORMS

    embeddings = []
    for folder in write_llama(tmp_path, *FORMS["nvfp4"]):
        kept = {"*_proj.*": "keep"}
        least = apr.convert(folder, tmp_path / "m.gguf", target_size="1GB", tensor_types=kept).size - 2200
        options = OPTIONS | {"calibration": ["abc a b c ab cab bca " * 200], "tensor_types": kept}
        apr.convert(folder, tmp_path / "m.gguf", target_size=least, **options)
        embeddings.append(Gguf(tmp_path / "m.gguf").values("token_embd.weight"))
    np.testing.assert_allclose(*embeddings, atol=1e-3)


def test_gradients_pass_through_shared_keys_and_values(torch, tmp_path):
    from apr.calibration.sensitivity import _LayerFisher

    model, tokens = save_decoder(tmp_path, "gemma4_text"), torch.randint(258, (1, 16))
    first, *_, last = model.model.layers
    seen, pull = {}, torch.randn(1, 16, 32)
    first.register_forward_pre_hook(lambda _, inputs: seen.update(first=inputs[0].requires_grad_()))
    last.register_forward_hook(lambda _, __, output: seen.update(last=output))
    model(tokens, use_cache=False)
    (expected,) = torch.autograd.grad(seen["last"], seen["first"], pull)

    runner = open_runner(tmp_path)
    streams, gradients = [runner.start(tokens.numpy())], {(0,): runner.spill.store(pull)}
    for index in range(runner.depth - 1):
        with runner.layer(index) as layer:
            streams.append(layer.run(streams[-1]))
    for stream in reversed(streams):
        with runner.layer(stream.layer) as layer:
            gradients = _LayerFisher(layer).backward(stream.batches[0], gradients)
    assert (gradients[0,].load() - expected).norm() < 1e-3 * expected.norm()
