"""BERT and RoBERTa, for embeddings or, with a classifier, for reranking."""

from collections.abc import Mapping
from typing import ClassVar

from apr.architectures.classifier import label_names
from apr.architectures.decoder import COMPUTED_BY_LLAMA_CPP
from apr.architectures.encoder import Encoder
from apr.architectures.keys import CONTEXT, INNER, LAYERS, VOCABULARY, WIDTH
from apr.architectures.rule import Rule, Rules, under, weight
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.formats.huggingface.pipeline import TO_APR
from apr.metadata.gguf_values import Keys
from apr.tensors.ops import Split
from apr.tensors.roles import Role
from apr.tensors.source import Source, Tensor
from apr.tokenizers import pairs
from apr.tokenizers.traits import TokenizerTraits

_POSITIONS, _TOKEN_TYPES = "embeddings.position_embeddings", "embeddings.token_type_embeddings"
_HEADS = ("Model", "ForMaskedLM", "ForSequenceClassification")


class Bert(Encoder):
    name = "bert"
    model_type = "bert"
    classes: ClassVar[tuple[str, ...]] = tuple(f"Bert{head}" for head in (*_HEADS, "ForPreTraining"))
    defaults = {
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
    }
    fixed = {
        "hidden_act": ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
    }
    harmless = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "embedding_size")
    measured = {
        VOCABULARY: ("embeddings.word_embeddings.weight", 0),
        WIDTH: ("embeddings.word_embeddings.weight", 1),
        CONTEXT: (f"{_POSITIONS}.weight", 0),
        INNER: ("encoder.layer.0.intermediate.dense.weight", 0),
    }
    prefix = "bert."
    unprefixed = ("classifier.",)
    renamed = {".gamma": ".weight", ".beta": ".bias"}
    tokenizer = TokenizerTraits(splitting_rule="roberta-bpe", has_token_types=True)

    # The classifier's two layers, with tanh between them.
    classifier: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")

    token_types: int

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.token_types = config.count("type_vocab_size")
        classifies = "SequenceClassification" in str(config.get("architectures"))
        shape = shapes.get(f"{self.classifier[1]}.weight", ())
        self.labels = label_names(config, shape) if shape or classifies else []

    def rules(self) -> Rules:
        width = self.sizes[WIDTH]
        yield weight("token_embd", "embeddings.word_embeddings", (self.sizes[VOCABULARY], width))
        yield weight("token_types", _TOKEN_TYPES, (self.token_types, width), role=Role.ELEMENTWISE)
        yield self.positions()
        yield weight("token_embd_norm", "embeddings.LayerNorm", (width,), bias="always")
        for layer in range(self.sizes[LAYERS]):
            yield from under(f"blk.{layer}.", f"encoder.layer.{layer}.", self.layer_rules())
        if self.labels:
            yield weight("cls", self.classifier[0], (width, width), bias="always")
            yield weight("cls.output", self.classifier[1], (len(self.labels), width), bias="always")

    def positions(self) -> Rule:
        return weight("position_embd", _POSITIONS, (self.sizes[CONTEXT], self.sizes[WIDTH]))

    def layer_rules(self) -> Rules:
        width, inner = self.sizes[WIDTH], self.sizes[INNER]
        for part in ("query", "key", "value"):
            yield weight(f"attn_{part[0]}", f"attention.self.{part}", (width, width), bias="always")
        yield weight("attn_output", "attention.output.dense", (width, width), bias="always")
        yield weight("attn_output_norm", "attention.output.LayerNorm", (width,), bias="always")
        yield weight("ffn_up", "intermediate.dense", (inner, width), bias="always")
        yield weight("ffn_down", "output.dense", (width, inner), bias="always")
        yield weight("layer_output_norm", "output.LayerNorm", (width,), bias="always")

    def left_out(self) -> dict[str, str]:
        left_out = {
            r"embeddings\.(position|token_type)_ids": COMPUTED_BY_LLAMA_CPP,
            r"(cls\.predictions|cls\.seq_relationship|lm_head)\..*": "of the masked-language-model heads",
        }
        if not (self.labels and self.classifier[0].startswith("pooler.")):
            left_out[r"pooler\.dense\..*"] = "of the pooler, which embeddings do not use"
        return left_out

    def finish(self, source: Source, files: Files, keys: Keys, tensors: dict[str, Tensor]) -> None:
        """Refuse a reranker whose pairs llama.cpp would not read as transformers does."""
        types = tensors["token_types.weight"]
        if self.ranks(keys) and _types_differ(types) and pairs.marks_second_text(files, keys):
            raise UnsupportedError(
                "it marks the second text of a pair with a token type, and llama.cpp gives every token the "
                f"first type, so its scores would be wrong. {TO_APR}. If it only classifies single texts, "
                'set model_input_names to ["input_ids", "attention_mask"] in tokenizer_config.json'
            )
        super().finish(source, files, keys, tensors)


def _types_differ(embeddings: Tensor) -> bool:
    """Return whether the first two token types have different embeddings."""
    data, size = embeddings.data.read(), embeddings.data.size // embeddings.shape[0]
    return embeddings.shape[0] > 1 and data[:size] != data[size : 2 * size]


class Roberta(Bert):
    """RoBERTa, and also XLM-RoBERTa and CamemBERT, which differ only in their tokenizers."""

    model_type = "roberta"
    classes = tuple(name + head for name in ("Roberta", "XLMRoberta", "Camembert") for head in _HEADS)
    prefix = "roberta."
    classifier = ("classifier.dense", "classifier.out_proj")

    first_position: int  # the row after that of the padding token

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        padding = config.get("pad_token_id", 1)
        if type(padding) is not int or not 0 <= padding < self.sizes[CONTEXT] - 1:
            raise FormatError(
                f"{CONFIG}: positions start after 'pad_token_id', so it must be from 0 to "
                f"{self.sizes[CONTEXT] - 2}, found {padding!r:.60}"
            )
        self.first_position = padding + 1
        self.sizes[CONTEXT] -= self.first_position

    def positions(self) -> Rule:
        return super().positions()._replace(ops=(Split(1, (self.first_position, self.sizes[CONTEXT])),))
