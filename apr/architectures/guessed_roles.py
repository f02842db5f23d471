"""Guesses roles from the usual names of a decoder's tensors, where no config tells the architecture."""

import re
from collections.abc import Mapping

from apr.architectures.gguf_roles import ELEMENTWISE
from apr.tensors.roles import Hyperparameters, Role
from apr.tensors.source import Tensor

# The patterns are compiled on first use, since most conversions need none of them.
# Each has a tensor's GGUF name first, and then the names that Hugging Face's decoders give it.
_BODY = r"(?:(?:model|language_model|transformer|gpt_neox)\.)*"
_LAYER = _BODY + r"(?:blk|layers|h)\.(\d{1,9})\.(.*)"
_EMBEDDING = _BODY + r"(?:token_embd|embed_tokens|wte|embed_in|word_embeddings)\.weight"
_OUTPUT = _BODY + r"(?:output|lm_head|embed_out)\.weight"
_IN_LAYER = {
    Role.QUERY: r"attn_q|self_attn\.q_proj",
    Role.KEY: r"attn_k|self_attn\.k_proj",
    Role.VALUE: r"attn_(?:v|qkv|kv_b)|self_attn\.(?:v|qkv|kv_b)_proj|attn\.c_attn|\w+\.query_key_value",
    Role.ATTENTION_OUTPUT: r"attn_output|self_attn\.o_proj",
    Role.FFN_GATE: r"ffn_gate\w*|mlp\.[\w.]*gate_proj|\w+\.experts\.\d+\.w1",
    Role.FFN_UP: r"ffn_up\w*|mlp\.(?:[\w.]*up_proj|c_fc|fc1|dense_h_to_4h)|\w+\.experts\.\d+\.w3",
    Role.FFN_DOWN: r"ffn_down\w*|mlp\.(?:[\w.]*down_proj|c_proj|fc2|dense_4h_to_h)|\w+\.experts\.\d+\.w2",
}
_IN_LAYER_PATTERN = "|".join(f"(?P<{role.name}>{names})" for role, names in _IN_LAYER.items())
# transformers keeps a layer's experts in one tensor, with no suffix.
_WEIGHT = r"(?:weight|\.experts\.\w*proj)$"
_NOT_QUANTIZED = {
    Role.POSITION_EMBEDDING: r"(?:position_embd|wpe|embed_positions)\.weight$",
    Role.ROUTER: r"(?:ffn_gate_inp|mlp\.gate|moe\.gate|router)\.weight$",
    Role.ELEMENTWISE: rf"(?:norm|conv1d\w*|rope_freqs)\.weight$|{ELEMENTWISE}",
}
_EXPERT = re.compile(r"\.experts\.(\d{1,9})?|_exps\.")


def looks_like_decoder(names: Mapping[str, object]) -> bool:
    return any(re.fullmatch(_EMBEDDING, name) for name in names) and any(
        re.match(_LAYER, name) for name in names
    )


def with_guessed_role(tensor: Tensor, name: str) -> Tensor:
    in_layer = re.match(_LAYER, name)
    return tensor._replace(
        role=_role(name, in_layer[2] if in_layer else ""),
        layer=int(in_layer[1]) if in_layer else None,
        is_expert=bool(_EXPERT.search(name)),
    )


def _role(name: str, in_layer: str) -> Role:
    if not re.search(_WEIGHT, name):
        return Role.ELEMENTWISE
    for role, pattern in _NOT_QUANTIZED.items():
        if re.search(pattern, name):
            return role
    if found := re.fullmatch(_IN_LAYER_PATTERN, in_layer.removesuffix(".weight")):
        return Role[str(found.lastgroup)]
    if re.fullmatch(_EMBEDDING, name):
        return Role.EMBEDDING
    return Role.OUTPUT if re.fullmatch(_OUTPUT, name) else Role.MATRIX


def guess_normed(tensors: Mapping[str, Tensor]) -> set[str]:
    """Return the tensors whose input a norm bounds in the usual decoder. A copy to GGUF decides again."""
    roles = (Role.EMBEDDING, Role.OUTPUT, Role.QUERY, Role.KEY, Role.VALUE, Role.FFN_GATE, Role.FFN_UP)
    return {name for name, tensor in tensors.items() if tensor.role in roles}


def guess_hyperparameters(tensors: Mapping[str, Tensor]) -> Hyperparameters:
    """Guess the hyperparameters from the shapes of tensors that already have their roles."""
    example = {tensor.role: name for name, tensor in tensors.items() if tensor.shape}

    def has_bias(role: Role) -> bool:
        weights = (name for name, tensor in tensors.items() if tensor.role is role)
        return any(name.removesuffix("weight") + "bias" in tensors for name in weights)

    # Among the architectures that recipes tell apart, only Qwen2 has a bias on K and none on the output.
    architecture = "qwen2" if has_bias(Role.KEY) and not has_bias(Role.ATTENTION_OUTPUT) else "llama"
    heads_per_key = 1
    if Role.KEY in example and (wide := example.get(Role.QUERY) or example.get(Role.EMBEDDING)):
        query_size = tensors[wide].shape[0 if Role.QUERY in example else -1]
        heads_per_key = max(1, query_size // max(1, tensors[example[Role.KEY]].shape[0]))
    layers = 1 + max((tensor.layer or 0 for tensor in tensors.values()), default=0)
    return Hyperparameters(architecture, layers, heads_per_key, _expert_count(tensors))


def _expert_count(tensors: Mapping[str, Tensor]) -> int:
    """Count a layer's experts, which are either stacked in one tensor or stored apart."""
    downs = {name: t.shape for name, t in tensors.items() if t.is_expert and t.role is Role.FFN_DOWN}
    numbers = {found[1] for name in downs if (found := _EXPERT.search(name))}
    return next((shape[0] for shape in downs.values() if len(shape) == 3), len(numbers))
