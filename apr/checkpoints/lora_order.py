"""Infers from an adapter's trained factors whether the columns of B are grouped by expert or interleaved.

An expert's columns all start at zero and follow the gradients of the same tokens, so they point in related
directions. Those of different experts hardly do.
"""

import math
from collections.abc import Iterable

import numpy as np

from apr.checkpoints.lora_data import as_floats
from apr.tensors.source import Tensor

_CERTAIN = 5  # standard errors. A few steps of training gave 9 to 30, for each layer of Granite's 32 experts.
_FEWEST_PAIRS = 16  # Fewer give no reliable standard error.


def is_grouped_by_expert(factors: Iterable[Tensor], experts: int) -> bool | None:
    """Return whether each expert's columns are contiguous, or None if these B's do not show it."""
    grouped, interleaved = [], []
    for factor in factors:
        values = np.frombuffer(as_floats(factor).data.read(), np.float32).reshape(factor.shape)
        columns = values.T / np.maximum(np.linalg.norm(values, axis=0), 1e-30)[:, None]
        by_expert = columns.reshape(experts, -1, len(values))
        by_rank = columns.reshape(-1, experts, len(values))
        grouped.append(abs(np.vecdot(by_expert[:, 1:], by_expert[:, :-1])).ravel())
        interleaved.append(abs(np.vecdot(by_rank[1:], by_rank[:-1])).ravel())
    first, second = np.concatenate(grouped), np.concatenate(interleaved)  # the cosines of neighbours
    lead, error = first.mean() - second.mean(), math.sqrt((first.var() + second.var()) / len(first))
    return bool(lead > 0) if len(first) >= _FEWEST_PAIRS and abs(lead) > _CERTAIN * error else None
