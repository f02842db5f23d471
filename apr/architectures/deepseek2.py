"""DeepSeek-V2 and V3: latent attention, in which RoPE rotates a part of each head."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from apr.architectures.base import refusal
from apr.architectures.deepseek_moe import GROUPS, GROUPS_USED, NORMALIZED
from apr.architectures.keys import CONTEXT, LAYERS, MTP_LAYERS, RMS_EPSILON, SOFTMAX, VOCABULARY
from apr.architectures.latent_attention import Q_RANK, LatentAttention
from apr.architectures.loader import is_deepseek_lite
from apr.architectures.rope import ATTENTION_FACTOR, export_rope, rope_settings
from apr.architectures.yarn import Ramp
from apr.errors import UnsupportedError
from apr.formats.huggingface.config import CONFIG, Settings
from apr.metadata.gguf_values import Keys, Kind, lookup, typed

_MSCALE = "rope.scaling.yarn_log_multiplier"  # a tenth of mscale_all_dim
_LATENT_EPSILON = 1e-6  # transformers gives it to the norms of the latents, whatever the config says.
_HARMLESS_EPSILON = 1e-5  # Up to this, it is negligible beside the mean square of a trained latent.


class DeepSeek(LatentAttention):
    name = "deepseek2"
    fixed = {**LatentAttention.fixed, "moe_layer_freq": (1,)}
    rope_kinds: ClassVar[tuple[str, ...]] = ("default", "yarn")
    ignores_adapters = r"output\.weight|.*\.attn_(?:q|q_[ab]|kv_a_mqa|kv_b|[kv]_b)\.weight"

    def check(self) -> None:
        super().check()
        if self.sizes[RMS_EPSILON] > _HARMLESS_EPSILON:
            raise UnsupportedError(
                f"its rms_norm_eps is {self.sizes[RMS_EPSILON]:g}, which llama.cpp gives to the norms within "
                f"attention too, where transformers uses {_LATENT_EPSILON:g}"
            )

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        layers, vocabulary = self.sizes[LAYERS] - self.sizes.get(MTP_LAYERS, 0), self.sizes[VOCABULARY]
        if keys[Q_RANK] and is_deepseek_lite(layers, vocabulary):
            raise refusal("q_lora_rank", keys[Q_RANK], f"assumes that a model of {layers} layers has none")
        return super().more_keys(keys, config) | {VOCABULARY: vocabulary}

    def rope_keys(self, config: Settings) -> Keys:
        rope, size = rope_settings(config), self.rotated()
        keys = export_rope(config, self.rope_support(), size, size, self.sizes[CONTEXT]).keys
        if rope.get("rope_type") == "yarn":
            mscale = rope.get("mscale_all_dim")
            if not mscale or rope.get("mscale") != mscale or rope.get("attention_factor", 1) != 1:
                raise UnsupportedError(
                    f"llama.cpp runs DeepSeek's YaRN only if {CONFIG} sets 'mscale' and 'mscale_all_dim' to "
                    "the same number above 0, and has no 'attention_factor'"
                )
            del keys[ATTENTION_FACTOR]  # llama.cpp derives it from _MSCALE.
            keys[_MSCALE] = typed(Kind.F32, 0.1 * rope.number("mscale_all_dim"))
        return keys

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        config = super().config(keys, tensors)
        scaling = config["rope_scaling"]
        mscale = round(10 * lookup(keys, _MSCALE, float, 0.0), 6)
        if scaling and (mscale <= 0 or ATTENTION_FACTOR in keys):
            raise UnsupportedError("it scales attention in a way that no DeepSeek config can say")
        if scaling:
            scaling |= {"mscale": mscale, "mscale_all_dim": mscale}
        return config


class DeepSeekV2(DeepSeek):
    model_type = "deepseek_v2"
    classes = ("DeepseekV2ForCausalLM",)
    defaults = {**DeepSeek.defaults, "n_routed_experts": 64, "n_shared_experts": 2}
    fixed = {
        **DeepSeek.fixed,
        "mlp_bias": (False,),
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
    }
    aliases = {"num_experts": "n_routed_experts"}
    gating = SOFTMAX

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        if config.get("topk_method", "greedy") == "greedy":
            self.sizes[GROUPS] = self.sizes[GROUPS_USED] = 1

    def check(self) -> None:
        super().check()
        if self.sizes[GROUPS] != self.sizes[GROUPS_USED]:
            raise UnsupportedError(
                "its topk_method is 'group_limited_greedy', which ranks a group by its best expert, "
                "but llama.cpp ranks it by its best two"
            )
        if self.sizes[NORMALIZED]:
            raise UnsupportedError(
                "it sets norm_topk_prob, which llama.cpp follows and transformers does not"
            )


class DeepSeekV3(DeepSeek):
    model_type = "deepseek_v3"
    classes: ClassVar[tuple[str, ...]] = ("DeepseekV3ForCausalLM",)
    defaults = {
        **DeepSeek.defaults,
        "max_position_embeddings": 4096,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
    }
    fixed = {
        **DeepSeek.fixed,
        "rope_interleave": (True,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }
    # llama.cpp ignores this key, but Kimi K2 is published with 1, so that gives only a note.
    yarn_settings = ("beta_fast",)

    _prediction_layers: list[int]

    @classmethod
    def restores(cls, keys: Keys) -> bool:
        return super().restores(keys) and not lookup(keys, MTP_LAYERS, int, 0)

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self._prediction_layers = self.prediction_layers(shapes)

    def rope_keys(self, config: Settings) -> Keys:
        keys, usual = super().rope_keys(config), Ramp().beta_fast
        if (beta := lookup(keys, "rope.scaling.yarn_beta_fast", float, usual)) != usual:
            self.notes.append(
                f"run it with --yarn-beta-fast {beta:g}: llama.cpp ignores that setting in such a file"
            )
        return keys

    def left_out(self) -> dict[str, str]:
        """Leave out the layers for multi-token prediction too, as llama.cpp's converter does."""
        layers = "|".join(map(str, self._prediction_layers))
        return super().left_out() | {rf"layers\.({layers})\..*": "for multi-token prediction"}

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        return super().config(keys, tensors) | {"num_nextn_predict_layers": 0}
