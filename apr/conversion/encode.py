"""The encode stage: wrapping each tensor's data so that reading it gives the planned type."""

from dataclasses import replace
from typing import TYPE_CHECKING

from apr.dtypes import DTYPES
from apr.errors import some_of
from apr.planning.plan import Plan
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor

if TYPE_CHECKING:
    from apr.planning.importance import Importance


def encode(source: Source, plan: Plan, importance: "Importance | None") -> Source:
    tensors: dict[str, Tensor] = {}
    unweighted = []
    for name, tensor in source.tensors.items():
        dtype, weights = plan[name].dtype, None
        if tensor.alias:
            tensors[name] = tensors[tensor.alias]._replace(alias=tensor.alias)
            continue
        if importance is not None and dtype != tensor.dtype and _takes_importance(dtype):
            weights = importance.vectors.get(name)
            if weights is None:
                unweighted.append(name)
        tensors[name] = recoded(tensor, dtype, f"{source.name}: tensor {name!r}", weights)
    source = replace(source, tensors=tensors).noting(*(importance.notes if importance else ()))
    if unweighted:
        return source.noting(f"the importance matrix has no entry for {some_of(unweighted)}")
    return source


def _takes_importance(dtype: str) -> bool:
    return DTYPES[dtype].weighted
