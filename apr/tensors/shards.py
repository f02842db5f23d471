"""Dividing a model's tensors among shards."""

from collections.abc import Callable, Mapping

from apr.constants import MAX_SHARDS
from apr.errors import LimitError
from apr.tensors.source import Tensor


def split_into_shards(
    tensors: Mapping[str, Tensor], room: int, cost: Callable[[str, Tensor], int]
) -> list[dict[str, Tensor]]:
    """Fill shards in order. A tensor is never cut, and an alias joins the shard of its tensor."""
    costs: dict[str, int] = {}
    for name, tensor in tensors.items():
        costs[tensor.alias or name] = costs.get(tensor.alias or name, 0) + cost(name, tensor)
    shards: list[dict[str, Tensor]] = [{}]
    homes, used = {}, 0
    for name, tensor in tensors.items():
        if tensor.alias is None:
            if shards[-1] and used + costs[name] > room:
                shards.append({})
                used = 0
            homes[name] = shards[-1]
            used += costs[name]
        homes[tensor.alias or name][name] = tensor
    if len(shards) > MAX_SHARDS:
        raise LimitError(
            f"that makes {len(shards):,} shards, above the limit of {MAX_SHARDS:,}; raise shard_size"
        )
    return shards
