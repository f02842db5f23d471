"""A user's text as sequences of tokens. The files of a folder give equal shares of them."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from apr.architectures.model_types import NEEDING_BOS
from apr.errors import FormatError, UsageError, located, some_of
from apr.texts.excerpts import Excerpt, Excerpter, PlainText, spread
from apr.texts.files import Text as Text
from apr.texts.files import files_in, is_folder, name_of
from apr.texts.reading import TextReader
from apr.texts.records import SEPARATOR

if TYPE_CHECKING:  # The runner imports torch, which evaluating in llama.cpp does without.
    from apr.runner.model import ModelRunner

SEQUENCE_LENGTH = 512

_THROUGHOUT = PlainText()


class Sample(NamedTuple):
    """Tokens that the model wrote, with the seed that they continue."""

    kind: str  # of text
    tokens: list[int]


class Sequences(NamedTuple):
    tokens: NDArray[np.int64]  # one row for each sequence
    sha256: str  # of the whole text in UTF-8, with \n line ends and no byte-order mark
    name: str
    text: str  # as much of the text as was tokenized, with chats through the chat template
    start: list[int]  # the BOS token that starts each sequence, or nothing
    samples: Sequence[Sample] = ()  # the part of the text that the model wrote
    notes: Sequence[str] = ()


def read_for_model(
    runner: "ModelRunner",
    text: Text,
    limit: int,
    length: int = SEQUENCE_LENGTH,
    plain: PlainText = _THROUGHOUT,
) -> Sequences:
    """Read the text with a model's tokenizer. Sequences are shorter than `length` only if its context is."""
    start, length = start_for_model(runner), length_for_model(runner, length)
    sequences = read_sequences(text, runner.tokenizer, limit, length, plain, start=start)
    check_known(runner, sequences.tokens.max())
    return sequences


def length_for_model(runner: "ModelRunner", length: int = SEQUENCE_LENGTH) -> int:
    if runner.pooling:  # The runner cuts each sequence into passages.
        return length
    context = getattr(runner.model.config.get_text_config(), "max_position_embeddings", None) or 0
    return context if 0 < context < length else length


def start_for_model(runner: "ModelRunner") -> list[int]:
    """Return a list with the BOS token if the model's texts start with one, or else an empty one."""
    if (tokenizer := runner.tokenizer) is None:
        raise FormatError(f"{runner.name}: it has no tokenizer; use the model's whole folder")
    needs_bos = runner.model.config.model_type.startswith(NEEDING_BOS) and tokenizer.bos_token_id is not None
    return starting_tokens(tokenizer) or ([tokenizer.bos_token_id] if needs_bos else [])


def check_known(runner: "ModelRunner", highest: int) -> None:
    if highest >= runner.vocabulary_size:
        raise FormatError(
            f"{runner.name}: its tokenizer gives the token {highest}, "
            f"but its weights have only {runner.vocabulary_size:,}"
        )


def read_sequences(
    text: Text,
    tokenizer: Any,
    limit: int,
    length: int = SEQUENCE_LENGTH,
    plain: PlainText = _THROUGHOUT,
    *,
    start: list[int] | None = None,
) -> Sequences:
    """Read whole sequences from all through the text, with at most `limit` tokens in all.

    A BOS token in `start`, by default the tokenizer's, replaces the first of every sequence.
    """
    check_token_limit(limit, length)
    name, bos = name_of(text), starting_tokens(tokenizer) if start is None else start
    digests: list[str] = []

    def take(text: Text, count: int) -> Excerpt:
        reader = TextReader(text)
        with located(name_of(text)):
            excerpt = Excerpter(reader, tokenizer, length, bos, plain).take(count)
        digests.append(reader.hash.hexdigest())
        return excerpt

    if is_folder(text):
        files, others = files_in(name)
        gap = list(tokenizer.encode(SEPARATOR, add_special_tokens=False))
        rows, rest, tokenized = _mixed(files, take, limit // length, length, gap)
        digest = hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
    else:
        rows, rest, tokenized = take(text, limit // length)
        others, digest = [], digests[0]
    if not rows:
        short = f"has only {len(rest):,} tokens, and one sequence takes {length}"
        raise FormatError(f"{name}: the text {short if rest else 'is empty'}")
    tokens = np.array(rows, np.int64)
    if bos:
        tokens[:, 0] = bos[0]
    notes = [f"left out, since their names are not those of texts: {some_of(others)}"] if others else []
    return Sequences(tokens, digest, name, tokenized, bos, notes=notes)


def _mixed(
    files: list[str], take: Callable[[str, int], Excerpt], count: int, length: int, gap: list[int]
) -> Excerpt:
    """Take `count` rows in equal shares. Short files come first, and leave what they lack to the others.

    If there are more files than rows, evenly spaced ones are read. What is too short for a row is joined to
    the rest of the next file, with a `gap` between them.
    """
    if len(files) <= count:
        order = sorted(files, key=os.path.getsize)
    else:
        order = [file for _, file in spread(files, len(files))]
    rows, texts, rest, taken = {}, [], list[int](), 0
    for number, file in enumerate(order):
        if taken == count:
            break
        rows[file], more, text = take(file, math.ceil((count - taken) / (len(order) - number)))
        rest += gap + more if rest and more else more
        if more and len(rest) >= length:
            rows[file].append(rest[:length])
            del rest[:length]
        taken += len(rows[file])
        texts.append(text)
    return Excerpt([row for file in files for row in rows.get(file, ())], rest, SEPARATOR.join(texts))


def starting_tokens(tokenizer: Any) -> list[int]:
    """Return a list with the BOS token if the tokenizer puts one before every text, or else an empty one."""
    first: list[int] = tokenizer.encode("a")[:1]
    return [] if first == tokenizer.encode("a", add_special_tokens=False)[:1] else first


def check_token_limit(limit: int, length: int) -> None:
    if isinstance(limit, bool) or not hasattr(limit, "__index__") or limit < length:
        raise UsageError(f"the number of tokens must be at least {length}, one sequence, not {limit!r}")


def repeated_share(tokens: list[int], seen: set[tuple[int, ...]], run: int) -> float:
    """Return the share of the tokens' runs of this length that came before, and add them all to `seen`."""
    runs, before = [tuple(tokens[at : at + run]) for at in range(len(tokens) - run + 1)], len(seen)
    seen.update(runs)
    return 1 - (len(seen) - before) / len(runs) if runs else 0
