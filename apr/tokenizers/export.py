"""GGUF's tokenizer keys, from a Hugging Face model's files.

llama.cpp must give the ids that transformers gives. Anything that would make them differ is an error. The
exceptions are a few limits of llama.cpp that published models run into and no file can avoid.
"""

from collections.abc import Callable

from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.pipeline import TO_APR
from apr.metadata.gguf_values import Keys, Kind, typed
from apr.tokenizers import byte_level, sentencepiece, unigram, wordpiece
from apr.tokenizers.added import check_matching
from apr.tokenizers.reading import TEKKEN, TIKTOKEN, TOKENIZER, TOKENIZER_CONFIG, TokenizerFiles
from apr.tokenizers.special import write_special_tokens
from apr.tokenizers.templates import read_templates, template_keys
from apr.tokenizers.vocabulary import PREFIX, GgufVocabulary, check_templates, numbered

Reader = Callable[[TokenizerFiles], GgufVocabulary]

# The files that came before tokenizer.json, which takes precedence.
_OLDER_FILES: dict[str, Reader] = {
    sentencepiece.MODEL_FILE: sentencepiece.read,
    byte_level.VOCAB_FILE: byte_level.read,
    unigram.MODEL_FILE: unigram.read,
    wordpiece.VOCAB_FILE: wordpiece.read,
}


def export_tokenizer(folder: TokenizerFiles) -> Keys:
    """Return the GGUF keys of the tokenizer and of its chat templates."""
    if folder.config.split_special_tokens:
        raise UnsupportedError(
            f"{TOKENIZER_CONFIG} sets split_special_tokens, but llama.cpp's programs match special tokens"
        )
    vocabulary = _reader(folder)(folder)
    if folder.lowers_case and vocabulary.kind != "bert":
        raise UnsupportedError(
            "sentence-transformers lowers the case of its texts (do_lower_case), which llama.cpp does only "
            f"for WordPiece. {TO_APR}"
        )
    if len(set(vocabulary.tokens)) < folder.rows:
        numbered(vocabulary.tokens)  # This raises an error that names the repeated token.
    check_matching(vocabulary)
    templates = read_templates(folder)
    if not templates and TEKKEN in folder.files.paths:
        folder.notes.append("it has no chat template; for chats, add a chat_template.jinja to its folder")
    all_templates = "\n".join(templates.values())
    write_special_tokens(folder, vocabulary, all_templates)
    for limit in vocabulary.limits:
        check_templates(limit, all_templates)
        folder.notes.append(f"{limit.description}, unlike transformers. No GGUF file can change that")

    if folder.config.clean_up_tokenization_spaces is not None:
        vocabulary.set("clean_spaces", folder.config.clean_up_tokenization_spaces)
    keys = vocabulary.keys
    keys["tokens"] = typed(Kind.STRING, vocabulary.tokens)
    keys["token_type"] = typed(Kind.I32, vocabulary.types)
    if folder.traits.has_token_types:
        keys["token_type_count"] = typed(Kind.U32, folder.model.count("type_vocab_size", 1))
    folder.files.used |= {*_OLDER_FILES, "merges.txt", TEKKEN}  # They repeat tokenizer.json.
    return {PREFIX + name: value for name, value in keys.items()} | template_keys(templates)


def _reader(folder: TokenizerFiles) -> Reader:
    if not folder.has_file:
        for path, reader in _OLDER_FILES.items():
            if path in folder.files.paths:
                return reader
        if TIKTOKEN in folder.files.paths:
            raise UnsupportedError(
                f"{TIKTOKEN} does not say how to split a text, and apr knows that only of Kimi's "
                f"tokenizer. Add a {TOKENIZER}"
            )
        others = ", ".join((*_OLDER_FILES, TEKKEN, TIKTOKEN))
        raise FormatError(f"llama.cpp needs its tokenizer, but it has no {TOKENIZER}, nor any of {others}")
    model = folder.file.model
    if model.algorithm == "WordPiece":
        return wordpiece.read
    if model.algorithm == "Unigram":
        return unigram.read
    if model.algorithm != "BPE":
        raise UnsupportedError(f"{TOKENIZER} holds a {model.algorithm!r:.40} model, which llama.cpp lacks")
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if getattr(model, option):
            raise UnsupportedError(f"{TOKENIZER} sets {option}, which llama.cpp's BPE lacks")
    if folder.is_byte_level:
        return byte_level.read
    if not model.byte_fallback:
        raise UnsupportedError(
            f"{TOKENIZER} has neither a ByteLevel pre-tokenizer nor byte_fallback, so llama.cpp would fail "
            "on characters that it lacks"
        )
    return sentencepiece.read
