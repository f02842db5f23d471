"""Checking that a model tokenizes a text as the reference does. Otherwise equal logits prove nothing."""

import sys
import unicodedata
from itertools import zip_longest

from apr.errors import ModelTypeError
from apr.evaluation.running import RunningModel
from apr.runner.passages import Frame
from apr.texts.prompts import EVALUATION, seeds
from apr.texts.sequences import Sequences, starting_tokens


def english_seeds() -> str:
    """Return a text to compare tokenizers on, in place of the model's own samples or of passages."""
    return "\n\n".join(seeds(EVALUATION)["prose"]["openings"])


def check_task(reference: RunningModel, candidate: RunningModel) -> None:
    if candidate.task is not reference.task:
        raise ModelTypeError(
            f"{candidate.source.name}: it is {candidate.task}, and {reference.source.name} is "
            f"{reference.task}, so they cannot be compared"
        )


def check_vocabulary(reference: RunningModel, candidate: RunningModel) -> None:
    def refuse(difference: str) -> ModelTypeError:
        return ModelTypeError(
            f"{candidate.source.name}: its vocabulary is not that of {reference.source.name}, so their "
            f"predictions cannot be compared: {difference}"
        )

    if candidate.vocabulary_size != reference.vocabulary_size:
        raise refuse(f"it has {candidate.vocabulary_size:,} tokens, not {reference.vocabulary_size:,}")
    expected, found = reference.ordinary_tokens(), candidate.ordinary_tokens()
    for number in sorted(expected.keys() & found.keys()):
        if found[number] != expected[number]:
            raise refuse(f"token {number} is {found[number]!r:.40}, not {expected[number]!r:.40}")


def check_token_ids(reference: RunningModel, candidate: RunningModel, sequences: Sequences) -> None:
    """Raise unless the candidate's own tokenizer gives the reference's ids for the text that is scored."""
    # No file can make llama.cpp compose accents, or keep a space at the very start from being doubled.
    text = unicodedata.normalize("NFC", sequences.text).lstrip()
    expected = [*sequences.start, *_encode(reference, text)][: sequences.tokens.size]
    found = [*starting_tokens(candidate.tokenizer), *_encode(candidate, text)][: sequences.tokens.size]
    _check_same_ids(
        reference, candidate, expected, found, ". 'apr eval --runtime torch' compares the weights alone"
    )


def check_passage_ids(reference: RunningModel, candidate: RunningModel) -> None:
    """Raise unless the candidate gives an English passage the reference's ids, with the special ones."""
    if candidate.runtime == reference.runtime:  # GGUF spells WordPiece's tokens otherwise.
        check_vocabulary(reference, candidate)
    expected, found = (
        Frame.of(model.tokenizer, model.task).around(_encode(model, english_seeds()), sys.maxsize)
        for model in (reference, candidate)
    )
    _check_same_ids(reference, candidate, expected, found)


def _check_same_ids(
    reference: RunningModel, candidate: RunningModel, expected: list[int], found: list[int], advice: str = ""
) -> None:
    if found == expected:
        return
    at = next(at for at, pair in enumerate(zip_longest(expected, found)) if pair[0] != pair[1])
    names = reference.ordinary_tokens()
    ours, theirs = ([names.get(token, token) for token in ids[at : at + 4]] for ids in (expected, found))
    raise ModelTypeError(
        f"{candidate.source.name}: {candidate.runtime} gives it other token ids than "
        f"{reference.source.name} has: from token {at:,} of the text, {theirs} in place of {ours}{advice}"
    )


def _encode(model: RunningModel, text: str) -> list[int]:
    assert model.tokenizer
    return list(model.tokenizer.encode(text, add_special_tokens=False, verbose=False))
