"""DeepSeekMoE, which GLM uses too: dense layers first, then layers with routed and shared experts.

A token may be limited to the experts of its best groups.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from apr.architectures import experts
from apr.architectures.decoder import Decoder
from apr.architectures.keys import (
    DENSE_LAYERS,
    EXPERT_INNER,
    EXPERTS,
    EXPERTS_USED,
    GATING,
    LAYERS,
    SIGMOID,
    WIDTH,
    Setting,
)
from apr.architectures.loader import gating_of
from apr.architectures.rule import OneOf, Rules, tensor, weight
from apr.errors import FormatError
from apr.formats.huggingface.config import Settings
from apr.metadata.gguf_values import Keys
from apr.tokenizers.traits import TokenizerTraits

GROUPS, GROUPS_USED = "expert_group_count", "expert_group_used_count"
NORMALIZED = "expert_weights_norm"
SHARED, SCALE = "expert_shared_count", "expert_weights_scale"


class DeepSeekMixture(Decoder):
    settings: ClassVar[Mapping[str, Setting]] = {
        **Decoder.settings,
        EXPERTS: Setting("n_routed_experts"),
        EXPERTS_USED: Setting("num_experts_per_tok"),
        EXPERT_INNER: Setting("moe_intermediate_size"),
        SHARED: Setting("n_shared_experts"),
        DENSE_LAYERS: Setting("first_k_dense_replace", optional=True),
        SCALE: Setting("routed_scaling_factor", float),
        NORMALIZED: Setting("norm_topk_prob", bool),
        GROUPS: Setting("n_group"),
        GROUPS_USED: Setting("topk_group"),
    }
    aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "n_routed_experts"}
    # The tensors show whether there are layers for multi-token prediction.
    harmless: ClassVar[tuple[str, ...]] = ("num_nextn_predict_layers", "num_mtp_layers")
    tokenizer = TokenizerTraits(splitting_rule="glm4")
    gating: ClassVar[int] = SIGMOID  # With SIGMOID, a bias on the scores helps to choose the experts.

    def implied(self, key: str) -> Any:
        return {GROUPS: 1, GROUPS_USED: 1, SCALE: 1.0}.get(key) or super().implied(key)

    def feed_forward(self, layer: int) -> Rules:
        if layer < self.sizes[DENSE_LAYERS]:
            yield from super().feed_forward(layer)
            return
        count, inner, width = (self.sizes[key] for key in (EXPERTS, EXPERT_INNER, WIDTH))
        yield weight("ffn_gate_inp", "mlp.gate", (count, width))
        if self.gating == SIGMOID:
            yield tensor("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (count,))
        yield self.routed_experts(count, inner, width)
        yield from self.mlp(inner * self.sizes[SHARED], "mlp.shared_experts", "_shexp")

    def routed_experts(self, count: int, inner: int, width: int) -> OneOf:
        return experts.routed("mlp.experts", count, inner, width)

    def check(self) -> None:
        super().check()
        check_groups(self.sizes)

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        return keys | needed_groups(keys) | {GATING: self.gating}

    @classmethod
    def restores(cls, keys: Keys) -> bool:
        return super().restores(keys) and gating_of(cls.name, keys) == cls.gating

    def prediction_layers(self, names: Collection[str]) -> list[int]:
        """Find the layers for multi-token prediction by their tensors. A config may count absent ones."""
        later = itertools.count(self.sizes[LAYERS])
        return list(itertools.takewhile(lambda layer: f"layers.{layer}.eh_proj.weight" in names, later))


def check_groups(sizes: Mapping[str, int]) -> None:
    count, used, groups, kept = (sizes[key] for key in (EXPERTS, EXPERTS_USED, GROUPS, GROUPS_USED))
    if count % groups or count < 2 * groups or kept > groups or used > count // groups * kept:
        raise FormatError(
            f"expected equal groups of at least 2 experts, and a token's {used} to fit in its groups, "
            f"found {count} experts, an n_group of {groups} and a topk_group of {kept}"
        )


def needed_groups(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the groups' keys. If a token may use every group, llama.cpp needs that written as 1 of 1."""
    return {key: 1 if sizes[GROUPS] == sizes[GROUPS_USED] else sizes[key] for key in (GROUPS, GROUPS_USED)}
