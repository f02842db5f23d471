"""A tokenizer as GGUF holds it, and the splitting rules that llama.cpp knows by name."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SPACE = "\u2581"  # how SentencePiece spells a space

SPECIAL_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    """Tokens by id. Byte-level BPE has `merges` and a splitting rule; SentencePiece has `scores`."""

    tokens: list[str]
    types: list[int]
    rule: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    flags: dict[str, bool] = field(default_factory=dict)  # by their keys, without the PREFIX


def _byte_level(*, use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(*alternatives: str) -> list[dict[str, Any]]:
    pattern = "|".join((*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"))
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(use_regex=False)]


_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", _LEAD + r"\p{L}+"

RULES = {
    "gpt-2": [_byte_level(use_regex=True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(use_regex=True)],
    "qwen2": _split(*_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n]*"),
    "llama-bpe": _split(*_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*"),
    "tekken": _split(
        f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SYMBOLS + r"[\r\n/]*"
    ),
}
"""The steps of tokenizer.json's `pre_tokenizer` for each value of `tokenizer.ggml.pre`."""

WHOLE_WORD_RULES = ("llama-bpe", "tekken")
"""With these, a word that is in the vocabulary skips the merges, and BOS is added by default."""
