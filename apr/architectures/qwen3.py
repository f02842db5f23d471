"""Qwen3's dense models, also as rerankers."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from apr.architectures.classifier import LABELS, WEIGHT, label_names, rows_of
from apr.architectures.decoder import EMBEDDING, OUTPUT
from apr.architectures.keys import VOCABULARY, WIDTH, as_key
from apr.architectures.pooling import POOLING, RANK
from apr.architectures.qwen2 import Qwen
from apr.architectures.rule import Rules, weight
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.formats.huggingface.pipeline import Pipeline, read_pipeline
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.source import Source, Tensor
from apr.tokenizers import pairs

_CLASSIFIER = "Qwen3ForSequenceClassification"
_ANSWERS = ["yes", "no"]
_RERANKER_NAME = r"(?i)qwen3[-_ ]?rerank"
# The prompt on which Qwen3-Reranker was trained. Its first releases give it only in their README.
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_INSTRUCTION}\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Qwen3(Qwen):
    """If it is a reranker, llama.cpp's score is the first value of a softmax over the classifier's rows."""

    name = model_type = "qwen3"
    classes = ("Qwen3ForCausalLM", "Qwen3Model", _CLASSIFIER)
    defaults = {**Qwen.defaults, "head_dim": 128}
    fixed = {**Qwen.fixed, "attention_bias": (False,)}
    unprefixed = (*Qwen.unprefixed, "score.")
    head_norms = True
    may_rank = True

    labels: tuple[str, ...] = ()  # empty unless it is a sequence classifier

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().read_config(config, shapes)
        if _CLASSIFIER in str(config.get("architectures")):
            self.labels = tuple(label_names(config, shapes.get("score.weight", ())))

    def outer_rules(self) -> Rules:
        yield from super().outer_rules()
        if self.labels:
            yield weight("cls.output", "score", (len(self.labels), self.sizes[WIDTH]))

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        return {POOLING: RANK, LABELS: list(self.labels)} | keys if self.labels else keys

    def finish(self, source: Source, files: Files, keys: Keys, tensors: dict[str, Tensor]) -> None:
        """Give a reranker its classifier, its pooling and its template."""
        if lookup(keys, f"{self.name}.{POOLING}", int, RANK) != RANK:
            return  # It embeds texts.
        pipeline, is_official = read_pipeline(files), _is_official_reranker(source, files)
        has_template = pairs.RERANK_TEMPLATE in keys or pairs.takes_pairs(pairs.chat_template(keys))
        if self.labels:
            matrix, (labels, rows) = tensors[WEIGHT], self.classifier_rows()
        elif pipeline.score_tokens or is_official or has_template or _is_tagged_as_reranker(source):
            matrix, labels = tensors.get(OUTPUT) or tensors[EMBEDDING], _ANSWERS
            rows = self.answer_rows(pipeline, keys)
        else:
            return
        _write_template(files, keys, pipeline, is_official=is_official)
        tensors[WEIGHT] = rows_of(matrix, rows, len(labels), f"{source.name}: tensor {matrix.origins[0]!r}")
        keys |= {f"{self.name}.{POOLING}": as_key(RANK), f"{self.name}.{LABELS}": as_key(labels)}

    def classifier_rows(self) -> tuple[list[str], list[int]]:
        """Return the labels, and their rows in the source. The one that means "relevant" must come first."""
        if len(self.labels) == 1:  # Beside a row of zeros, the softmax is the sigmoid.
            return _ANSWERS, [0]
        if len(self.labels) == 2 and self.labels[0].lower() not in ("yes", "true", "relevant", "positive"):
            return list(self.labels[::-1]), [1, 0]
        return list(self.labels), list(range(len(self.labels)))

    def answer_rows(self, pipeline: Pipeline, keys: Keys) -> list[int]:
        """Return the output layer's rows for the tokens whose logits give a language model's score."""
        rows = pipeline.score_tokens or pairs.token_ids(keys, _ANSWERS)
        if max(rows) >= self.sizes[VOCABULARY]:
            raise FormatError(
                f"its LogitScore module names the token {max(rows):,}, but it has {self.sizes[VOCABULARY]:,}"
            )
        return rows


def _is_official_reranker(source: Source, files: Files) -> bool:
    """Return whether it or its base is named Qwen3-Reranker, whose config is that of a chat model."""
    config, card = files.json(CONFIG, dict[str, Any]), source.metadata.model_card
    folder = PurePath(source.name).name
    names = [source.metadata.model_name, config.get("_name_or_path"), folder]
    if card:
        names += [card.name, card.model_id, card.to_dict().get("base_model")]
    return bool(config.get("is_original_qwen3_reranker") or re.search(_RERANKER_NAME, str(names)))


def _is_tagged_as_reranker(source: Source) -> bool:
    card = source.metadata.model_card
    return card is not None and card.to_dict().get("pipeline_tag") == "text-ranking"


def _write_template(files: Files, keys: Keys, pipeline: Pipeline, *, is_official: bool) -> None:
    chat_template = pairs.chat_template(keys)
    if pairs.RERANK_TEMPLATE in keys:
        pairs.set_rerank_template(keys, lookup(keys, pairs.RERANK_TEMPLATE, str))
    elif pipeline.task and not pipeline.uses_template:  # sentence-transformers gives it the bare pair.
        pairs.check_joining(files, keys)
    elif pipeline.uses_template or pairs.takes_pairs(chat_template):
        pairs.set_rerank_template(keys, pairs.as_rerank_template(chat_template, pipeline.prompt))
    elif is_official:
        pairs.set_rerank_template(keys, _PROMPT)
    else:
        raise UnsupportedError(
            "its classifier or its README's pipeline_tag makes it a reranker, but none of its files says how "
            f"a query and a document become one text. {pairs.OWN_TEMPLATE}"
        )
