"""Models that are more than Linear layers under today's names: Conv1D, experts, images and audio."""

import copy
import pickle

import numpy as np
import pytest

import apr
from tests.decoders import save_decoder
from tests.hub import WHISPER, model_folder

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]


def by_transformers(transformers, path, kind="AutoModelForCausalLM"):
    apr.convert(path, f"{path.parent}/floats/", dtype="f32", sync=False)
    return getattr(transformers, kind).from_pretrained(path.parent / "floats")


def loaded(torch, how, path, like, **options):
    if how == "from_pretrained":
        return apr.torch.from_pretrained(path, **options)[0]
    with torch.device("meta"):
        model = type(like)(like.config).eval()
    assert apr.torch.load_model(model, path, **options) == ([], [])
    return model


@pytest.mark.parametrize("how", ["from_pretrained", "load_model"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "granitemoe", "gpt_oss"])
def test_every_matrix_stays_quantized(torch, transformers, path, family, how):
    save_decoder(path.parent / "model", family, num_hidden_layers=4)
    apr.convert(path.parent / "model", path, quantize="q8_0", sync=False)
    reference = by_transformers(transformers, path)
    model, ids = loaded(torch, how, path, reference), torch.arange(20)[None]
    matrices = [each for name, each in model.named_parameters() if "c_" in name or "experts" in name]
    assert {each.blocks.dtype for each in matrices if each.ndim == max(m.ndim for m in matrices)} == {"Q8_0"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("apr.torch.weight.dequantize", lambda blocks, **_: whole_only(blocks, model))
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=2e-4, rtol=0)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double().float()):
        torch.testing.assert_close(other(ids[:, :1]).logits, reference(ids[:, :1]).logits, atol=2e-4, rtol=0)


def whole_only(blocks, model):
    """Only the rows that an embedding looks up, or a bias, may be decoded into a tensor."""
    assert blocks.shape[:2] == (1, 20) or (blocks.ndim == 2 and len(blocks) == model.config.num_local_experts)
    return apr.dequantize(blocks)


def test_gradients_pass_through_a_conv1d(torch, transformers, path):
    save_decoder(path.parent / "model", "gpt2")
    apr.convert(path.parent / "model", path, quantize="q4_0", sync=False)
    x = torch.randn(1, 3, 32, requires_grad=True)
    models = apr.torch.from_pretrained(path)[0], by_transformers(transformers, path)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(inputs_embeds=x).logits.std(), x) for each in models)
    )


@pytest.mark.parametrize("how", ["from_pretrained", "load_model"])
def test_int8_reaches_the_experts(torch, transformers, path, how):
    save_decoder(path.parent / "model", "mixtral")
    apr.convert(path.parent / "model", path, quantize="q8_0", sync=False)
    reference = by_transformers(transformers, path)
    inputs = torch.randn(5, 32), torch.tensor([[0, 3]] * 5), torch.ones(5, 2)
    models = loaded(torch, how, path, reference, activations="int8"), reference
    found, expected = (each.model.layers[0].mlp.experts(*inputs) for each in models)
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.03


def test_a_vit_loads_under_its_published_names_with_its_processor(torch, transformers, path):
    from PIL import Image

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder := path.parent / "model")
    (folder / "preprocessor_config.json").write_text('{"size": 32, "image_mean": [0.1, 0.2, 0.3]}')
    apr.convert(folder, path, quantize="q8_0", sync=False)
    assert "vit.encoder.layer.0.attention.attention.query.weight" in apr.load(path)
    reference = by_transformers(transformers, path, "AutoModelForImageClassification")

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8))
    expected = transformers.pipeline("image-classification", str(folder.with_name("floats")))(image)
    for how in ("load_model", "from_pretrained"):
        model, processor = loaded(torch, how, path, reference), apr.torch.load_processor(path)
        found = transformers.pipeline("image-classification", model, image_processor=processor)(image)
        assert found == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in expected]


def test_whisper_s_processor(transformers, path):
    apr.convert(model_folder(WHISPER), path, quantize="q8_0", sync=False)
    sound = np.sin(np.arange(16000, dtype=np.float32) / 9)
    processors = (
        apr.torch.load_processor(path),
        transformers.AutoProcessor.from_pretrained(model_folder(WHISPER)),
    )
    np.testing.assert_equal(*(each(sound, sampling_rate=16000).input_features for each in processors))
    assert processors[0].tokenizer("Hello").input_ids == processors[1].tokenizer("Hello").input_ids


def test_a_language_model_has_no_processor(path):
    save_decoder(path.parent / "model")
    assert apr.torch.load_processor(path.parent / "model") is None
