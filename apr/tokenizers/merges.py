"""The merges of BPE. Each is written as its two halves with a space between them."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import pairwise, repeat

from apr.errors import FormatError
from apr.tokenizers.reading import TOKENIZER, Folder


def read_merges(folder: Folder) -> list[str]:
    listed = folder.file.model.merges or []
    # A pair with a space in a half never applies, since spaces are respelled before merging.
    merges = [
        merge if isinstance(merge, str) else f"{merge[0]} {merge[1]}"
        for merge in listed
        if isinstance(merge, str) or not (" " in merge[0] or " " in merge[1])
    ]
    if not merges and "merges.txt" in folder.files.paths:
        lines = [line.strip(" \t") for line in folder.files.text("merges.txt").split("\n")]
        merges = list(filter(None, lines[lines[0].startswith("#version") :]))
    if not merges:
        raise FormatError(f"its BPE tokenizer has no merges, in {TOKENIZER} or in merges.txt")
    if set(map(str.count, merges, repeat(" "))) != {1}:
        bad = next(merge for merge in merges if merge.count(" ") != 1)
        raise FormatError(f"a merge must be two tokens with a space between them, found {bad!r:.60}")
    if len(set(merges)) < len(merges):  # transformers keeps a merge's last rank, and llama.cpp its first.
        merges = list(dict.fromkeys(reversed(merges)))[::-1]
    return merges


def ranks_of(merges: list[str]) -> dict[str, int]:
    return dict(zip(merges, range(len(merges)), strict=True))


def apply_merges(word: str, ranks: dict[str, int]) -> list[str]:
    """The tokens that BPE makes of a word."""
    parts, never = list(word), len(ranks)
    pairs = [ranks.get(f"{left} {right}", never) for left, right in pairwise(parts)]
    while pairs and (best := min(pairs)) < never:
        at = pairs.index(best)
        del pairs[at]
        parts[at] += parts.pop(at + 1)
        if at:
            pairs[at - 1] = ranks.get(f"{parts[at - 1]} {parts[at]}", never)
        if at < len(pairs):
            pairs[at] = ranks.get(f"{parts[at]} {parts[at + 1]}", never)
    return parts


def halves(pieces: Collection[str]) -> Iterator[tuple[str, str]]:
    """Every two pieces that make a third, in the order of the third."""
    lengths = sorted(set(map(len, pieces)) - {0})  # Trying every cut of a very long piece would take hours.
    for piece in pieces:
        for cut in lengths[: bisect_left(lengths, len(piece))]:
            if piece[:cut] in pieces and piece[cut:] in pieces:
                yield piece[:cut], piece[cut:]


def merges_by_score(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, the best-scoring first."""
    return sorted(halves(scores), key=lambda pair: -scores[pair[0] + pair[1]])
