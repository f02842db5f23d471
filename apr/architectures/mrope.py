"""Qwen's interleaved M-RoPE, whose frequencies follow time, height and width in turn.

In a text the three positions are equal, so it is plain RoPE.
"""

from typing import Any

from apr.architectures.base import refusal
from apr.errors import FormatError
from apr.formats.huggingface.config import CONFIG

SECTIONS = "rope.dimension_sections"
_NEGLIGIBLE = 1e-5  # radians for each position, of which an image has some hundreds along a side


def interleaved_counts(pairs: int) -> list[int]:
    """Return how many frequencies each axis gets, if the three take turns through all `pairs` of them."""
    return [len(range(axis, pairs, 3)) for axis in range(3)]


def checked_sections(sections: Any, pairs: int, base: float) -> list[int]:
    """Return the count of frequencies for each axis, raised where llama.cpp would leave one unrotated.

    Past an axis's count, transformers gives its frequencies to time, and llama.cpp does not rotate them.
    A higher count is exact for text. For images it is as good, provided that those frequencies are very low.
    """
    counts = sections if isinstance(sections, list) else []
    if len(counts) != 3 or not all(type(count) is int and 0 <= count < 1 << 16 for count in counts):
        raise FormatError(f"{CONFIG}: 'mrope_section' must list three counts, found {sections!r:.60}")
    first_left = min(3 * count + axis for axis, count in enumerate(counts))
    if first_left < pairs and base ** (first_left / pairs) < 1 / _NEGLIGIBLE:
        raise refusal(
            "mrope_section", counts, f"needs the three to take turns through all {pairs} frequencies"
        )
    return list(map(max, counts, interleaved_counts(pairs)))
