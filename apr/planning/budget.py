"""Spending a number of bytes on the tensors' types, for the least loss in all."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_MOST_FOR_A_TABLE = 1000  # With more tensors, each step is small, and greedy steps are as good.
_FEWEST_CELLS, _CELLS_A_TENSOR = 1 << 14, 64


class Option(NamedTuple):
    """One type that a tensor could have."""

    size: int
    loss: float
    dtype: str


Options = Mapping[str, Sequence[Option]]
Selection = dict[str, Option]


def size_of(selection: Selection) -> int:
    return sum(option.size for option in selection.values())


def smallest(options: Options) -> Selection:
    return {name: min(own) for name, own in options.items()}


def select(options: Options, least: int, most: int) -> Selection:
    """An option for each tensor, of at most `most` bytes in all, and at least `least` if the steps allow.

    The smallest options must fit.
    """
    ladders = {name: _worthwhile(own) for name, own in options.items()}
    start = smallest(options) if len(options) > _MOST_FOR_A_TABLE else _by_table(ladders, least, most)
    return _upgraded(ladders, start, most)


def _worthwhile(options: Sequence[Option]) -> list[Option]:
    """By rising size, those that lose less than every smaller one."""
    kept: list[Option] = []
    for option in sorted(options):
        if not kept or option.loss < kept[-1].loss:
            kept.append(option)
    return kept


def _by_table(ladders: Options, least: int, most: int) -> Selection:
    """The knapsack's dynamic program. Sizes above the smallest are rounded up to whole cells."""
    base, count = size_of(smallest(ladders)), len(ladders)
    cell = max(1, -(-(most - base) // max(_FEWEST_CELLS, _CELLS_A_TENSOR * count)))
    widths = {name: [-(-(each.size - own[0].size) // cell) for each in own] for name, own in ladders.items()}
    losses = np.full((most - base) // cell + 1, np.inf)  # the least for each exact number of cells
    losses[0], picks = 0, np.zeros((count, len(losses)), np.uint8)
    for row, (name, ladder) in zip(picks, ladders.items(), strict=True):
        before, losses = losses, np.full_like(losses, np.inf)
        for at, (option, width) in enumerate(zip(ladder, widths[name], strict=True)):
            with_it = before[: max(0, len(before) - width)] + option.loss
            row[width:][with_it < losses[width:]] = at
            np.minimum(losses[width:], with_it, out=losses[width:])
    enough = max(0, (least - base) // cell + count)
    first = enough if np.isfinite(losses[enough:]).any() else 0
    used, selection = first + int(losses[first:].argmin()), {}
    for row, name in zip(picks[::-1], reversed(list(ladders)), strict=True):
        selection[name], used = ladders[name][row[used]], used - widths[name][row[used]]
    return selection


def _upgraded(options: Options, selection: Selection, budget: int) -> Selection:
    """Keep taking the step that gains the most for each byte and still fits."""
    room = budget - size_of(selection)
    steps: list[tuple[float, str, Option]] = []

    def offer_step(name: str) -> None:
        now = selection[name]
        better = (each for each in options[name] if each.loss < now.loss and 0 < each.size - now.size <= room)
        slopes = [((each.loss - now.loss) / (each.size - now.size), name, each) for each in better]
        if slopes:
            heapq.heappush(steps, min(slopes))

    for name in options:
        offer_step(name)
    while steps:
        _, name, option = heapq.heappop(steps)
        if (growth := option.size - selection[name].size) <= room:
            selection[name], room = option, room - growth
        offer_step(name)
    return selection
