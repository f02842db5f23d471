"""BERT and RoBERTa, for embeddings or, with a classifier, for reranking."""

from collections.abc import Mapping
from typing import Any, ClassVar

from apr.architectures.base import Architecture
from apr.architectures.keys import CONTEXT, EPSILON, HEADS, INNER, LAYERS, VOCABULARY, WIDTH, Setting
from apr.architectures.pooling import POOLING, RANK, read_pooling
from apr.architectures.rule import Rule, Rules, under, weight
from apr.errors import FormatError
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.tensors.ops import Split

_POSITIONS = "embeddings.position_embeddings"
_HEADS = ("Model", "ForMaskedLM", "ForSequenceClassification")


class Bert(Architecture):
    name = "bert"
    model_type = "bert"
    classes: ClassVar[tuple[str, ...]] = tuple(f"Bert{head}" for head in (*_HEADS, "ForPreTraining"))
    settings = {
        LAYERS: Setting("num_hidden_layers"),
        CONTEXT: Setting("max_position_embeddings"),
        WIDTH: Setting("hidden_size"),
        INNER: Setting("intermediate_size"),
        HEADS: Setting("num_attention_heads"),
        EPSILON: Setting("layer_norm_eps", float),
        VOCABULARY: Setting("vocab_size"),
    }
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
    }
    measured = {
        VOCABULARY: ("embeddings.word_embeddings.weight", 0),
        WIDTH: ("embeddings.word_embeddings.weight", 1),
        CONTEXT: (f"{_POSITIONS}.weight", 0),
        INNER: ("encoder.layer.0.intermediate.dense.weight", 0),
    }
    prefix = "bert."
    unprefixed = ("classifier.",)
    renamed = {".gamma": ".weight", ".beta": ".bias"}

    # The classifier's two layers, with tanh between them.
    classifier: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")
    marks_second_text: ClassVar[bool] = True  # of a pair, with a token type of its own

    token_types: int
    labels: int  # 0 without a classifier

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        self.token_types = config.count("type_vocab_size")
        classifies = "SequenceClassification" in str(config.get("architectures"))
        rows = shapes.get(f"{self.classifier[1]}.weight", ())[:1]
        self.labels = max(1, *rows) if rows else int(classifies)

    def check(self) -> None:
        width, heads = self.sizes[WIDTH], self.sizes[HEADS]
        if width % heads:
            raise FormatError(f"its {heads} heads cannot share a width of {width} equally")

    def rules(self) -> Rules:
        width = self.sizes[WIDTH]
        yield weight("token_embd", "embeddings.word_embeddings", (self.sizes[VOCABULARY], width))
        yield weight("token_types", "embeddings.token_type_embeddings", (self.token_types, width))
        yield self.positions()
        yield weight("token_embd_norm", "embeddings.LayerNorm", (width,), bias="always")
        for layer in range(self.sizes[LAYERS]):
            yield from under(f"blk.{layer}.", f"encoder.layer.{layer}.", self.layer_rules())
        if self.labels:
            yield weight("cls", self.classifier[0], (width, width), bias="always")
            yield weight("cls.output", self.classifier[1], (self.labels, width), bias="always")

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
            r"embeddings\.(position|token_type)_ids": "that llama.cpp computes itself",
            r"(cls\.predictions|cls\.seq_relationship|lm_head)\..*": "of the masked-language-model heads",
        }
        if not (self.labels and self.classifier[0].startswith("pooler.")):
            left_out[r"pooler\.dense\..*"] = "of the pooler, which embeddings do not use"
        return left_out

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        keys = super().keys(config, files) | {"attention.causal": False}
        if pooling := read_pooling(files, self.notes) or (RANK if self.labels else None):
            keys[POOLING] = pooling
        else:
            self.notes.append(
                "it names no pooling, so llama.cpp gives a vector for each token unless it gets --pooling"
            )
        if self.labels:
            keys["classifier.output_labels"] = self.label_names(config)
        if pooling == RANK and self.marks_second_text and self.token_types > 1:
            self.notes.append(
                "llama.cpp's scores for a pair of texts will be far from transformers', and may rank in "
                "another order: this model marks the second text with a token type, which llama.cpp ignores. "
                "Single texts, and rerankers built on XLM-RoBERTa, are not affected"
            )
        return keys

    def label_names(self, config: Settings) -> list[str]:
        numbers = list(map(str, range(self.labels)))
        names = config.section("id2label") or {number: f"LABEL_{number}" for number in numbers}
        if names.keys() != set(numbers):
            raise FormatError(
                f"{CONFIG}: 'id2label' must name each of the classifier's {self.labels} outputs, "
                f"found {names!r:.80}"
            )
        return [str(names[number]) for number in numbers]


class Roberta(Bert):
    """Also XLM-RoBERTa and CamemBERT, which differ only in their tokenizers."""

    model_type = "roberta"
    classes = tuple(name + head for name in ("Roberta", "XLMRoberta", "Camembert") for head in _HEADS)
    prefix = "roberta."
    classifier = ("classifier.dense", "classifier.out_proj")
    marks_second_text = False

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
