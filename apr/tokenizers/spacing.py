"""How a SentencePiece tokenizer spells spaces, and its prepend scheme: when it puts one before the text."""

from typing import Any

from apr.tokenizers.added import check_normalized
from apr.tokenizers.reading import Step, TokenizerFiles, has, refuse
from apr.tokenizers.vocabulary import SPACE, GgufVocabulary, Limit

# The prepend schemes. Metaspace's "first" and "always" put none before another space.
NEVER, FIRST, ALWAYS, EVEN_BEFORE_A_SPACE = "never", "first", "always", "prepend"
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
GEMMA_TOKENS = {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>"}
TOKENS_OF_CLASS = {"LlamaTokenizer": LLAMA_TOKENS, "GemmaTokenizer": GEMMA_TOKENS | {"mask": "<mask>"}}


def own_class(folder: TokenizerFiles) -> str | None:
    """Return the class that transformers loads, if that class replaces the files' steps with its own."""
    name = folder.class_name or folder.traits.default_class
    return name if name in TOKENS_OF_CLASS and not folder.is_generic else None


def scheme_of_class(folder: TokenizerFiles) -> str | None:
    if (name := own_class(folder)) is None:
        return None
    if name == "GemmaTokenizer" or folder.config.add_prefix_space is False:
        return NEVER
    return ALWAYS if folder.config.legacy else FIRST


def check_escaped(vocabulary: GgufVocabulary) -> None:
    """Refuse added tokens that respelling spaces would change. Gemma's runs of spaces work either way."""
    check_normalized(
        vocabulary,
        lambda text: " " in text or (SPACE in text and bool(text.strip(SPACE))),
        "respelled its spaces",
    )


def read_steps(folder: TokenizerFiles, vocabulary: GgufVocabulary) -> tuple[str, bool]:
    """Return the prepend scheme, and whether each space starts a new word."""
    scheme, escaped, splits_words, doubles_space = NEVER, False, False, False
    for step in folder.normalizers:
        if has(step, **_ESCAPE):
            escaped = True
            check_escaped(vocabulary)
        elif has(step, type="Prepend", prepend=SPACE) and scheme == NEVER:
            scheme = EVEN_BEFORE_A_SPACE
            # Early files of Llama 2 and Mistral have normalized special tokens, and must convert.
            check_normalized(vocabulary, lambda text: text not in LLAMA_TOKENS.values(), "put a space first")
            if texts := [token.content for token in vocabulary.added.values() if token.normalized]:
                vocabulary.limits.append(Limit(f"llama.cpp finds {texts} without a space before them too"))
        elif has(step, type="Replace", pattern={"Regex": rf"\A{SPACE}"}, content=SPACE * 2):
            doubles_space = True  # transformers' way to turn "always" into a space before a space too
            check_normalized(vocabulary, lambda _: True, "put a space first")
        else:
            refuse("normalizer", step)
    for step in folder.pre_tokenizers:
        if has(step, type="Metaspace", replacement=SPACE):
            own = NEVER if step.get("add_prefix_space") is False else step.get("prepend_scheme", ALWAYS)
            if own not in (NEVER, FIRST, ALWAYS):
                refuse("pre-tokenizer", step)
            scheme = own if scheme == NEVER else scheme
            escaped, splits_words = True, bool(step.get("split", True))
        elif not (escaped and has(step, type="Split", pattern={"String": " "}) and not step.get("invert")):
            refuse("pre-tokenizer", step)  # Gemma's Split is allowed: by then no space is left to split at.
    if not escaped or (doubles_space and scheme != ALWAYS):
        refuse("way of spelling spaces", [*folder.normalizers, *folder.pre_tokenizers])
    return (EVEN_BEFORE_A_SPACE if doubles_space else scheme), splits_words


def restore_steps(scheme: str) -> dict[str, Any]:
    """Return the normalizer, pre-tokenizer and decoder of tokenizer.json."""
    normalizer = pre_tokenizer = None
    if scheme in (FIRST, ALWAYS):
        pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    else:
        prepend = [{"type": "Prepend", "prepend": SPACE}] if scheme != NEVER else []
        normalizer = {"type": "Sequence", "normalizers": [*prepend, _ESCAPE]}
    decoders: list[Step] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != NEVER:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder}
