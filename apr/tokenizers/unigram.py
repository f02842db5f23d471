"""SentencePiece's Unigram model (Kudo, 2018), as in XLM-RoBERTa. llama.cpp calls it "t5"."""

import binascii

from apr.errors import FormatError, UnsupportedError
from apr.metadata.gguf_values import Kind, Value, typed
from apr.tokenizers.added import build_vocabulary, check_normalized
from apr.tokenizers.protobuf import UNIGRAM, read_model
from apr.tokenizers.reading import TOKENIZER, Step, TokenizerFiles, has, refuse
from apr.tokenizers.vocabulary import (
    FILLER_SCORE,
    PREFIX,
    SPACE,
    GgufVocabulary,
    Restored,
    Stored,
    TokenType,
    numbered,
)

MODEL_FILE = "sentencepiece.bpe.model"

_CHARACTER_MAP = "precompiled_charsmap"
_USUAL = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "mask": "<mask>"}
_SQUEEZE = {"type": "Replace", "pattern": {"Regex": " {2,}"}}
_TRIM = {"type": "Replace", "pattern": {"Regex": r"\A +| +\z"}, "content": ""}


def read(folder: TokenizerFiles) -> GgufVocabulary:
    if _has_own_class(folder):
        folder.assume(_USUAL)
    if folder.has_file:
        pieces, unknown = folder.file.model.vocab, folder.file.model.unk_id
        if not isinstance(pieces, list) or unknown is None or not 0 <= unknown < len(pieces):
            raise FormatError(f"{TOKENIZER}: a Unigram model must list its pieces and have an unk_id")
        if folder.file.model.byte_fallback:
            refuse("model", "Unigram with byte_fallback")
        character_map = _read_steps(folder)
    else:
        model = read_model(folder.files, MODEL_FILE)
        if not _has_own_class(folder):  # CamemBERT has the same file, and numbers its tokens otherwise.
            raise UnsupportedError(
                f"without {TOKENIZER}, only XLM-RoBERTa's ids follow from {MODEL_FILE}. "
                "Load the tokenizer in transformers, and save it again"
            )
        if model.algorithm != UNIGRAM:
            raise UnsupportedError(f"{MODEL_FILE} is not a Unigram model, as XLM-RoBERTa's is")
        # XLM-RoBERTa numbers its special tokens as fairseq did, which moves every other piece up by one.
        pieces = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")]
        pieces += [*zip(model.pieces[3:], model.scores[3:], strict=True), ("<mask>", 0.0)]
        unknown, character_map = 3, model.character_map

    vocabulary = build_vocabulary(folder, numbered([text for text, _ in pieces]))
    vocabulary.usual = _USUAL | {"unk": pieces[unknown][0]}
    if unknown in vocabulary.added:
        vocabulary.types[unknown] = TokenType.UNKNOWN
    for number, token in vocabulary.added.items():
        # As a user-defined token, it would make llama.cpp break each character with the same first byte.
        if vocabulary.types[number] == TokenType.USER_DEFINED and not token.content.isascii():
            vocabulary.types[number] = TokenType.CONTROL
    check_normalized(vocabulary, _is_respelled, "respelled it")
    _check_character_map(character_map)

    scores = [score for _, score in pieces[: folder.rows]]
    vocabulary.set("model", "t5")
    vocabulary.set("pre", "default")
    try:
        vocabulary.keys["scores"] = typed(Kind.F32, scores + [FILLER_SCORE] * (folder.rows - len(scores)))
    except ValueError:
        raise FormatError(f"{TOKENIZER} has a score that float32 cannot hold") from None
    vocabulary.set("add_space_prefix", True)
    vocabulary.set("remove_extra_whitespaces", True)
    vocabulary.keys[_CHARACTER_MAP] = Value(Kind.U8, len(character_map), character_map)
    return vocabulary


def _has_own_class(folder: TokenizerFiles) -> bool:
    """Return whether it is an XLMRobertaTokenizer, which always adds special tokens and splits words."""
    return (folder.class_name or folder.traits.default_class) == "XLMRobertaTokenizer"


def _is_respelled(text: str) -> bool:
    """Return whether the precompiled normalizer changes a text. It is NFKC, and respells whitespace."""
    from unicodedata import is_normalized

    return text.split() != [text] or SPACE in text or not is_normalized("NFKC", text)


def _read_steps(folder: TokenizerFiles) -> bytes:
    """Return the precompiled normalizer. Raise unless the other steps start each word with one space."""
    character_map, squeezes = b"", _has_own_class(folder)
    for step in folder.normalizers:
        if has(step, type="Precompiled") and not character_map:
            try:
                character_map = binascii.a2b_base64(step.get(_CHARACTER_MAP) or "")
            except (ValueError, TypeError):
                raise FormatError(f"{TOKENIZER}: {_CHARACTER_MAP} is not Base64") from None
        elif has(step, **_SQUEEZE) and step.get("content") in (" ", SPACE):
            squeezes = True
        elif not has(step, type="Strip") and not has(step, **_TRIM):
            refuse("normalizer", step)
    *others, last = folder.pre_tokenizers or [{}]
    adds_space = last.get("prepend_scheme", "always") == "always" and last.get("add_prefix_space", True)
    only_whitespace = all(has(step, type="WhitespaceSplit") for step in others)
    is_metaspace = has(last, type="Metaspace", replacement=SPACE)
    if not (is_metaspace and adds_space and only_whitespace and (squeezes or others)):
        refuse("pre-tokenizer", folder.pre_tokenizers)
    return character_map


def _check_character_map(data: bytes) -> None:
    """Raise unless the map is whole: the size of a trie, the trie, and the replacements for its matches."""
    if not data:
        raise UnsupportedError(
            "its Unigram tokenizer has no precompiled normalizer, without which llama.cpp does not take "
            "tabs and line breaks for spaces"
        )
    if int.from_bytes(data[:4], "little") + 4 >= len(data):
        raise FormatError(f"its tokenizer's {_CHARACTER_MAP} is cut short")


def restore(stored: Stored) -> Restored:
    spaces_words = stored.get("add_space_prefix", False) and stored.get("remove_extra_whitespaces", False)
    if not spaces_words or stored.get("normalizer.nfc", False):
        raise UnsupportedError(
            "its Unigram tokenizer does not start each word with one space, or applies NFC, unlike "
            "XLM-RoBERTa's"
        )
    normalizer: Step | None = None
    if character_map := stored.keys.get(_CHARACTER_MAP):
        if character_map.kind not in (Kind.U8, Kind.I8):
            raise FormatError(f"{PREFIX}{_CHARACTER_MAP} must list bytes")
        encoded = binascii.b2a_base64(character_map.stored, newline=False).decode()
        normalizer = {"type": "Precompiled", _CHARACTER_MAP: encoded}
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}
    document = {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": metaspace,
        "model": {
            "type": "Unigram",
            "vocab": list(zip(numbered(stored.tokens), stored.scores(), strict=True)),
        },
    }
    return Restored(document, {"pad": 0, "eos": 1, "unk": 2}, adds_eos=True)
