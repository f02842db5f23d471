"""Lazy ops that turn a checkpoint's tensors into GGUF's and back. None reads a weight until it is read."""

from apr.tensors.ops.arithmetic import AddOne, NegativeExp
from apr.tensors.ops.base import Decode, Op, Shape
from apr.tensors.ops.parts import Join, Split, Stack
from apr.tensors.ops.reorder import PermuteHeads, Regroup, Reshape, Squeeze, Transpose

__all__ = [
    "AddOne",
    "Decode",
    "Join",
    "NegativeExp",
    "Op",
    "PermuteHeads",
    "Regroup",
    "Reshape",
    "Shape",
    "Split",
    "Squeeze",
    "Stack",
    "Transpose",
]
