"""A vocabulary from whichever tokenizer files a Hugging Face model has."""

import re
from itertools import repeat
from typing import Any

from msgspec import Struct, field

from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Files
from apr.tokenizers.sentencepiece import MODEL_FILE, read_model
from apr.tokenizers.vocabulary import RULES, SPACE, TokenType, Vocabulary

TOKENIZER = "tokenizer.json"

_LOOKS_SPECIAL = r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]"
_STEP_DEFAULTS = {"use_regex": True, "invert": False, "individual_digits": False}
_RULE_OF_CLASS = {
    "GPT2Tokenizer": "gpt-2",
    "Qwen2Tokenizer": "qwen2",
    "gpt2": "gpt-2",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
}
_ADDED_SCORE, _FILLER_SCORE, _UNMERGED_SCORE = -1e3, -1e4, -1e9

Step = dict[str, Any]


class AddedToken(Struct):
    content: str
    id: int = -1
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Model(Struct):
    type: str = "BPE"
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class TokenizerFile(Struct):
    model: _Model = field(default_factory=_Model)
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[str, AddedToken] = {}
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    chat_template: str | list[NamedTemplate] | None = None


def steps_of(step: Step | None) -> list[Step]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if step is None or step.get("type") != "Sequence":
        return [step] if step else []
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    if not isinstance(inner, list) or not all(isinstance(item, dict) for item in inner):
        raise FormatError(f"{TOKENIZER}: a Sequence must list its steps, found {inner!r:.60}")
    return [leaf for item in inner for leaf in steps_of(item)]


def read_vocabulary(
    files: Files, file: TokenizerFile, config: TokenizerConfig, architecture: str, size: int, notes: list[str]
) -> Vocabulary:
    """The tokens for embeddings of `size` rows."""
    byte_level = any(step.get("type") == "ByteLevel" for step in steps_of(file.pre_tokenizer))
    if MODEL_FILE in files.paths and not byte_level:
        vocabulary = read_model(files.read(MODEL_FILE), notes)
        _check_size(len(vocabulary.tokens) - 1, size)
        fillers = range(len(vocabulary.tokens), size)
        vocabulary.tokens += (f"[PAD{number}]" for number in fillers)
        vocabulary.types += [TokenType.UNUSED] * len(fillers)
        vocabulary.scores += [_FILLER_SCORE] * len(fillers)
    elif TOKENIZER in files.paths:
        vocabulary = _from_tokenizer_file(files, file, size, byte_level=byte_level)
    elif "vocab.json" in files.paths:
        vocabulary = _by_id(files.json("vocab.json", dict[str, int]), size)
        vocabulary.merges = _merges(files, [])
        class_name = (config.tokenizer_class or architecture).removesuffix("Fast")
        if class_name not in _RULE_OF_CLASS or config.add_prefix_space:
            raise UnsupportedError(
                f"without {TOKENIZER}, the splitting rule of {class_name!r:.60} is unknown"
            )
        vocabulary.rule = _RULE_OF_CLASS[class_name]
        if vocabulary.rule == "qwen2":
            vocabulary.flags["normalizer.nfc"] = True
    else:
        raise FormatError(
            f"llama.cpp needs its tokenizer, but it has no {TOKENIZER}, {MODEL_FILE} or vocab.json"
        )
    _add_tokens(vocabulary, _added_tokens(files, file, config), notes)
    return vocabulary


def _from_tokenizer_file(files: Files, file: TokenizerFile, size: int, *, byte_level: bool) -> Vocabulary:
    model = file.model
    plain = not model.continuing_subword_prefix and not model.end_of_word_suffix
    if model.type != "BPE" or not plain or not isinstance(model.vocab, dict):
        raise UnsupportedError(
            f"{TOKENIZER} holds a {model.type!r:.40} model, and only plain BPE can be exported"
        )
    vocabulary = _by_id(model.vocab, size)
    merges, normalizers, splits = (
        _merges(files, model.merges),
        steps_of(file.normalizer),
        steps_of(file.pre_tokenizer),
    )
    if model.byte_fallback and not byte_level:
        _as_sentencepiece(vocabulary, merges, [*normalizers, *splits])
        return vocabulary
    vocabulary.merges = merges
    vocabulary.rule = _rule(splits)
    for normalizer in normalizers:
        if normalizer.get("type") != "NFC":
            raise UnsupportedError(f"{TOKENIZER} has a normalizer that llama.cpp lacks: {normalizer!r:.200}")
        vocabulary.flags["normalizer.nfc"] = True
    return vocabulary


def _rule(steps: list[Step]) -> str:
    for name, rule in RULES.items():
        if len(rule) == len(steps) and all(
            wanted.items() <= (_STEP_DEFAULTS | step).items()
            for wanted, step in zip(rule, steps, strict=True)
        ):
            return name
    raise UnsupportedError(
        f"{TOKENIZER} has a pre-tokenizer that is none of {', '.join(RULES)}, so llama.cpp would split text "
        f"differently: {steps!r:.400}"
    )


def _check_size(last_id: int, size: int) -> None:
    if last_id >= size:
        raise FormatError(f"its tokenizer has ids up to {last_id:,}, but its embeddings have {size:,} rows")


def _by_id(ids: dict[str, int], size: int) -> Vocabulary:
    _check_size(max(ids.values(), default=0), size)
    by_id = dict(zip(ids.values(), ids, strict=True))
    if len(by_id) != len(ids) or min(by_id, default=-1) < 0:
        raise FormatError("its tokenizer must have tokens, each with an id of its own from 0 up")
    vocabulary = Vocabulary(list(map(by_id.get, range(size))), [int(TokenType.NORMAL)] * size)  # type: ignore[arg-type]
    for number in range(size) - by_id.keys() if len(by_id) < size else ():
        vocabulary.tokens[number], vocabulary.types[number] = f"[PAD{number}]", TokenType.UNUSED
    return vocabulary


def _merges(files: Files, listed: list[str | tuple[str, str]]) -> list[str]:
    """Each merge as its halves joined by a space. A space in a half is spelled as byte-level BPE does."""
    merges = [
        merge if isinstance(merge, str) else " ".join([half.replace(" ", "\u0120") for half in merge])
        for merge in listed
    ]
    if not merges and "merges.txt" in files.paths:
        lines = [line.strip(" \t") for line in files.text("merges.txt").split("\n")]
        merges = list(filter(None, lines[lines[0].startswith("#version") :]))
    if not merges:
        raise FormatError(f"its BPE tokenizer has no merges, in {TOKENIZER} or in merges.txt")
    if set(map(str.count, merges, repeat(" "))) != {1}:
        bad = next(merge for merge in merges if merge.count(" ") != 1)
        raise FormatError(f"a merge must be two tokens with a space between them, found {bad!r:.60}")
    return merges


def _as_sentencepiece(vocabulary: Vocabulary, merges: list[str], steps: list[Step]) -> None:
    """llama.cpp joins the pair with the best score, so scores in the merges' order give the same ids."""
    adds_space = False
    for step in steps:
        kind = step.get("type")
        if kind == "Prepend" and step.get("prepend") == SPACE:
            adds_space = True
        elif kind == "Metaspace" and step.get("replacement") == SPACE:
            adds_space |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
        elif (kind, step.get("pattern"), step.get("content")) != ("Replace", {"String": " "}, SPACE):
            raise UnsupportedError(f"{TOKENIZER} has a step that llama.cpp lacks: {step!r:.200}")
    vocabulary.flags["add_space_prefix"] = adds_space
    ranks = {merge.replace(" ", ""): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
    vocabulary.scores = [ranks.get(token, _UNMERGED_SCORE) for token in vocabulary.tokens]
    for number, token in enumerate(vocabulary.tokens):
        if token.startswith("<0x") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            vocabulary.types[number] = TokenType.BYTE


def _added_tokens(files: Files, file: TokenizerFile, config: TokenizerConfig) -> dict[int, AddedToken]:
    added = {
        number: AddedToken(text) for text, number in files.json("added_tokens.json", dict[str, int]).items()
    }
    added |= {token.id: token for token in file.added_tokens}
    for number, token in config.added_tokens_decoder.items():
        if not re.fullmatch(r"[0-9]{1,10}", number):
            raise FormatError(
                f"tokenizer_config.json: an added token's id must be a number, found {number!r:.40}"
            )
        added[int(number)] = token
    return added


def _add_tokens(vocabulary: Vocabulary, added: dict[int, AddedToken], notes: list[str]) -> None:
    if fussy := [token for token in added.values() if token.lstrip or token.rstrip or token.single_word]:
        notes.append(
            "GGUF cannot hold an added token's lstrip, rstrip or single_word, so token ids can differ "
            f"around {fussy[0].content!r:.60}" + f" and {len(fussy) - 1} more" * (len(fussy) > 1)
        )
    for number, token in added.items():
        if not 0 <= number < len(vocabulary.tokens):
            notes.append(f"left out the token {token.content!r}, since the embeddings have no row {number:,}")
            continue
        control = token.special or re.fullmatch(_LOOKS_SPECIAL, token.content, re.DOTALL)
        vocabulary.tokens[number] = token.content if control else token.content.replace(SPACE, " ")
        vocabulary.types[number] = TokenType.CONTROL if control else TokenType.USER_DEFINED
        if vocabulary.scores:
            vocabulary.scores[number] = _ADDED_SCORE
