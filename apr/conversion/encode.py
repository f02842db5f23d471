"""The encode stage: wrapping each tensor's data so that reading it gives the planned type."""

from dataclasses import replace
from typing import TYPE_CHECKING

from apr.dtypes import DTYPES
from apr.errors import some_of
from apr.planning.plan import Check, Choice, Plan
from apr.tensors.data import Data
from apr.tensors.finite import checked_finite
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor

if TYPE_CHECKING:
    from apr.planning.importance import Importance


def encode(source: Source, plan: Plan, importance: "Importance | None") -> Source:
    tensors: dict[str, Tensor] = {}
    unweighted = []
    for name, tensor in source.tensors.items():
        choice, weights, place = plan[name], None, f"{source.name}: tensor {name!r}"
        if tensor.alias:
            tensors[name] = tensors[tensor.alias]._replace(alias=tensor.alias)
            continue
        if importance and choice.dtype != tensor.dtype and DTYPES[choice.dtype].weighted:
            flattened = tensor.flattened or DTYPES[choice.dtype].flattens(tensor.shape)
            weights = None if flattened else importance.vectors.get(name)
            if weights is None:
                unweighted.append(name)
        tensors[name] = encode_tensor(tensor, choice, place, weights)
    source = replace(source, tensors=tensors).noting(*(importance.notes if importance else ()))
    if unweighted:
        return source.noting(f"the importance matrix has no entry for {some_of(unweighted)}")
    return source


def encode_tensor(tensor: Tensor, choice: Choice, place: str, importance: Data | None = None) -> Tensor:
    """`place` starts error messages."""
    encoded = recoded(tensor, choice.dtype, place, importance)
    if choice.check is Check.NOTHING:
        return encoded
    return checked_finite(encoded, place, allow_infinity=choice.check is Check.NAN)
