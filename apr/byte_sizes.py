"""Sizes as people write them, and cutting a model into shards of such a size."""

import operator
import re
from collections.abc import Callable, Mapping

from apr.constants import MAX_SHARDS
from apr.errors import LimitError
from apr.tensors.source import Tensor

_PREFIXES = "KMGT"


def parse_size(size: int | str) -> int:
    """A positive number of bytes, perhaps written as "2GB" (powers of 1000) or "512MiB" (of 1024)."""
    if not isinstance(size, str):
        count = operator.index(size)
    elif match := re.fullmatch(rf"(\d{{1,20}}(?:\.\d+)?) ?(?:([{_PREFIXES}])(I?))?B?", size.strip().upper()):
        power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
        count = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    else:
        count = 0
    if count < 1:
        raise ValueError(
            f"a size is a positive number of bytes, or a text such as '2GB' or '512MiB', not {size!r}"
        )
    return count


def format_size(size: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if size < 999.95 or prefix == "T":
            break
        size /= 1000
    return f"{size:.1f} {prefix}B" if prefix else f"{size:.0f} B"


def split(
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
