"""The schemes against those who define them: their own libraries, transformers, and llama.cpp."""

from functools import partial

import numpy as np
import pytest

import apr
from tests import llamacpp, tiny
from tests.checkpoints import packing
from tests.checkpoints.test_schemes import FORMS, FP8, GPTQ, as_floats, gguf_values
from tests.mapping import converter

pytestmark = pytest.mark.models


def write_torch(folder, settings, tensors):
    from safetensors.torch import save_file

    tiny.write_folder(folder, {"model_type": "test", "quantization_config": settings}, {})
    save_file({name: t.detach().contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def random_weight(*shape):
    import torch

    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)) * 0.02


@pytest.mark.parametrize(
    ("stored_as", "arguments", "grid"),
    [
        ("float", {"type": "float", "strategy": "tensor"}, (1,)),
        ("float", {"type": "float", "strategy": "channel"}, (44, 1)),
        ("float", {"type": "float", "strategy": "block", "block_structure": [16, 48]}, (3, 3)),
        ("int", {"strategy": "channel"}, (44, 1)),
        ("int", {"strategy": "group", "group_size": 32, "symmetric": False}, (44, 4)),
        ("pack", {"num_bits": 4, "strategy": "group", "group_size": 32}, (44, 4)),
        ("pack", {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False}, (44, 2)),
        ("pack", {"strategy": "channel", "symmetric": False}, (44, 1)),
        (
            "nvfp4-pack",
            {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
            (44, 8),
        ),
    ],
)
def test_compressed_tensors(tmp_path, stored_as, arguments, grid):
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=f"{stored_as}-quantized")
    module = {"weight": random_weight(44, 128), "weight_scale": random_weight(*grid).abs() / 8 + 0.002}
    if not scheme.weights.symmetric:
        module["weight_zero_point"] = (random_weight(*grid) * 100).to(torch.int8)
    if stored_as == "nvfp4-pack":
        module["weight_global_scale"] = torch.tensor([3000.0])
        module["weight_scale"] = (module["weight_scale"] * 3000).to(torch.float8_e4m3fn).float()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    stored = compressor.compress(module, scheme)
    expected = compressor.decompress(stored, scheme)["weight"]
    tensors = {f"w.{name}": tensor for name, tensor in stored.items()}
    found = as_floats(write_torch(tmp_path / "in", config.model_dump(mode="json"), tensors))
    assert found.keys() == {"w.weight"}
    assert len(expected.unique()) > 15
    assert torch.equal(torch.tensor(found["w.weight"]).to(expected.dtype), expected)


@pytest.mark.parametrize("exponents", [False, True])
def test_fp8_blocks_equal_transformers(tmp_path, exponents):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (random_weight(256, 384) * 3000).to(torch.float8_e4m3fn)
    scales = random_weight(2, 3).abs()
    scales = scales.to(torch.float8_e8m0fnu) if exponents else scales
    tensors = {"w.weight": codes, "w.weight_scale_inv": scales}
    found = as_floats(write_torch(tmp_path / "in", FP8 | {"weight_block_size": [128, 128]}, tensors))
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    np.testing.assert_equal(found, {"w.weight": expected.numpy()})


def test_mxfp4_equals_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks = torch.tensor(rng.integers(0, 256, (3, 10, 4, 16), np.uint8))
    scales = torch.tensor(rng.integers(110, 135, (3, 10, 4), np.uint8))
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    found = as_floats(write_torch(tmp_path / "in", {"quant_method": "mxfp4"}, tensors))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    assert found.keys() == {"experts.down_proj"}
    assert np.array_equal(found["experts.down_proj"], expected)


# The converter reads a stored zero of 15 as 16, where GPTQModel reads 0, so no zero here is 0.
AGAINST_THE_CONVERTER = {
    "gptq": (GPTQ | {"desc_act": True}, partial(packing.gptq, shuffled=True, least_zero=1)),
    "gptq-8": (GPTQ | {"bits": 8}, partial(packing.gptq, bits=8, least_zero=1)),
    "gptq-v2": (FORMS["gptq-v2"][0], partial(packing.gptq, v2=True)),
    **{form: FORMS[form] for form in ("gptq-symmetric", "fp8-block", "nvfp4")},
}


@pytest.mark.parametrize("form", AGAINST_THE_CONVERTER)
def test_values_equal_those_of_llama_cpps_converter(tmp_path, form):
    folder, _ = packing.write_llama(tmp_path, *AGAINST_THE_CONVERTER[form])
    apr.convert(folder, tmp_path / "ours.gguf", sync=False)
    theirs = converter.convert(folder, tmp_path / "theirs.gguf", splitting_rule="gpt-2")
    expected = {name: w for name, w in gguf_values(theirs).items() if not name.endswith(".input_scale")}
    np.testing.assert_equal(gguf_values(tmp_path / "ours.gguf"), expected)


def test_transformers_runs_a_packed_model(tmp_path):
    import torch

    import apr.torch

    models = [apr.torch.from_pretrained(folder)[0] for folder in packing.write_llama(tmp_path, *FORMS["awq"])]
    assert torch.equal(*(model(torch.tensor([[1, 2, 3]])).logits for model in models))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_llama_cpp_applies_the_scales_of_nvfp4(tmp_path, model_type):
    found = []
    for folder in packing.write_llama(tmp_path, *FORMS["nvfp4"], model_type):
        apr.convert(folder, folder.with_suffix(".gguf"), sync=False)
        with llamacpp.load(folder.with_suffix(".gguf"), context=32, logits_all=True) as model:
            found.append(llamacpp.logits(model, [1, 2, 3, 4]))
    assert np.std(found[0] - found[1]) < 0.05 * np.std(found[1])  # It rounds NVFP4's inputs to 8 bits.
