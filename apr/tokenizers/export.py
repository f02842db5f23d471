"""GGUF's tokenizer keys, from a Hugging Face model's files."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from apr.errors import FormatError, UnsupportedError
from apr.formats.gguf.values import Keys, Kind, typed
from apr.formats.huggingface.config import Files, Settings
from apr.tokenizers.reading import (
    TOKENIZER,
    AddedToken,
    TokenizerConfig,
    TokenizerFile,
    read_vocabulary,
    steps_of,
)
from apr.tokenizers.vocabulary import PREFIX, SPECIAL_KEYS, TEMPLATE, TokenType, Vocabulary

# What the tokenizer classes of transformers assume.
_USUAL_TOKENS = {"bos": ("<s>",), "eos": ("</s>", "<|endoftext|>"), "unk": ("<unk>",), "pad": ()}
# llama.cpp ends a reply at these by their text.
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")


def tokenizer_keys(files: Files, model: Settings, architecture: str, size: int, notes: list[str]) -> Keys:
    """The keys for embeddings of `size` rows."""
    file = files.json(TOKENIZER, TokenizerFile)
    config = files.json("tokenizer_config.json", TokenizerConfig)
    vocabulary = read_vocabulary(files, file, config, architecture, size, notes)
    if len(set(vocabulary.tokens)) < size:
        ((token, _),) = Counter(vocabulary.tokens).most_common(1)
        raise FormatError(f"its tokenizer has the token {token!r:.60} under two ids, which llama.cpp refuses")

    ids = _special_ids(files, config, model, vocabulary, notes)
    flags = vocabulary.flags | _added_ends(file, config, vocabulary, ids)
    if vocabulary.scores:
        notes += _sentencepiece_notes(file, vocabulary)
        if config.add_prefix_space is not None:
            flags["add_space_prefix"] = config.add_prefix_space
    if config.clean_up_tokenization_spaces is not None:
        flags["clean_spaces"] = config.clean_up_tokenization_spaces

    keys = {
        "model": typed(Kind.STRING, "llama" if vocabulary.scores else "gpt2"),
        "pre": typed(Kind.STRING, vocabulary.rule),
        "tokens": typed(Kind.STRING, vocabulary.tokens),
        "token_type": typed(Kind.I32, vocabulary.types),
    }
    if vocabulary.scores:
        keys["scores"] = typed(Kind.F32, vocabulary.scores)
        if scheme := _prepend_scheme(file):
            keys["metaspace.prepend_scheme"] = typed(Kind.STRING, scheme)
    else:
        keys["merges"] = typed(Kind.STRING, vocabulary.merges)
    keys |= {SPECIAL_KEYS.get(role, f"{role}_token_id"): typed(Kind.U32, ids[role]) for role in ids}
    keys |= {name: typed(Kind.BOOL, value) for name, value in flags.items()}
    files.used |= {"vocab.json", "merges.txt"}  # They repeat tokenizer.json.
    return {PREFIX + name: value for name, value in keys.items()} | _template_keys(files, config)


def _special_ids(
    files: Files, config: TokenizerConfig, model: Settings, vocabulary: Vocabulary, notes: list[str]
) -> dict[str, int]:
    tokens = vocabulary.tokens
    older = files.json("special_tokens_map.json", TokenizerConfig)
    generation = files.json("generation_config.json", dict[str, Any])

    def numbered(value: object) -> list[int]:
        listed = value if isinstance(value, list) else [value]
        return [number for number in listed if type(number) is int and 0 <= number < len(tokens)]

    def spelled(*names: str | AddedToken | None) -> list[int]:
        for name in filter(None, names):
            with suppress(ValueError):
                return [tokens.index(name if isinstance(name, str) else name.content)]
        return []

    ids = {}
    for role in SPECIAL_KEYS:
        named = spelled(getattr(config, f"{role}_token"), getattr(older, f"{role}_token"))
        if found := named or numbered(model.get(f"{role}_token_id")) or spelled(*_USUAL_TOKENS[role]):
            ids[role] = found[0]
    ends = numbered(model.get("eos_token_id")) + numbered(generation.get("eos_token_id"))
    if "eos" not in ids:
        if not ends:
            raise FormatError("it names no token that ends a text; set eos_token in tokenizer_config.json")
        ids["eos"] = ends[0]
    ids.setdefault("bos", ids["eos"])  # Without one, llama.cpp would take token 11.
    others = [end for end in dict.fromkeys(ends) if end != ids["eos"] and tokens[end] not in _KNOWN_ENDS]
    ids |= dict(zip(("eot", "eom"), others, strict=False))
    if unheld := [tokens[end] for end in others[2:]]:
        notes.append(f"GGUF holds three tokens that end a reply, so llama.cpp may run past {unheld!r:.200}")
    for role in ids.keys() & SPECIAL_KEYS:
        # transformers matches these in text even where no file lists them as added tokens.
        if vocabulary.types[ids[role]] == TokenType.NORMAL and re.fullmatch(r"<.+>", tokens[ids[role]]):
            vocabulary.types[ids[role]] = TokenType.CONTROL
    return ids


def _added_ends(
    file: TokenizerFile, config: TokenizerConfig, vocabulary: Vocabulary, ids: dict[str, int]
) -> dict[str, bool]:
    """Whether a text gets BOS and EOS. The post-processor is what really runs, so it wins."""
    steps = steps_of(file.post_processor)
    if not steps:
        usual = bool(vocabulary.scores) and not file.model.vocab
        add_bos = usual if config.add_bos_token is None else config.add_bos_token
        return {"add_bos_token": add_bos, "add_eos_token": bool(config.add_eos_token)}
    pieces: list[str | None] = [None]
    for step in steps:
        if step.get("type") != "ByteLevel":
            try:
                pieces = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            except (KeyError, TypeError, AttributeError):
                raise UnsupportedError(
                    f"{TOKENIZER} has a post-processor that llama.cpp lacks: {step!r:.200}"
                ) from None
    bos, eos = vocabulary.tokens[ids["bos"]], vocabulary.tokens[ids["eos"]]
    if pieces not in ([None], [bos, None], [None, eos], [bos, None, eos]):
        added = [piece for piece in pieces if piece]
        raise UnsupportedError(
            f"{TOKENIZER} adds {added!r:.200} to each text, but llama.cpp can add only {bos!r} and {eos!r}"
        )
    return {"add_bos_token": pieces[0] is not None, "add_eos_token": pieces[-1] is not None}


def _prepend_scheme(file: TokenizerFile) -> str | None:
    schemes = [step.get("prepend_scheme") for step in steps_of(file.pre_tokenizer)]
    return next((scheme for scheme in ("first", "always") if scheme in schemes), None)


def _sentencepiece_notes(file: TokenizerFile, vocabulary: Vocabulary) -> list[str]:
    notes = []
    if _prepend_scheme(file) == "first":
        notes.append("llama.cpp puts a space after each special token, which this tokenizer does not")
    if TokenType.BYTE not in vocabulary.types:
        notes.append("its tokenizer has no byte tokens, so llama.cpp fails on characters that it lacks")
    return notes


def _template_keys(files: Files, config: TokenizerConfig) -> Keys:
    if "chat_template.jinja" in files.paths:
        templates = {"default": files.text("chat_template.jinja")}
    else:
        listed = files.json("chat_template.json", TokenizerConfig).chat_template or config.chat_template or []
        templates = (
            {"default": listed} if isinstance(listed, str) else {item.name: item.template for item in listed}
        )
    for path in files.paths:
        if named := re.fullmatch(r"additional_chat_templates/(.+)\.jinja", path):
            templates[named[1]] = files.text(path)
    keys = {TEMPLATE: typed(Kind.STRING, templates.pop("default"))} if "default" in templates else {}
    others = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in sorted(templates.items())}
    keys |= {f"{TEMPLATE}.{name}": typed(Kind.STRING, text) for name, text in others.items()}
    if others:
        keys[f"{TEMPLATE}s"] = typed(Kind.STRING, list(others))
    return keys
