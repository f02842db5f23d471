"""Qwen4-Exp: Qwen3.5 with experts, several residual streams, sparse attention and a table of n-grams.

A hyper-connection stands where Qwen3.5 has a norm. It mixes the streams into a block's input, and says how
much of the block's output each stream gets. An indexer chooses the blocks of tokens that a query attends to.
"""

from collections.abc import Collection, Mapping
from typing import Any

from apr.architectures.base import refusal
from apr.architectures.deltanet import DeltaNetMixture
from apr.architectures.keys import (
    INDEXER_HEAD,
    INDEXER_HEADS,
    INDEXER_TOKENS,
    LAYERS,
    MTP_LAYERS,
    WIDTH,
    Setting,
    per_layer,
)
from apr.architectures.ngram_table import CONSTANTS, TABLE, NgramTable
from apr.architectures.qwen35 import Qwen35
from apr.architectures.rule import OneOf, Rule, Rules, under, weight
from apr.errors import FormatError
from apr.formats.huggingface.config import Files, Settings
from apr.metadata.gguf_values import Keys
from apr.tensors.ops import Join, Split, Squeeze
from apr.tensors.roles import Role
from apr.tensors.source import Source, Tensor

_STREAMS, _MIXING_RANK = "hyper_connection.count", "hyper_connection.low_rank"
_BLOCKS = "attention.compress_ratios"  # by layer, the tokens in a block of the indexer, or 0
_GATE = "output_gate_type"


class Qwen4Exp(DeltaNetMixture, Qwen35):
    name = "qwen4exp"
    model_type = "qwen4_exp_text"
    classes = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
    settings = {
        **DeltaNetMixture.settings,
        _STREAMS: Setting("hc_count"),
        _MIXING_RANK: Setting("hc_lowrank"),
        INDEXER_HEADS: Setting("indexer_n_heads"),
        INDEXER_HEAD: Setting("indexer_head_dim"),
        INDEXER_TOKENS: Setting("indexer_budget"),
    }
    defaults = {
        **DeltaNetMixture.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
    }
    fixed = {
        **DeltaNetMixture.fixed,
        "norm_topk_prob": (True,),
        "indexer_kv_heads": (1,),
        _GATE: ("sigmoid",),
    }
    followed = ("indexer_compress_ratio", "ple_layer_ids", "ple_embed_dim")
    # The checkpoint's tensors hold what follows from these.
    harmless = ("seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts")
    is_linear = {**DeltaNetMixture.is_linear, "indexed_attention": False, "qwen_sparse_attention": False}
    residual_writers = {}  # Each stream gets a share of a block's output.

    block: int  # the tokens that the indexer takes or leaves together
    table: NgramTable | None

    def check_fixed(self, config: Settings) -> None:
        super().check_fixed(config)
        if config.get(_GATE) is None:  # transformers then gates with SiLU.
            raise refusal(_GATE, None, "runs only 'sigmoid'")

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.block = config.count("indexer_compress_ratio")
        own = self.outer.section("text_config") or config.values  # The outer eos_token_id may differ.
        self.table = NgramTable.of_config(config, own.get("eos_token_id"), shapes)
        if self.table and config.get("ple_embed_dim", self.sizes[WIDTH]) != self.sizes[WIDTH]:
            raise refusal("ple_embed_dim", config.get("ple_embed_dim"), "needs it to equal 'hidden_size'")

    def check(self) -> None:
        super().check()
        streams, budget, head = (self.sizes[key] for key in (_STREAMS, INDEXER_TOKENS, INDEXER_HEAD))
        if streams < 2:
            raise FormatError("its hc_count is 1, but hyper-connections need at least 2 streams")
        if self.block < 2 or budget % self.block or head < self.rotated():
            raise FormatError(
                "expected an indexer_compress_ratio above 1 that divides the indexer_budget, and an "
                f"indexer_head_dim of at least {self.rotated()}, found {self.block}, {budget} and {head}"
            )
        if self.table:
            self.table.check(self.sizes[WIDTH], self.linear)

    def outer_rules(self) -> Rules:
        yield from super().outer_rules()
        yield from self._mixer("output_hc", "hyper_connection_mixer")
        if self.table:
            yield self.table.rule(self.sizes[WIDTH])

    def final_norm(self) -> Rule:
        return self._stream_norm("output_hc_norm", "hyper_connection_mixer.hc_norm")

    def layer_rules(self, layer: int) -> Rules:
        if self.table and layer == self.table.layer:
            yield from under("ple_", "ple.", self._table_reader(self.table.kernel))
        yield from self._hyper_connection("hc_attn", "attn_hyper_connection")
        yield from self.attention(layer)
        if layer == len(self.linear) or not self.linear[layer]:
            yield from under("indexer.", "self_attn.indexer.", self._indexer())
        yield from self._hyper_connection("hc_ffn", "mlp_hyper_connection")
        yield from self.feed_forward(layer)

    def prediction_rules(self) -> Rules:
        width = self.sizes[WIDTH]
        halves = Join((width, width), axis=1)
        yield weight("nextn.eh_proj", ("fc_embedding", "fc_hidden"), (width, 2 * width), halves)
        yield self.norm("nextn.enorm", "pre_fc_norm_embedding")
        yield self._stream_norm("nextn.hnorm", "pre_fc_norm_hidden")
        yield self._stream_norm("nextn.hc_head_norm", "hyper_connection_mixer.hc_norm")
        yield from self._mixer("nextn.hc_head", "hyper_connection_mixer")

    def _stream_norm(self, gguf: str, source: str) -> Rule:
        return self.norm(gguf, source, self.sizes[_STREAMS] * self.sizes[WIDTH])

    def _mixer(self, gguf: str, source: str) -> list[Rule]:
        """Return the rules for the two low-rank factors that weigh the streams."""
        wide, rank = self.sizes[_STREAMS] * self.sizes[WIDTH], self.sizes[_MIXING_RANK]
        # llama-quantize takes these for the MLP's own matrices, by their names.
        down, up = (Role.FFN_DOWN, Role.FFN_UP) if gguf == "hc_ffn" else (None, None)
        return [
            weight(f"{gguf}_down", f"{source}.input_mix_weight_down", (rank, wide), role=down),
            weight(f"{gguf}_up", f"{source}.input_mix_weight_up", (wide, rank), role=up),
        ]

    def _hyper_connection(self, gguf: str, source: str) -> Rules:
        (down, up), streams = self._mixer(gguf, source), self.sizes[_STREAMS]
        rank, wide = down.shape
        inject = weight(f"{gguf}_inject", f"{source}.block_inject_weight", (streams, wide))
        sources, join = down.sources + inject.sources, Join((rank, streams))
        both = Rule(f"{gguf}_down_inject.weight", sources, (rank + streams, wide), down.role, (join,))
        yield self._stream_norm(f"{gguf}_norm", f"{source}.hc_norm")
        yield OneOf([down, inject], [both])
        yield up

    def _indexer(self) -> Rules:
        head = self.sizes[INDEXER_HEAD]
        rows = self.sizes[INDEXER_HEADS] * head, head
        for index, part in enumerate("qk"):  # llama-quantize leaves these two as floats.
            shape, split = (rows[index], self.sizes[WIDTH]), Split(index, rows)
            yield weight(f"{part}_proj", "index_qk_proj", shape, split, role=Role.ELEMENTWISE)
            yield self.norm(f"{part}_norm", f"{part}_layernorm", head)

    def _table_reader(self, kernel: int) -> Rules:
        width, wide = self.sizes[WIDTH], self.sizes[_STREAMS] * self.sizes[WIDTH]
        yield weight("key", "key_proj", (wide, width))
        yield weight("value", "value_proj", (width, width))
        yield from (self._stream_norm(f"norm_{part}", f"norm_{part}") for part in ("key", "query", "conv"))
        yield weight("conv1d", "conv1d", (wide, kernel), Squeeze(1))

    def left_out(self) -> dict[str, str]:
        constants = rf".*\.ple_embedding\.({'|'.join(CONSTANTS.values())})"
        return super().left_out() | {constants: "that GGUF holds as keys"}

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        blocks = [0 if linear else self.block for linear in self.linear]
        keys[_BLOCKS] = blocks + [self.block] * self.sizes.get(MTP_LAYERS, 0)
        if self.table:
            keys |= self.table.keys(self.sizes[WIDTH])
            if self.outer.values:  # llama.cpp hashes an image's embeddings as this token.
                keys["ple.image_token_id"] = self.outer.count("image_token_id", 248056)
        return super().more_keys(keys, config)

    def finish(self, source: Source, files: Files, keys: Keys, tensors: dict[str, Tensor]) -> None:
        if self.table:
            named = {self.short_name(name): tensor for name, tensor in source.tensors.items()}
            keys |= {
                f"{self.name}.{key}": value for key, value in self.table.constants_as_keys(named).items()
            }

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        super().read_keys(keys, shown)
        self.block = max(per_layer(keys, _BLOCKS, int, self.sizes[LAYERS]))
        self.table = NgramTable.of_keys(keys, shown.get(TABLE, 1))

    def added_tensors(self, keys: Keys) -> dict[str, Tensor]:
        return self.table.constants_as_tensors(keys) if self.table else {}

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        config = super().config(keys, tensors) | {"indexer_compress_ratio": self.block}
        return config | (self.table.config(keys) if self.table else {})
