"""Hugging Face's tokenizer files, from GGUF's keys."""

import re
from bisect import bisect_left
from typing import Any, NamedTuple

from apr.errors import FormatError, UnsupportedError
from apr.formats.gguf.values import Keys, lookup
from apr.tokenizers.vocabulary import (
    PREFIX,
    RULES,
    SPACE,
    SPECIAL_KEYS,
    TEMPLATE,
    WHOLE_WORD_RULES,
    TokenType,
)

_SAME_RULES = {
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
    "pixtral": "tekken",
}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


class Tokenizer(NamedTuple):
    files: dict[str, Any]  # text, or what to write as JSON
    ids: dict[str, Any]  # the settings of config.json


def restore_tokenizer(keys: Keys, size: int) -> Tokenizer:
    own = {key.removeprefix(PREFIX): value for key, value in keys.items() if key.startswith(PREFIX)}
    kind = lookup(keys, f"{PREFIX}model", str)
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(
            f"its tokenizer is {kind!r:.60}, and only BPE and SentencePiece can be restored"
        )
    tokens = _listed(keys, "tokens", str, size)
    types = _listed(keys, "token_type", int, size) if "token_type" in own else [TokenType.NORMAL] * size
    while len(tokens) > 1 and types[-1] == TokenType.UNUSED:
        del tokens[-1], types[-1]
    ids = dict(_SENTENCEPIECE_IDS) if kind == "llama" else {}
    ids |= {role: lookup(own, key, int) for role, key in SPECIAL_KEYS.items() if key in own}
    ids = {role: number for role, number in ids.items() if 0 <= number < len(tokens)}
    special = {f"{role}_token": tokens[number] for role, number in ids.items()}

    model: dict[str, Any] = {"type": "BPE", "vocab": dict(zip(tokens, range(size), strict=False))}
    if kind == "llama":
        scores = _listed(keys, "scores", float, size)
        document = _sentencepiece(own)
        model |= {"merges": _merges_by_score(tokens, types, scores), "unk_token": special.get("unk_token")}
        model |= {"byte_fallback": True, "fuse_unk": True}
        adds_bos = True
    else:
        rule = _rule(own)
        document = _byte_level(own, rule)
        adds_bos = rule in WHOLE_WORD_RULES
        model |= {"merges": _listed(keys, "merges", str, None), "ignore_merges": adds_bos}
    ends = {
        role: ids[role]
        for role, usual in (("bos", adds_bos), ("eos", False))
        if role in ids and lookup(own, f"add_{role}_token", bool, usual)
    }
    document |= {
        "version": "1.0",
        "added_tokens": _added_tokens(tokens, types),
        "post_processor": _post_processor(tokens, ends),
        "model": model,
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": lookup(own, "clean_spaces", bool, False),
        **{f"add_{role}_token": role in ends for role in ("bos", "eos")},
        **special,
    }
    settings: dict[str, Any] = {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
    if more := [
        lookup(own, key, int) for key in ("eot_token_id", "eom_token_id") if key in own and "eos" in ids
    ]:
        settings["eos_token_id"] = list(dict.fromkeys([ids["eos"], *more]))
    return Tokenizer(
        {"tokenizer.json": document, "tokenizer_config.json": config, **_templates(keys)}, settings
    )


def _listed(keys: Keys, name: str, item_class: type, size: int | None) -> list[Any]:
    items: list[Any] = lookup(keys, PREFIX + name, list)
    if bytes in map(type, items):
        raise UnsupportedError(
            f"{PREFIX}{name} holds text that is not UTF-8, which tokenizer.json cannot hold"
        )
    if set(map(type, items)) != {item_class} or size not in (None, len(items)):
        raise FormatError(
            f"{PREFIX}{name} must list {size or 'some'} values of the type {item_class.__name__}, "
            f"found {len(items)}: {items[:3]!r:.60}"
        )
    return items


def _rule(own: Keys) -> str:
    name: str = lookup(own, "pre", str, "default")
    rule = _SAME_RULES.get(name, name)
    if rule not in RULES:
        raise UnsupportedError(
            f"its pre-tokenizer is {name!r:.60}, and only {', '.join(RULES)} can be restored"
        )
    return rule


def _byte_level(own: Keys, rule: str) -> dict[str, Any]:
    steps = [step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step for step in RULES[rule]]
    return {
        "normalizer": {"type": "NFC"} if lookup(own, "normalizer.nfc", bool, rule == "qwen2") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[-1],
    }


def _sentencepiece(own: Keys) -> dict[str, Any]:
    def replacing(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [replacing(" ", SPACE)]
    decoders = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    pre_tokenizer = None
    if lookup(own, "add_space_prefix", bool, True):
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        scheme = lookup(own, "metaspace.prepend_scheme", str, None)
        if scheme in ("first", "always"):
            normalizers = []
            pre_tokenizer = {
                "type": "Metaspace",
                "replacement": SPACE,
                "prepend_scheme": scheme,
                "split": False,
            }
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges_by_score(tokens: list[str], types: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, the best-scoring first."""
    pieces = {token: number for number, token in enumerate(tokens) if types[number] == TokenType.NORMAL}
    lengths = sorted(set(map(len, pieces)))  # Trying every cut of a very long piece would take hours.
    merges = [
        (-scores[number], number, cut)
        for token, number in pieces.items()
        for cut in lengths[: bisect_left(lengths, len(token))]
        if cut and token[:cut] in pieces and token[cut:] in pieces
    ]
    return [(tokens[number][:cut], tokens[number][cut:]) for _, number, cut in sorted(merges)]


def _added_tokens(tokens: list[str], types: list[int]) -> list[dict[str, Any]]:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": number, "content": tokens[number], **plain, "special": kind != TokenType.USER_DEFINED}
        for number, kind in enumerate(types)
        if kind in _ADDED
    ]


def _post_processor(tokens: list[str], ends: dict[str, int]) -> dict[str, Any]:
    def framed(sequence: str, type_id: int) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": tokens[ends[role]], "type_id": type_id}}] if role in ends else []
            for role in ("bos", "eos")
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            tokens[number]: {"id": tokens[number], "ids": [number], "tokens": [tokens[number]]}
            for number in ends.values()
        },
    }


def _templates(keys: Keys) -> dict[str, str]:
    files = {}
    for key in keys:
        if key == TEMPLATE:
            files["chat_template.jinja"] = lookup(keys, key, str)
        elif named := re.fullmatch(rf"{re.escape(TEMPLATE)}\.(\w{{1,100}})", key, re.ASCII):
            files[f"additional_chat_templates/{named[1]}.jinja"] = lookup(keys, key, str)
    return files
