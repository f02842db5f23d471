"""The text of a calibration: the user's texts, the model's own samples, or an even mixture of them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from apr.runner.model import ModelRunner
from apr.texts.files import size_of
from apr.texts.passages import SHIPPED_TEXT, shipped_sequences
from apr.texts.prompts import CALIBRATION
from apr.texts.samples import SAMPLE_LENGTH, Sampler
from apr.texts.sequences import (
    Sample,
    Sequences,
    Text,
    check_known,
    check_token_limit,
    length_for_model,
    read_for_model,
    repeated_share,
)

_REPEAT_TOKENS, _MOST_REPEATED = 16, 0.9  # A sequence is a repeat if this share of such runs has come before.
_LEAST_DIFFERENT_TOKENS = 256  # A text with fewer can give a file that is worse than plain rounding.
_ADDED_SEQUENCES = 8  # which the model writes to go with such a text


class Mixture:
    """Reads the texts, and plans the model's samples. With `own`, they fill what the texts leave."""

    def __init__(self, runner: ModelRunner, texts: Sequence[Text], limit: int, *, own: bool) -> None:
        length = length_for_model(runner)
        check_token_limit(limit, length)
        self.notes: list[str] = []
        self._given = self._read(runner, texts, limit // length, len(texts) + own)
        given = sum(len(each.tokens) for each in self._given)
        written = max(1, limit // length - given) if own else self._lacking(runner, limit)
        self.shape = given + written, length
        if written and runner.pooling:  # It cannot write.
            self._given.append(shipped := shipped_sequences(runner.tokenizer, written, length))
            check_known(runner, shipped.tokens.max())
            self.notes.append(f"{written * length:,} of the tokens are from {SHIPPED_TEXT}")
            written = 0
        parts = 2 if length == 2 * SAMPLE_LENGTH else 1
        self.sampler = Sampler(runner, CALIBRATION, parts * written, length // parts) if written else None
        if self.sampler and not self.sampler.has_chat and getattr(runner.tokenizer, "chat_template", None):
            self.notes.append("the model wrote no chats: its template fails, or ends no turn where it stops")

    @property
    def key(self) -> tuple[object, ...]:
        """What decides the sequences, apart from the model's weights and config."""
        batches = self.sampler.batches if self.sampler else []
        prompts = [list(prompt.tokens) for batch in batches for prompt in batch.prompts]
        return self.shape, prompts, [each.tokens.tobytes() for each in self._given]

    def sequences(self, samples: Sequence[Sample]) -> Sequences:
        """Return one text after another, so that any evenly spaced subset has all of them."""
        parts = [*self._given, *([self.sampler.sequences(samples, self.shape[1])] if self.sampler else [])]
        if len(parts) == 1:
            return parts[0]
        return parts[0]._replace(
            tokens=np.concatenate([each.tokens for each in parts]),
            sha256=hashlib.sha256("".join(each.sha256 for each in parts).encode()).hexdigest(),
            samples=samples,
        )

    def _read(self, runner: ModelRunner, texts: Sequence[Text], count: int, shares: int) -> list[Sequences]:
        """Give each text an equal share of `count` sequences. A short one leaves the rest to longer ones."""
        length, found = length_for_model(runner), dict[int, Sequences]()
        for number in sorted(range(len(texts)), key=lambda number: size_of(texts[number])):
            text = read_for_model(runner, texts[number], length * max(1, count // (shares - len(found))))
            self.notes += text.notes
            found[number] = self._without_repeats(text)
            count -= len(found[number].tokens)
        return [found[number] for number in sorted(found)]

    def _without_repeats(self, text: Sequences) -> Sequences:
        """Drop sequences that repeat earlier ones. They would count as evidence, and lower the damping."""
        seen = set[tuple[int, ...]]()
        shares = [repeated_share(row, seen, _REPEAT_TOKENS) for row in text.tokens.tolist()]
        kept = [0, *(number for number, share in enumerate(shares) if number and share < _MOST_REPEATED)]
        if dropped := (len(shares) - len(kept)) * text.tokens.shape[1]:
            self.notes.append(f"{dropped:,} tokens of the text only repeat earlier ones, and were left out")
        return text._replace(tokens=text.tokens[kept])

    def _lacking(self, runner: ModelRunner, limit: int) -> int:
        """Return how many sequences the model must add to the texts, for them to be varied enough."""
        different = len(np.unique(np.concatenate([each.tokens for each in self._given])))
        if different >= min(_LEAST_DIFFERENT_TOKENS, limit // 8, runner.vocabulary_size // 16):
            return 0
        remedy = "more was added" if runner.pooling else "the model wrote some more"
        self.notes.append(f"the text has only {different} different tokens, so {remedy}")
        return _ADDED_SEQUENCES
