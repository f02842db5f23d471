"""What the families refuse and report. test_families.py proves what they write."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import apr
from apr.architectures.keys import as_key
from apr.formats.huggingface.config import Files
from apr.formats.opening import open_source
from apr.mapping.counterparts import find_counterparts
from apr.mapping.export import export_architecture
from apr.mapping.families import family_of_config, family_of_keys
from apr.mapping.restore import to_hugging_face
from apr.tensors.data import in_memory
from apr.tensors.options import Access
from apr.tensors.roles import Counterpart, Role
from tests.checkpoints.test_lora import factors, write_adapter
from tests.mapping.test_odd_input import ODD, refusals, variations
from tests.mapping.tiny_models import STRETCHED, config_and_shapes, rope
from tests.tiny import ROWS, Gguf, random_weights, write_folder

LINEAR = "model.layers.0.linear_attn."
HALF = {"rope_type": "linear", "partial_rotary_factor": 0.5}
ROUTES = "model.layers.0.mlp.gate.tid2eid"
NGRAMS = "model.layers.1.ple.ple_embedding."


def model(row, **changes):
    config, shapes = config_and_shapes(row, **changes)
    if row == "gemma2":
        del shapes["lm_head.weight"]
    if row == "deepseek4":
        return config, random_weights(shapes) | {ROUTES: np.resize(np.arange(5), shapes[ROUTES])}
    if row != "qwen4exp":
        return config, random_weights(shapes)
    # The two heads of the n-gram table get the rows that transformers would give them.
    weights = random_weights(shapes | {f"{NGRAMS}ngram_embedding.weight": (128, 32)})
    constants = {"layer_multipliers": [3, 5, 7], "ngram_heads_offsets": [0, 53]}
    constants["ngram_heads_vocab_sizes"] = [53, 59]
    return config, weights | {NGRAMS + name: np.array(values, np.int64) for name, values in constants.items()}


def yarn(**settings):
    return rope("yarn", **STRETCHED, **settings)


def gemma_rope(full, sliding="default"):
    kinds = {"full_attention": full, "sliding_attention": sliding}
    return {"rope_parameters": {layers: rope(kind)["rope_parameters"] for layers, kind in kinds.items()}}


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ("granite", {"is_causal": False}, "is_causal"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("granite", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "per_layer_config"),
        ("qwen2", {"attention_chunk_size": 64}, "attention_chunk_size"),
        ("qwen2", yarn(beta_fast=2), "beta_fast.*rope_freqs"),
        ("qwen3", yarn(truncate=False), "truncate"),
        ("smollm3", yarn(truncate=None), "truncate"),
        ("llama2", rope("longrope", short_factor=[1] * 8, long_factor=[2] * 8), "longrope"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"scale_attn_weights": None}, "scale_attn_weights"),
        ("granitemoe", {"num_experts_per_tok": 6}, "all of 5 experts, found 6"),
        ("granitemoe", {"num_local_experts": 2**30}, "expert_count.*allows 1,024"),
        ("granitehybrid", {"mamba_expand": 4}, "mamba_expand"),
        ("granitehybrid", {"mamba_conv_bias": False}, "mamba_conv_bias"),
        ("granitehybrid", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granitehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granitehybrid", {"layer_types": ["mamba"]}, "layer_types.*must list 2"),
        ("qwen35", {"layer_types": ["sliding_attention"] * 3}, "layer_types.*sliding_attention"),
        ("qwen35", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen35", {"attention_bias": True}, "attention_bias"),
        ("qwen35", rope(mrope_section=[1, 2, 1]), "mrope_section"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config.*sliding_window"),
        ("gemma4", {"per_layer_config": {"3": {"head_dim": 32}}}, "per_layer_config.*one head size"),
        ("gemma4", gemma_rope("yarn"), "'yarn'.*full_attention"),
        ("gemma4", gemma_rope("default", "linear"), "'linear'.*sliding_attention"),
        ("gemma3", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar.*uses 32"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("gemma3", gemma_rope("default", "linear"), "plain RoPE"),
        ("gemma3", rope(), "under 'full_attention'"),
        ("gemma3", {"text_config": {"hidden_size": 64}}, "text_config"),
        ("gemma3", {"sliding_window": None}, "lacks 'sliding_window'"),
        ("phi", rope("linear", factor=2.0), "'linear'"),
        ("phi", rope("longrope", long_factor=[1.0], short_factor=[1.0]), "'long_factor' must list 8"),
        (
            "phi",
            rope("longrope", long_factor=[1] * 8, short_factor=[0] * 8),
            "'short_factor' must be a positive",
        ),
        ("phi", rope(partial_rotary_factor=2), "partial_rotary_factor"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}, "no_rope_layer_interval"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
        ("olmo3", {"rope_parameters": {"full_attention": {"rope_theta": 500.0}}}, "rope_theta"),
        ("mixtral", {"num_local_experts": 4}, "the shape"),
        ("qwen3moe", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3moe", yarn(beta_fast=2), "beta_fast"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gpt-oss", yarn(beta_slow=4), "beta_slow"),
        ("deepseek-v2", {"topk_method": "group_limited_greedy", "n_group": 3}, "group_limited_greedy"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek-v3", yarn(), "mscale_all_dim"),
        ("deepseek-v3", yarn(mscale=1.0, mscale_all_dim=0.5), "mscale_all_dim"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", {"rope_interleave": None}, "rope_interleave"),
        ("deepseek-v3", {"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ("deepseek-v3", {"n_group": 5}, "n_group of 5"),
        ("glm4moe", {"use_qk_norm": True}, "q_norm"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("lfm3", {"use_attention_gate": False}, "use_attention_gate"),
        ("lfm3", {"layer_types": ["conv", "full_attention", "full_attention"]}, "lack 'sliding_attention'"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping.*always applies"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "both kinds"),
        ("qwen3next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3vl", rope(mrope_section=[24, 20, 20]), "mrope_section"),  # With this base, they rotate fast.
        ("qwen4exp", {"output_gate_type": None}, "output_gate_type"),
        ("qwen4exp", {"ple_layer_ids": [1, 2]}, "ple_layer_ids.*at most one"),
        ("qwen4exp", {"ple_layer_ids": [3]}, "linear attention, found 3"),
        ("qwen4exp", {"ple_embed_dim": 32}, "ple_embed_dim"),
        ("qwen4exp", {"indexer_compress_ratio": 5}, "divides the indexer_budget"),
        ("nemotron-h", {"hybrid_override_pattern": "M-*E"}, "not both MLPs"),
        ("nemotron-h", {"hybrid_override_pattern": "M-*?"}, "hybrid_override_pattern"),
        ("nemotron-h", {"mamba_dt_limit": [0.0, 0.1]}, "time_step_limit"),
        ("mistral4", rope(), "'default'"),
        ("glm4moe-lite", {"mlp_layer_types": ["sparse", "dense"]}, "dense layers to come first"),
        ("glm-dsa", {"indexer_types": ["shared", "full"]}, "first sparse layer has no indexer"),
        ("glm-dsa", {"index_head_dim": 96}, "index_head_dim"),
        ("glm5-next", {"indexer_types": ["full", "shared", "full"]}, "no indexer"),
        ("glm5-next", {"layer_types": ["linear_attention"] * 3}, "both kinds"),
        ("glm5-next", {"linear_attn_config": {"num_heads": 2}}, "linear_num_heads"),
        ("glm5-next", {"linear_lower_bound": 1.0}, "linear_lower_bound"),
        ("glm5-next", {"index_kpool": 5}, "divides the index_topk"),
        ("glm5-next", {"qk_rope_head_dim": 8}, "qk_rope_head_dim"),
        ("glm5-next", {"index_kpool_always_select_tail": False}, "select_tail"),
        ("deepseek4", {"compress_ratios": [0, 0, 128]}, "no 'compressed_sparse_attention'"),
        ("deepseek4", {"hc_mult": 2}, "hc_mult.*only 4"),
        ("deepseek4", {"compress_ratios": [0, 4, 64]}, "compress_ratios.*0, 4 or 128"),
        ("deepseek4", {"compress_rate_csa": 8}, "compress_rate_csa"),
        ("deepseek4", {"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "come first"),
        ("deepseek4", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek4", {"o_groups": 3}, "o_groups"),
        ("deepseek4", yarn(attention_factor=1.2), "by 1.2"),
        ("deepseek4", {"rope_parameters": {"main": HALF | STRETCHED, "compress": HALF}}, "plain RoPE"),
        ("muse-glimmer", {"layer_rope_theta": [1e4] * 5}, "layer_rope_theta"),
        ("muse-glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("muse-glimmer", rope("linear", factor=2.0), "'linear'"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_named(export, row, changes, message):
    config, weights = model(row)
    with pytest.raises((apr.UnsupportedError, apr.FormatError), match=message):
        export(config | changes, weights)


@pytest.mark.parametrize(
    ("row", "layers", "message"),
    [("gemma3", 62, "query_pre_attn_scalar.*uses 16"), ("deepseek-v3", 27, "q_lora_rank.*27 layers")],
)
def test_what_llama_cpp_assumes_from_the_number_of_layers_must_hold(export, row, layers, message):
    with pytest.raises(apr.UnsupportedError, match=message):
        export(*model(row, num_hidden_layers=layers, first_k_dense_replace=layers, layer_types=None))


def test_settings_of_published_models_convert(export):
    out = export(*model("deepseek-v3", rms_norm_eps=1e-5))
    assert out["deepseek2.attention.layer_norm_rms_epsilon"] == pytest.approx(1e-5)


@pytest.mark.parametrize("infinity", [1e308, math.inf, {"__float__": "Infinity"}])
def test_each_published_way_to_leave_the_time_step_unlimited(export, infinity):
    assert export(*model("nemotron-h", time_step_limit=[0.0, infinity]))["nemotron_h.block_count"] == 4


def test_gemmas_multimodal_class_does_not_cap_its_logits(export):
    text, weights = model("gemma3")
    with pytest.raises(apr.UnsupportedError, match="final_logit_softcapping"):
        export({"model_type": "gemma3", "text_config": text}, weights)


def test_gemma2_may_repeat_its_embeddings_as_its_output_but_have_no_other(export):
    config, weights = model("gemma2")
    embeddings = weights["model.embed_tokens.weight"]
    assert "output.weight" not in export(config, weights | {"lm_head.weight": embeddings.copy()}).tensors
    with pytest.raises(apr.UnsupportedError, match="differs from its embeddings"):
        export(config, weights | {"lm_head.weight": -embeddings})


def test_an_adapter_may_not_untie_the_output_of_a_gemma2_gguf(export, tmp_path):
    config, weights = model("gemma2")
    adapter = write_adapter(tmp_path / "adapter", factors("lm_head", ROWS, config["hidden_size"]))
    with pytest.raises(apr.UnsupportedError, match="only with the two tied"):
        apr.convert(export(config, weights).path, tmp_path / "merged.gguf", lora=adapter)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("layer_multipliers", [3, 5], r"layer_multipliers', as I64 \[3\]"),
        ("ngram_heads_offsets", [0, 70], "do not fit a table of 128 rows"),
        ("ngram_heads_vocab_sizes", [0, 59], "do not fit"),
    ],
)
def test_an_ngram_hash_must_stay_within_its_table(export, name, values, message):
    config, weights = model("qwen4exp")
    with pytest.raises(apr.FormatError, match=message):
        export(config, weights | {NGRAMS + name: np.array(values, np.int64)})


def test_the_ngram_hash_keeps_its_own_end_token(export, tmp_path):
    """transformers hashes with the first of text_config's, whichever token ends a reply."""
    text, weights = model("qwen4exp", model_type="qwen4_exp_text", eos_token_id=[3, 4])
    out = export({"model_type": "qwen4_exp", "eos_token_id": 8, "text_config": text}, weights)
    assert (out["qwen4exp.ple.eos_token_id"], out["tokenizer.ggml.eos_token_id"]) == (3, 8)
    apr.convert(out.path, f"{tmp_path}/back/")
    files = (
        json.loads((tmp_path / "back" / name).read_text())
        for name in ("config.json", "generation_config.json")
    )
    assert [file["eos_token_id"] for file in files] == [3, 8]


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float16])
def test_routes_by_id_become_int32_and_must_name_experts(export, dtype):
    config, weights = model("deepseek4")
    routes = weights[ROUTES].astype(dtype)
    out = export(config, weights | {ROUTES: routes}, quantize="q8_0")
    found = out.tensors["blk.0.ffn_gate_tid2eid.weight"]
    np.testing.assert_array_equal(found, routes.astype(np.int32), strict=True)
    with pytest.raises(apr.FormatError, match=r"from 0 to 4 .*found 5"):
        export(config, weights | {ROUTES: routes + 1})


def test_muse_glimmer_comes_back_only_with_one_scale_for_its_queries(export, tmp_path):
    with apr.open(export(*model("muse-glimmer")).path) as file:
        tensors, keys = {name: np.array(file[name]) for name in file}, file.read_file("metadata.gguf")
    tensors["blk.3.attn_q_norm.weight"][5] = 2
    apr.save(tensors, tmp_path / "m.gguf", files={"metadata.gguf": keys})
    with pytest.raises(apr.UnsupportedError, match=r"no config gives its blk\.3\.attn_q_norm"):
        apr.convert(tmp_path / "m.gguf", f"{tmp_path}/back/")


def test_glm_flash_routes_by_sigmoid_without_the_key_as_in_llama_cpp():
    """The converter writes no such key for the published config."""
    keys = {"expert_count": 64, "vocab_size": 154880}
    found = (
        family_of_keys(
            "deepseek2", {name: as_key(value) for name, value in (keys | {"block_count": layers}).items()}
        )
        for layers in (46, 47)
    )
    assert [family.model_type for family in found] == ["deepseek_v2", "deepseek_v3"]


def test_groups_that_limit_nothing_become_one(export):
    """llama.cpp aborts unless it uses fewer groups than there are."""
    out = export(*model("deepseek-v3", topk_group=3))
    assert out["deepseek2.expert_group_count"] == out["deepseek2.expert_group_used_count"] == 1


def test_gpt_oss_without_yarn_does_not_get_transformers_default(export, tmp_path):
    apr.convert(export(*model("gpt-oss", **rope())).path, f"{tmp_path}/back/")
    assert json.loads((tmp_path / "back/config.json").read_text())["rope_scaling"] == {"rope_type": "default"}


def test_a_missing_expert_is_named(export):
    config, weights = model("qwen35moe")
    del weights["model.layers.1.mlp.experts.3.up_proj.weight"]
    with pytest.raises(
        apr.FormatError, match=r"lacks the tensor 'model\.layers\.1\.mlp\.experts\.3\.up_proj"
    ):
        export(config, weights)


def test_a_multimodal_folder_gives_its_language_model(export):
    text, weights = model("qwen35")
    config = {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": text,
    }
    nested = {name.replace("model.", "model.language_model."): values for name, values in weights.items()}
    out = export(config, nested | random_weights({"model.visual.pos_embed.weight": (4, 4)}))
    np.testing.assert_equal(out.tensors, export(text, weights).tensors)
    assert any("--mmproj" in note and "model.visual." in note for note in out.report.notes)


def test_the_outer_config_says_which_tokens_end_a_reply(export):
    text, weights = model("qwen35", eos_token_id=8)
    out = export({"model_type": "qwen3_5", "eos_token_id": [8, 3], "text_config": text}, weights)
    assert out["tokenizer.ggml.eot_token_id"] == 3


def test_a_prediction_layer_that_only_the_config_has_is_not_counted(export):
    out = export(*model("qwen35", mtp_num_hidden_layers=1))
    assert out["qwen35.block_count"] == 3
    assert "qwen35.nextn_predict_layers" not in out.stored


def test_a_glob_reaches_a_stack_by_any_of_its_experts(export):
    out = export(*model("qwen35moe"), tensor_types={"*layers.1.mlp.experts.4.up_proj*": "q8_0"})
    assert [name for name, dtype in out.types.items() if dtype == "Q8_0"] == ["blk.1.ffn_up_exps.weight"]


def test_fused_experts_in_a_gguf_come_back(export, tmp_path):
    config, weights = model("qwen35moe", linear_num_value_heads=2)
    with apr.open(export(config, weights).path) as file:
        tensors, keys = {name: np.array(file[name]) for name in file}, file.read_file("metadata.gguf")
    fused = np.concatenate([tensors.pop(f"blk.0.ffn_{part}_exps.weight") for part in ("gate", "up")], axis=1)
    apr.save(
        tensors | {"blk.0.ffn_gate_up_exps.weight": fused}, tmp_path / "m.gguf", files={"metadata.gguf": keys}
    )
    apr.convert(tmp_path / "m.gguf", f"{tmp_path}/back/")
    restored = load_file(tmp_path / "back" / "model.safetensors")
    np.testing.assert_array_equal(restored["model.layers.0.mlp.experts.gate_up_proj"], fused)


@pytest.mark.parametrize("row", ["granitemoe", "qwen35moe"])
def test_quantized_experts_are_split_and_stacked_without_loss(export, tmp_path, row):
    config, weights = model(row, linear_num_value_heads=2)
    apr.convert(write_folder(tmp_path / "model", config, weights), tmp_path / "m.apr", quantize="q8_0")
    apr.convert(tmp_path / "m.apr", tmp_path / "m.gguf")
    copied, direct = Gguf(tmp_path / "m.gguf"), export(config, weights, quantize="q8_0")
    assert copied.types["blk.0.ffn_up_exps.weight"] == "Q8_0"
    for name in (name for name in direct.types if "_exps" in name):
        np.testing.assert_array_equal(copied.tensors[name], direct.tensors[name])


def test_counterparts_tell_the_expert_and_whether_columns_move(tmp_path):
    source = open_source(write_folder(tmp_path / "model", *model("qwen35moe")), Access())
    architecture, found = find_counterparts(source)
    assert architecture == "qwen35moe"
    expert = found["model.layers.2.mlp.experts.3.down_proj.weight"]
    assert expert == Counterpart("blk.2.ffn_down_exps.weight", Role.FFN_DOWN, False, 3)
    assert found[f"{LINEAR}in_proj_z.weight"] == Counterpart("blk.0.attn_gate.weight", Role.MATRIX, False)
    assert found[f"{LINEAR}out_proj.weight"] == Counterpart("blk.0.ssm_out.weight", Role.MATRIX, True)


@pytest.mark.parametrize(
    "row",
    [
        "granitehybrid-all",
        "qwen35moe",
        "gemma4-all",
        "gemma3",
        "phi-longrope",
        "ministral3-mscale",
        "smollm3",
        "olmo3",
        "gpt-oss",
        "deepseek-v2",
        "deepseek-v3",
        "glm4moe-all",
        "lfm2",
        "lfm3",
        "gemma2",
        "glm-dsa",
        "minimax-m2",
        "mistral4",
        "nemotron-h-moe",
        "qwen3vl",
        "qwen4exp",
        "deepseek4",
        "glm5-next",
        "muse-glimmer",
    ],
)
def test_odd_settings_and_keys_give_a_result_or_a_clear_error(export, row):
    config, weights = model(row, num_experts=6)
    path = export(config, weights).path
    source = open_source(path.parent / "model", Access())

    def map_with(config):
        files = {"config.json": in_memory(json.dumps(config).encode())}
        find_counterparts(replace(source, files=files))
        export_architecture(*family_of_config(config), source, Files(files), may_decode=False)

    objects = [each for each in variations(config) if isinstance(each, dict)]
    assert refusals(map_with, objects[::3]) > 50  # 3 has no factor in common with the count of odd values.
    source = open_source(path, Access())
    own = (key for key in source.metadata.custom if not key.startswith(("general.", "tokenizer.")))
    changed = (apr.Metadata(custom={key: odd}) for key in own for odd in ODD[1::3])
    assert refusals(to_hugging_face, (replace(source, metadata=metadata) for metadata in changed)) > 30
