"""Choosing sequences from all through a text that is read only once, and tokenizing little else."""

import functools
import heapq
import itertools
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from apr.errors import located
from apr.texts.chats import render
from apr.texts.reading import Piece, TextReader
from apr.texts.records import Chat

Item = TypeVar("Item")

_GOLDEN = (5**0.5 - 1) / 2
_PASSAGE = 8  # characters for each token of a sequence, which is enough for nearly any text
_CANDIDATES = 4  # passages that are kept for each sequence, in case that is not enough
_FIRST_TRY = 5  # characters that are tokenized for each token that is wanted
_SPARE_TOKENS = 64  # The tokens just before a cut may differ from those of the whole text.
_WORD_END = re.compile(r"\S{0,64}(?=\s)")


class PlainText(NamedTuple):
    """How plain text is read, which is all that llama.cpp's programs take."""

    from_start: bool = False  # or else from all through it
    parse_special: bool = True  # whether the name of a special token stands for that token


FROM_START = PlainText(from_start=True)


class Excerpt(NamedTuple):
    rows: list[list[int]]
    rest: list[int]  # the last tokens of a text that ended before it gave all the rows
    text: str  # as much as was tokenized


class _Passage(NamedTuple):
    """A stretch of the text. It starts after the share `skipped` of its first piece."""

    pieces: list[Piece]
    skipped: float


def spread(items: Iterable[Item], count: int) -> list[tuple[int, Item]]:
    """Return `count` of the items with their numbers. Any start of the list is evenly spaced.

    The items pass only once. Multiples of the golden ratio order them, which follow no period of the text.
    """
    return heapq.nsmallest(count, enumerate(items), key=lambda pair: pair[0] * _GOLDEN % 1)


class Excerpter:
    """Takes rows of `length` tokens from a text. `start` has any BOS token."""

    def __init__(
        self, reader: TextReader, tokenizer: Any, length: int, start: list[int], plain: PlainText
    ) -> None:
        self._reader, self._tokenizer, self._plain = reader, tokenizer, plain
        self._length, self._start = length, start
        self._rendered = functools.cache(functools.partial(_rendered, tokenizer))

    def take(self, count: int) -> Excerpt:
        """Read the whole text, and return at most `count` rows, in the order that they have in it."""
        with closing(self._reader.pieces()) as read:
            pieces = itertools.chain(list(itertools.islice(read, 1)), read)
            if self._plain.from_start and self._reader.is_plain:
                excerpt = self._cut(pieces, count, count * self._length)
                deque(pieces, maxlen=0)
                return excerpt
            passages = spread(_passages(self._checked(pieces), _PASSAGE * self._length), _CANDIDATES * count)
        if len(passages) > count:
            return self._one_from_each(passages, count)
        whole = (piece for _, each in sorted(passages) for piece in each.pieces[bool(each.skipped) :])
        return self._cut(whole, count, sys.maxsize)

    def _checked(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Render the first chat with each kind of message, so that a fault shows wherever it is."""
        seen = set[object]()
        for piece in pieces:
            if isinstance(piece, Chat):
                kinds = {(each["role"], bool(piece.tools), *each) for each in piece.messages}
                if not kinds <= seen:
                    seen |= kinds
                    self._rendered(piece)
            yield piece

    def _cut(self, pieces: Iterable[Piece], count: int, wanted: int) -> Excerpt:
        """Cut the first `wanted` tokens into rows, and keep `count` of those."""
        tokens, text = self._tokenize(map(self._text, pieces), wanted)
        whole = len(tokens) - len(tokens) % self._length
        rows = (tokens[at : at + self._length] for at in range(0, whole, self._length))
        kept = [row for _, row in sorted(spread(rows, count))]
        return Excerpt(kept, tokens[whole:] if len(kept) < count else [], text)

    def _one_from_each(self, passages: list[tuple[int, _Passage]], count: int) -> Excerpt:
        """Take a row from the start of each passage. One that has too few tokens goes on with the next."""
        rows, texts, row = {}, {}, list[int]()
        for number, passage in passages:
            tokens, texts[number] = self._tokenize(self._texts_of(passage), self._length - len(row))
            row += tokens
            if len(row) == self._length:
                rows[number], row = row, []
                if len(rows) == count:
                    break
        return Excerpt([rows[at] for at in sorted(rows)], row, "\n".join(texts[at] for at in sorted(texts)))

    def _texts_of(self, passage: _Passage) -> Iterator[str]:
        first = self._text(passage.pieces[0])
        at = int(passage.skipped * len(first))
        cut_word = _WORD_END.match(first, at) if at else None  # It could be the name of a special token.
        yield first[cut_word.end() if cut_word else at :]
        yield from map(self._text, passage.pieces[1:])

    def _text(self, piece: Piece) -> str:
        return piece if isinstance(piece, str) else self._rendered(piece)

    def _tokenize(self, parts: Iterator[str], wanted: int) -> tuple[list[int], str]:
        """Return the first `wanted` tokens if there are as many, and the text that gave them.

        The parts are tokenized as one text, of which twice as much is taken until it is enough.
        """
        split = self._reader.is_plain and not self._plain.parse_special
        options = {"add_special_tokens": False, "split_special_tokens": split, "verbose": False}
        text, size = "", _FIRST_TRY * (wanted + _SPARE_TOKENS)
        while True:
            while len(text) <= size and (part := next(parts, None)) is not None:
                text += part
            is_all = len(text) <= size
            # llama.cpp drops the last line end too.
            taken = text.removesuffix("\n") if is_all else text[:size]
            tokens = list(self._tokenizer.encode(taken, **options)) if taken else []
            if is_all or len(tokens) >= wanted + _SPARE_TOKENS:
                has_start = not tokens or tokens[:1] == self._start  # A chat template may have added it.
                return (tokens if has_start else self._start + tokens)[:wanted], taken
            size *= 2


def _rendered(tokenizer: Any, chat: Chat) -> str:
    with located(chat.place):
        return render(chat, tokenizer)


def _passages(pieces: Iterable[Piece], size: int) -> Iterator[_Passage]:
    """Divide the text into passages of `size` characters. A long piece is in several of them."""
    passage, filled = _Passage([], 0), 0
    for piece in pieces:
        passage.pieces.append(piece)
        filled += (length := len(piece))
        while filled >= size:
            yield passage
            filled -= size
            passage = _Passage([piece], 1 - filled / length) if filled else _Passage([], 0)
    if passage.pieces:
        yield passage
