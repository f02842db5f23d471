"""A search for the scales of types whose encoders take each scale from the group's largest weight.

Those are MXFP4, NVFP4 and the ternary types. Clipping a group's weights gives it another scale, so the search
needs no encoder of its own.
"""

from collections.abc import Callable

import torch

from apr.dtypes import DType

# The limits that are tried, as shares of the largest weight.
_FOR_FOUR_BITS = (1, 1.15, 1.07, 0.93, 0.87, 0.8, 0.72)
_FOR_TWO_BITS = (1, 0.85, 0.72, 0.62, 0.54, 0.47, 0.41, 0.36, 0.31, 0.26, 0.2)
_GROUP_LENGTHS = {"NVFP4": 16}  # In the other types, a block has one scale.


def clipped(
    block: torch.Tensor,
    importance: torch.Tensor,
    dtype: DType,
    rounded: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Clip each group of a block of columns so that its weighted error is least, once it is `rounded`."""
    length = _GROUP_LENGTHS.get(dtype.name, dtype.block_length)
    groups, weights = block.unflatten(1, (-1, length)), importance.view(-1, length)
    peaks, places = groups.abs().max(-1, keepdim=True)
    best, least = groups, torch.full_like(peaks, torch.inf)
    has_four_bits = 8 * dtype.block_bytes >= 4 * dtype.block_length
    for share in _FOR_FOUR_BITS if has_four_bits else _FOR_TWO_BITS:
        trial = groups.clamp(-share * peaks, share * peaks).scatter_(
            -1, places, share * groups.gather(-1, places)
        )
        errors = (rounded(trial.flatten(1)).view_as(groups) - groups).square_()
        loss = (errors * weights).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, trial, best), torch.minimum(loss, least)
    return best.flatten(1)
