"""Tiny random decoders of many families, built and saved by transformers itself."""

from pydoc_data.topics import topics

TEXT = topics["exceptions"]
SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_WINDOWS = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWS,
    "gemma4_text": _WINDOWS
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8},
    "gpt_oss": _EXPERTS | _WINDOWS,
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS | {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5},
    "granitemoehybrid": _EXPERTS
    | {"layer_types": ["mamba", "attention"] * 2, "shared_intermediate_size": 32, "mamba_n_heads": 4}
    | {"mamba_d_state": 8, "mamba_chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_5_text": {"head_dim": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "partial_rotary_factor": 1.0}
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "deepseek_v3": {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "kv_lora_rank": 16}
    | {"q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "bloom": {},  # Its layers return tuples.
}


def byte_tokenizer():
    """One token for each byte, after <s>, which is 0."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: at for at, token in enumerate(["<s>", *alphabet, "th"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "h")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="<s>")


def save_decoder(folder, family="llama", **changes):
    """Returns the model, which is the oracle for the folder."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.requires_grad_(False).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model
