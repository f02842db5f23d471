"""The architectures that can be exported and restored. Adding one means adding an entry here.

Sizes and settings go by their GGUF keys, less the architecture's prefix.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

LAYERS = "block_count"
CONTEXT = "context_length"
WIDTH = "embedding_length"
INNER = "feed_forward_length"
HEADS = "attention.head_count"
KV_HEADS = "attention.head_count_kv"
HEAD = "attention.key_length"
VOCABULARY = "vocab_size"
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
EPSILON = "attention.layer_norm_epsilon"

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
HF_OUTPUT = "lm_head.weight"

Length = str | tuple[str | int, ...]
"""A size, or a product of sizes and numbers."""


class Module(NamedTuple):
    """A weight and perhaps its bias. `{}` in the names stands for a layer, and `shape` is GGUF's."""

    gguf: str
    hugging_face: str
    shape: tuple[Length, ...]
    bias: str = "never"  # or "optional", or "always"
    transposed: bool = False  # a Conv1D, which Hugging Face stores as [in, out]
    interleaved: bool = False  # llama.cpp rotates neighbouring rows of a head, Hugging Face its two halves


class Architecture(NamedTuple):
    name: str
    classes: Mapping[str, str]  # each model_type and its class; the first is what a GGUF is restored as
    prefix: str
    modules: tuple[Module, ...]
    settings: Mapping[str, str]  # the name in config.json of each GGUF key
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    fixed: Mapping[str, tuple[Any, ...]]  # what llama.cpp cannot be told, and the values that it matches
    derived: str  # a pattern for the tensors that llama.cpp computes by itself
    rope: tuple[str, ...] = ()  # the kinds of RoPE scaling
    any_head_size: bool = False  # or else it is the width over the head count

    def modules_of(self, layers: int) -> Iterator[Module]:
        """Every module of a model, under its own names."""
        yield from (module for module in self.modules if "{}" not in module.gguf)
        for layer in range(layers):
            for module in self.modules:
                if "{}" in module.gguf:
                    yield module._replace(
                        gguf=module.gguf.format(layer), hugging_face=module.hugging_face.format(layer)
                    )


def _decoder(
    *, qkv_bias: str = "never", bias: str = "never", interleaved: bool = False
) -> tuple[Module, ...]:
    queries, values = (HEADS, HEAD), (KV_HEADS, HEAD)
    return (
        Module("token_embd", "embed_tokens", (VOCABULARY, WIDTH)),
        Module("output_norm", "norm", (WIDTH,)),
        Module("blk.{}.attn_norm", "layers.{}.input_layernorm", (WIDTH,)),
        Module("blk.{}.attn_q", "layers.{}.self_attn.q_proj", (queries, WIDTH), qkv_bias, False, interleaved),
        Module("blk.{}.attn_k", "layers.{}.self_attn.k_proj", (values, WIDTH), qkv_bias, False, interleaved),
        Module("blk.{}.attn_v", "layers.{}.self_attn.v_proj", (values, WIDTH), qkv_bias),
        Module("blk.{}.attn_output", "layers.{}.self_attn.o_proj", (WIDTH, queries), bias),
        Module("blk.{}.ffn_norm", "layers.{}.post_attention_layernorm", (WIDTH,)),
        Module("blk.{}.ffn_gate", "layers.{}.mlp.gate_proj", (INNER, WIDTH), bias),
        Module("blk.{}.ffn_up", "layers.{}.mlp.up_proj", (INNER, WIDTH), bias),
        Module("blk.{}.ffn_down", "layers.{}.mlp.down_proj", (WIDTH, INNER), bias),
    )


LLAMA = Architecture(
    name="llama",
    classes={"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"},
    prefix="model.",
    modules=_decoder(qkv_bias="optional", bias="optional", interleaved=True),
    settings={
        LAYERS: "num_hidden_layers",
        CONTEXT: "max_position_embeddings",
        WIDTH: "hidden_size",
        INNER: "intermediate_size",
        HEADS: "num_attention_heads",
        KV_HEADS: "num_key_value_heads",
        HEAD: "head_dim",
        RMS_EPSILON: "rms_norm_eps",
        VOCABULARY: "vocab_size",
    },
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
    fixed={"hidden_act": ("silu", "swish")},
    derived=r"(.*\.)?rotary_emb\.inv_freq",
    rope=("default", "linear", "yarn", "llama3"),
    any_head_size=True,
)

QWEN2 = LLAMA._replace(
    name="qwen2",
    classes={"qwen2": "Qwen2ForCausalLM"},
    modules=_decoder(qkv_bias="always"),
    defaults={**LLAMA.defaults, "max_position_embeddings": 32768},
    rope=("default", "linear", "yarn"),
    any_head_size=False,
)

QWEN3 = QWEN2._replace(
    name="qwen3",
    classes={"qwen3": "Qwen3ForCausalLM"},
    modules=(
        *_decoder(),
        Module("blk.{}.attn_q_norm", "layers.{}.self_attn.q_norm", (HEAD,)),
        Module("blk.{}.attn_k_norm", "layers.{}.self_attn.k_norm", (HEAD,)),
    ),
    defaults={**QWEN2.defaults, "head_dim": 128},
    any_head_size=True,
)

GPT2 = Architecture(
    name="gpt2",
    classes={"gpt2": "GPT2LMHeadModel"},
    prefix="transformer.",
    modules=(
        Module("token_embd", "wte", (VOCABULARY, WIDTH)),
        Module("position_embd", "wpe", (CONTEXT, WIDTH)),
        Module("output_norm", "ln_f", (WIDTH,), "always"),
        Module("blk.{}.attn_norm", "h.{}.ln_1", (WIDTH,), "always"),
        Module("blk.{}.attn_qkv", "h.{}.attn.c_attn", ((3, WIDTH), WIDTH), "always", transposed=True),
        Module("blk.{}.attn_output", "h.{}.attn.c_proj", (WIDTH, WIDTH), "always", transposed=True),
        Module("blk.{}.ffn_norm", "h.{}.ln_2", (WIDTH,), "always"),
        Module("blk.{}.ffn_up", "h.{}.mlp.c_fc", (INNER, WIDTH), "always", transposed=True),
        Module("blk.{}.ffn_down", "h.{}.mlp.c_proj", (WIDTH, INNER), "always", transposed=True),
    ),
    settings={
        LAYERS: "n_layer",
        CONTEXT: "n_positions",
        WIDTH: "n_embd",
        INNER: "n_inner",
        HEADS: "n_head",
        EPSILON: "layer_norm_epsilon",
        VOCABULARY: "vocab_size",
    },
    defaults={"n_layer": 12, "n_head": 12, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    fixed={
        "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    derived=r"h\.\d+\.attn\.(masked_)?bias",
)

ARCHITECTURES = {architecture.name: architecture for architecture in (LLAMA, QWEN2, QWEN3, GPT2)}


def gguf_weight(name: str) -> tuple[str, bool] | None:
    """The GGUF name of a Hugging Face weight of any architecture, and whether it is stored transposed."""
    if name == HF_OUTPUT:
        return OUTPUT, False
    layer = re.search(r"(?<=\.)\d+(?=\.)|$", name)
    assert layer is not None
    pattern = name.replace(f".{layer[0]}.", ".{}.", 1)
    for architecture in ARCHITECTURES.values():
        for module in architecture.modules:
            if pattern.removeprefix(architecture.prefix) == f"{module.hugging_face}.weight":
                return f"{module.gguf.format(layer[0])}.weight", module.transposed
    return None
