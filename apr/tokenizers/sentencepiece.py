"""BPE over characters, with U+2581 for a space and byte tokens to fall back on: Llama 2, Mistral and Gemma.

llama.cpp has two forms of it. The usual one, "llama", joins any two pieces that make a third, by its score.
The other follows a list of merges, as transformers does, but never joins a line break to other text.
"""

import math
import operator
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from apr.errors import UnsupportedError
from apr.metadata.gguf_values import Kind, typed
from apr.tokenizers import spacing
from apr.tokenizers.added import build_vocabulary
from apr.tokenizers.merges import apply_merges, halves, merges_by_score, ranks_of, read_merges
from apr.tokenizers.protobuf import BPE, read_model
from apr.tokenizers.reading import AddedToken, TokenizerFiles, refuse
from apr.tokenizers.spacing import ALWAYS, EVEN_BEFORE_A_SPACE, FIRST, NEVER
from apr.tokenizers.stripping import check_stripping
from apr.tokenizers.vocabulary import (
    FILLER_SCORE,
    MATCHED_WHOLE,
    SPACE,
    GgufVocabulary,
    Limit,
    Restored,
    Stored,
    TokenType,
    listed,
    numbered,
)

MODEL_FILE = "tokenizer.model"
# The two rules split alike. More builds know sarvam-moe, but they would ignore the scheme "first".
_RULE_OF_SCHEME = {FIRST: "domyn-small", NEVER: "sarvam-moe"}
RULES_WITH_MERGES = (*_RULE_OF_SCHEME.values(), "gemma4")
"""The values of `tokenizer.ggml.pre` that turn llama.cpp's "gpt2" into this kind of tokenizer."""

_SCHEME = "metaspace.prepend_scheme"
_ADDED_SCORE, _UNMERGED_SCORE = -1e3, -1e9
# llama.cpp's chat parser must see these in a reply, where it hides control tokens.
_GEMMA4_VISIBLE = r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'


def read(folder: TokenizerFiles) -> GgufVocabulary:
    if name := spacing.own_class(folder):
        folder.assume(spacing.TOKENS_OF_CLASS[name])
    vocabulary, scores, merges, scheme = (_from_tokenizer_file if folder.has_file else _from_model)(folder)
    vocabulary.usual = spacing.GEMMA_TOKENS if "<bos>" in vocabulary.ids else spacing.LLAMA_TOKENS
    check_stripping(folder, vocabulary)
    if name == "GemmaTokenizer":
        spacing.check_escaped(vocabulary)
    if TokenType.BYTE not in vocabulary.types:
        raise UnsupportedError("its tokenizer has no byte tokens, so llama.cpp fails on characters it lacks")

    if folder.traits.kind == "gemma4" and scheme == NEVER:
        _write_gemma4(vocabulary, merges or _merges_of(vocabulary, scores))
    elif why := _why_scores_fail(folder, vocabulary, scores, merges, scheme):
        _write_merges(vocabulary, merges or _merges_of(vocabulary, scores), scheme, why)
    else:
        _write_scores(vocabulary, scores, scheme)
    return vocabulary


def _from_tokenizer_file(folder: TokenizerFiles) -> tuple[GgufVocabulary, list[float], list[str], str]:
    vocabulary, merges = build_vocabulary(folder, folder.vocab()), read_merges(folder)
    for byte in range(256):
        if (number := vocabulary.ids.get(f"<0x{byte:02X}>", folder.rows)) < folder.rows:
            vocabulary.types[number] = TokenType.BYTE
    if (scheme := spacing.scheme_of_class(folder)) is None:
        scheme, splits_words = spacing.read_steps(folder, vocabulary)
        if splits_words:
            merges = [merge for merge in merges if f" {SPACE}" not in merge]
        if folder.file.model.ignore_merges:
            _check_whole_texts(vocabulary, merges)

    scores = _scores_from_model(folder, vocabulary, merges) if MODEL_FILE in folder.files.paths else None
    if scores is None:
        ranks = dict(zip(_results(reversed(merges)), range(1 - len(merges), 1), strict=True))
        scores = [ranks.get(token, _UNMERGED_SCORE) for token in vocabulary.tokens]
        for number in vocabulary.added:
            scores[number] = _ADDED_SCORE
    return vocabulary, scores, merges, scheme


def _results(merges: Iterable[str]) -> Iterator[str]:
    return (merge.replace(" ", "") for merge in merges)


def _check_whole_texts(vocabulary: GgufVocabulary, merges: list[str]) -> None:
    """Refuse ignore_merges if it has an effect, that is, if the merges do not make some piece."""
    ranks = ranks_of(merges)
    for token in _pieces(vocabulary):
        if len(apply_merges(token, ranks)) > 1:
            refuse("setting", f"ignore_merges, and no merges that make {token!r:.60}")


def _scores_from_model(
    folder: TokenizerFiles, vocabulary: GgufVocabulary, merges: list[str]
) -> list[float] | None:
    """Return tokenizer.model's scores, or None if tokenizer.json has other tokens or another merge order."""
    model = read_model(folder.files, MODEL_FILE)
    score_of = dict(zip(model.pieces, model.scores, strict=True))
    if not all(map(score_of.__contains__, _pieces(vocabulary))):
        return None
    ordered = [score_of.get(result, math.nan) for result in _results(merges)]
    if not all(map(operator.ge, ordered, ordered[1:])):
        return None
    for number, (piece, kind) in enumerate(zip(model.pieces, model.types, strict=True)):
        if kind == TokenType.UNKNOWN and vocabulary.tokens[number : number + 1] == [piece]:
            vocabulary.types[number] = kind
    return _scores(folder, vocabulary, score_of)


def _from_model(folder: TokenizerFiles) -> tuple[GgufVocabulary, list[float], list[str], str]:
    model = read_model(folder.files, MODEL_FILE)
    if model.algorithm != BPE:
        raise UnsupportedError(f"{MODEL_FILE} is not a BPE model, so llama.cpp would split text differently")
    pieces = model.pieces
    if (scheme := spacing.scheme_of_class(folder)) is None:
        if model.character_map or model.squeezes_spaces:
            raise UnsupportedError(
                f"{MODEL_FILE} normalizes text and llama.cpp does not, so ids would differ"
            )
        scheme = FIRST if folder.config.legacy is False else EVEN_BEFORE_A_SPACE
        scheme = scheme if model.adds_space else NEVER
        if scheme == EVEN_BEFORE_A_SPACE and TokenType.USER_DEFINED in model.types:
            raise UnsupportedError(
                f"{MODEL_FILE} has user-defined pieces, such as "
                f"{pieces[model.types.index(TokenType.USER_DEFINED)]!r:.60}, and llama.cpp would put a "
                "space after each"
            )
        renamed = folder.config.added_tokens_decoder or {}
        pieces = [renamed[at].content if at in renamed else piece for at, piece in enumerate(pieces)]
    implied = [
        AddedToken(piece, special=kind != TokenType.USER_DEFINED)
        for piece, kind in zip(pieces, model.types, strict=True)
        if kind in MATCHED_WHOLE
    ]
    vocabulary = build_vocabulary(folder, numbered(pieces), implied)
    for number, kind in enumerate(model.types[: folder.rows]):
        if kind == TokenType.UNKNOWN or number not in vocabulary.added:
            vocabulary.types[number] = kind
    return vocabulary, _scores(folder, vocabulary, dict(zip(pieces, model.scores, strict=True))), [], scheme


def _scores(folder: TokenizerFiles, vocabulary: GgufVocabulary, score_of: dict[str, float]) -> list[float]:
    """Return each token's score. Added tokens get the scores and types that llama.cpp's converter gives."""
    scores = [score_of.get(token, FILLER_SCORE) for token in vocabulary.tokens]
    relisted = set(folder.config.added_tokens_decoder or ())
    if folder.traits.rescores_added:
        relisted |= {token.id for token in folder.file.added_tokens}
    for number, token in vocabulary.added.items():
        if number in relisted or token.content not in score_of:
            scores[number] = _ADDED_SCORE
            if vocabulary.types[number] == TokenType.UNKNOWN:
                vocabulary.types[number] = TokenType.CONTROL
    return scores


def _pieces(vocabulary: GgufVocabulary | Stored) -> dict[str, int]:
    pairs = enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
    normal = int(TokenType.NORMAL)
    return {token: number for number, (token, kind) in pairs if kind == normal}


def _merges_of(vocabulary: GgufVocabulary | Stored, scores: list[float]) -> list[str]:
    pieces = {token: scores[number] for token, number in _pieces(vocabulary).items() if " " not in token}
    return list(map(" ".join, merges_by_score(pieces)))


def _why_scores_fail(
    folder: TokenizerFiles, vocabulary: GgufVocabulary, scores: list[float], merges: list[str], scheme: str
) -> str | None:
    """Say what llama.cpp would get wrong if it merged by score, or return None if nothing."""
    if scheme == FIRST and not folder.usual_form:
        return "put a space after each added token"
    # An added token is matched as it is spelled, but llama.cpp can also reach one by joining pieces.
    spaced = [
        token.content
        for token in vocabulary.added.values()
        if SPACE in token.content and token.content.strip(SPACE)
    ]
    if not (folder.has_file or spaced):
        return None
    ranks = ranks_of(merges or _merges_of(vocabulary, scores))
    unlisted = (left + right for left, right in halves(_pieces(vocabulary)) if f"{left} {right}" not in ranks)
    for text in chain(spaced, unlisted):
        if len(parts := apply_merges(text, ranks)) == 2:
            return f"join {parts[0]!r:.60} and {parts[1]!r:.60}, which transformers does not"
    return None


def _write_scores(vocabulary: GgufVocabulary, scores: list[float], scheme: str) -> None:
    for number, token in vocabulary.added.items():
        # Gemma's tokens for runs of spaces need real spaces, since llama.cpp prints them as they are spelled.
        is_spaces = set(token.content) == {SPACE} and scheme == NEVER
        if is_spaces and vocabulary.types[number] == TokenType.USER_DEFINED:
            vocabulary.tokens[number] = " " * len(token.content)
    vocabulary.set("model", "llama")
    vocabulary.set("pre", "default")
    vocabulary.keys["scores"] = typed(Kind.F32, scores)
    vocabulary.set("add_space_prefix", scheme != NEVER)
    if scheme == ALWAYS:
        vocabulary.set(_SCHEME, scheme)
        vocabulary.limits.append(
            Limit(
                "llama.cpp adds a space before one that starts the text or follows an added token",
                space_after=[token.content for token in vocabulary.added.values()],
            )
        )


def _write_merges(vocabulary: GgufVocabulary, merges: list[str], scheme: str, why: str) -> None:
    if scheme not in _RULE_OF_SCHEME or _joins_lines(merges):
        raise UnsupportedError(f"llama.cpp would {why}, so token ids would differ")
    vocabulary.set("model", "gpt2")
    vocabulary.set("pre", _RULE_OF_SCHEME[scheme])
    vocabulary.set("merges", merges)
    vocabulary.set(_SCHEME, scheme)
    vocabulary.set("clean_spaces", False)


def _write_gemma4(vocabulary: GgufVocabulary, merges: list[str]) -> None:
    if merge := _joins_lines(merges):
        refuse("merge across a line break", merge)
    for number, token in vocabulary.added.items():
        if re.fullmatch(_GEMMA4_VISIBLE, token.content):
            vocabulary.types[number] = TokenType.USER_DEFINED
    vocabulary.set("model", "gemma4")
    vocabulary.set("merges", merges)
    vocabulary.keys["scores"] = typed(Kind.F32, [_ADDED_SCORE] * len(vocabulary.tokens))
    vocabulary.set("add_space_prefix", False)


def _joins_lines(merges: Iterable[str]) -> str | None:
    return next((merge for merge in merges if "\n" in merge and merge.strip("\n") != " "), None)


def restore(stored: Stored) -> Restored:
    scheme = stored.get(_SCHEME, NEVER)
    default_ids = {}
    if stored.get("model", "") == "llama":
        default_ids = {"unk": 0, "bos": 1, "eos": 2}
        merges = _merges_of(stored, stored.scores())
        scheme = scheme if scheme in (FIRST, ALWAYS) else EVEN_BEFORE_A_SPACE
        scheme = scheme if stored.get("add_space_prefix", True) else NEVER
    else:
        merges = list(dict.fromkeys(listed(stored.keys, "merges", str)))
        scheme = FIRST if scheme == FIRST else NEVER

    document = spacing.restore_steps(scheme)
    document["model"] = {
        "type": "BPE",
        "vocab": numbered(stored.tokens),
        "merges": merges,
        "byte_fallback": True,
        "fuse_unk": True,
    }
    return Restored(document, default_ids, adds_bos=stored.get("model", "") != "gpt2")
