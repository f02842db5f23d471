"""The parts of SentencePiece's tokenizer.model, a protocol buffer, that GGUF needs."""

import struct
from collections.abc import Iterator
from typing import Any

from apr.errors import FormatError, UnsupportedError
from apr.tokenizers.vocabulary import TokenType, Vocabulary

MODEL_FILE = "tokenizer.model"

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _UNIGRAM, _BPE = 3, 1, 2
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_model(data: bytes, notes: list[str]) -> Vocabulary:
    vocabulary = Vocabulary([], [])
    trainer: dict[int, Any] = {}
    normalizer: dict[int, Any] = {}
    try:
        for number, message in _fields(data):
            if number == _PIECE:
                piece = dict(_fields(message))
                kind = TokenType(piece.get(_TYPE, TokenType.NORMAL))
                vocabulary.tokens.append(piece[_TEXT].decode())
                vocabulary.scores += struct.unpack("<f", piece.get(_SCORE, bytes(4)))
                # llama.cpp would put a space after a user-defined piece, which SentencePiece does not.
                vocabulary.types.append(TokenType.NORMAL if kind is TokenType.USER_DEFINED else kind)
            elif number in (_TRAINER, _NORMALIZER):
                (trainer if number == _TRAINER else normalizer).update(_fields(message))
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        vocabulary.tokens = []
    if not vocabulary.tokens or not trainer:
        raise FormatError(f"{MODEL_FILE} is not a whole SentencePiece model; download it again")
    if trainer.get(_ALGORITHM, _UNIGRAM) != _BPE:
        raise UnsupportedError(f"{MODEL_FILE} is not a BPE model, so llama.cpp would split text differently")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZES_SPACES, True):
        notes.append(f"{MODEL_FILE} normalizes text and llama.cpp does not, so token ids can differ")
    vocabulary.flags["add_space_prefix"] = bool(normalizer.get(_ADDS_SPACE, True))
    return vocabulary


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == _VARINT:
            value, at = _varint(message, at)
            yield tag >> 3, value
            continue
        size, at = _varint(message, at) if tag & 7 == _SIZED else (_FIXED_SIZES[tag & 7], at)
        if at + size > len(message):
            raise IndexError(at + size)
        yield tag >> 3, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (message[at] & 0x7F) << shift
        at += 1
        if message[at - 1] < 0x80:
            return value, at
    raise ValueError("too long")
