"""DeepSeek's multi-head latent attention, which llama.cpp runs as one large key and value head."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from apr.architectures.decoder import Decoder
from apr.architectures.deepseek_moe import DeepSeekMixture
from apr.architectures.keys import HEAD, HEADS, KV_HEADS, ROTATED, VALUE_HEAD, WIDTH, Setting
from apr.architectures.rule import Rules, weight
from apr.errors import FormatError
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.ops import Reshape, Split, Transpose

Q_RANK, _KV_RANK = "attention.q_lora_rank", "attention.kv_lora_rank"
_KEY, _VALUE = "attention.key_length_mla", "attention.value_length_mla"  # a head's sizes, once expanded


class LatentAttention(DeepSeekMixture):
    settings: ClassVar[Mapping[str, Setting]] = {
        **{key: each for key, each in DeepSeekMixture.settings.items() if key not in (HEAD, KV_HEADS)},
        Q_RANK: Setting("q_lora_rank", optional=True),
        _KV_RANK: Setting("kv_lora_rank"),
        _VALUE: Setting("v_head_dim"),
        ROTATED: Setting("qk_rope_head_dim"),
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **Decoder.defaults,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "v_head_dim": 128,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
    }
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {**Decoder.fixed, "attention_bias": (False,)}
    harmless = ("head_dim", "qk_head_dim", "num_key_value_heads")  # They follow from the other sizes.

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self._set_heads(config.count("qk_nope_head_dim") + self.rotated())

    def _set_heads(self, key_size: int) -> None:
        rank = self.sizes[_KV_RANK]
        self.sizes |= {_KEY: key_size, KV_HEADS: 1, HEAD: rank + self.rotated(), VALUE_HEAD: rank}

    def check(self) -> None:
        super().check()
        if self.sizes[_KEY] <= self.rotated():
            raise FormatError(f"the key {_KEY!r} must exceed {self.rotated()}, found {self.sizes[_KEY]}")

    def attention(self, layer: int) -> Rules:
        width, heads, key, value = (self.sizes[each] for each in (WIDTH, HEADS, _KEY, _VALUE))
        if rank := self.sizes[Q_RANK]:
            yield weight("attn_q_a", "self_attn.q_a_proj", (rank, width))
            yield self.norm("attn_q_a_norm", "self_attn.q_a_layernorm", rank)
            yield weight("attn_q_b", "self_attn.q_b_proj", (heads * key, rank))
        else:
            yield weight("attn_q", "self_attn.q_proj", (heads * key, width))
        rank, unrotated = self.sizes[_KV_RANK], key - self.rotated()
        yield weight("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (rank + self.rotated(), width))
        yield self.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", rank)
        # llama.cpp multiplies the queries by the keys' part of kv_b, so that the cache holds only the latent.
        by_head = Reshape((heads * (unrotated + value), rank), (heads, unrotated + value, rank))
        keys, values = (Split(part, (unrotated, value), axis=1) for part in range(2))
        yield weight("attn_k_b", "self_attn.kv_b_proj", (heads, rank, unrotated), by_head, keys, Transpose())
        yield weight("attn_v_b", "self_attn.kv_b_proj", (heads, value, rank), by_head, values)
        yield weight("attn_output", "self_attn.o_proj", (width, heads * value))

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        super().read_keys(keys, shown)
        self._set_heads(lookup(keys, _KEY, int))

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        return super().config(keys, tensors) | {
            "num_key_value_heads": self.sizes[HEADS],
            "q_lora_rank": self.sizes[Q_RANK] or None,
            "qk_nope_head_dim": self.sizes[_KEY] - self.rotated(),
        }
