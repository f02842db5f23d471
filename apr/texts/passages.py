"""Texts for an embedding model or a reranker. It cannot write its own, so apr's seeds take that place."""

import hashlib
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from apr.errors import FormatError, located
from apr.runner.passages import QUERY_TOKENS, Frame, Task
from apr.texts.excerpts import spread
from apr.texts.files import files_in, is_folder, name_of
from apr.texts.prompts import CALIBRATION, EVALUATION, seeds
from apr.texts.reading import TextReader
from apr.texts.records import Chat
from apr.texts.sequences import Sequences, Text, check_token_limit

SHIPPED_TEXT = "the text that ships with apr"
RANKED_PASSAGES = 8  # for each query

_RANDOM_SHARE = 0.2  # of the calibration's tokens, which stand for the words that the seeds lack
_LEAST_TOKENS = 16  # that may be asked for
_FEWEST_TOKENS = 3  # that a passage is likely to have
_MOST_CHARACTERS = 2048  # A longer paragraph becomes several passages.
_BLANK_LINE = re.compile(r"\n\s*\n")

Tokens = list[int]


def shipped_sequences(tokenizer: Any, count: int, length: int) -> Sequences:
    """Return text to calibrate on: the seeds in ever new orders, with random tokens among their own."""
    generator = np.random.default_rng(0)
    lines = [_tokenized(line, tokenizer) for line in _seed_lines(CALIBRATION)]
    rounds = math.ceil(count * length / sum(map(len, lines)))
    order = (number for _ in range(rounds) for number in generator.permutation(len(lines)))
    tokens = np.array(
        [token for number in order for token in lines[number]][: count * length], np.int64
    ).reshape(count, length)
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    is_random = generator.random(tokens.shape) < _RANDOM_SHARE
    tokens = np.where(is_random, generator.choice(ordinary, tokens.shape), tokens)
    return Sequences(tokens, hashlib.sha256(tokens.data).hexdigest(), SHIPPED_TEXT, "", [])


def evaluation_inputs(
    text: Text | None, tokenizer: Any, task: Task, longest: int, limit: int
) -> list[Tokens]:
    """Return a model's inputs, of at most `longest` tokens each and about `limit` in all.

    Each is a passage from anywhere in the text. A reranker's come in groups that share a query.
    """
    check_token_limit(limit, _LEAST_TOKENS)
    frame, size = Frame.of(tokenizer, task), RANKED_PASSAGES if task is Task.RANK else 1
    passages = _seed_lines(EVALUATION) if text is None else _passages(text)
    # A query is the start of one passage. That one and the next few are likely to be of the same topic.
    groups = dict.fromkeys(group for _, group in spread(_windows(passages, size), limit // _FEWEST_TOKENS))
    if not groups:
        fault = "is empty" if size == 1 else f"has fewer than the {size} passages that a reranker needs"
        raise FormatError(f"{name_of(text or ())}: the text {fault}")

    def framed(group: tuple[str, ...]) -> list[Tokens]:
        texts = [_tokenized(each, tokenizer) for each in group]
        query = texts[0][:QUERY_TOKENS] if task is Task.RANK else ()
        return [frame.around(each, longest, query) for each in texts]

    return _within(limit, map(framed, groups))


def _windows(passages: Iterable[str], size: int) -> Iterator[tuple[str, ...]]:
    window = deque[str](maxlen=size)
    for passage in passages:
        window.append(passage)
        if len(window) == size:
            yield tuple(window)


def _within(limit: int, groups: Iterable[list[Tokens]]) -> list[Tokens]:
    """Join the first group, and as many more as fit the limit on tokens."""
    inputs: list[Tokens] = []
    for group in groups:
        limit -= sum(map(len, group))
        if inputs and limit < 0:
            break
        inputs += group
    return inputs


def _passages(text: Text) -> Iterator[str]:
    """Yield a text's messages and paragraphs, or its lines where it has no blank one."""
    files: Sequence[Text] = files_in(name_of(text))[0] if is_folder(text) else [text]
    for file in files:
        with located(name_of(file)), closing(TextReader(file).pieces()) as pieces:
            for piece in pieces:
                if isinstance(piece, Chat):
                    paragraphs = [message["content"] for message in piece.messages]
                else:
                    paragraphs = _BLANK_LINE.split(piece) if _BLANK_LINE.search(piece) else piece.split("\n")
                for each in map(str.strip, paragraphs):
                    yield from (
                        each[at : at + _MOST_CHARACTERS] for at in range(0, len(each), _MOST_CHARACTERS)
                    )


def _seed_lines(purpose: str) -> list[str]:
    return [
        line
        for own in seeds(purpose).values()
        for line in (*own.get("openings", ()), *own.get("requests", ()))
    ]


def _tokenized(text: str, tokenizer: Any) -> Tokens:
    return list(
        tokenizer.encode(text.strip(), add_special_tokens=False, split_special_tokens=True, verbose=False)
    )
