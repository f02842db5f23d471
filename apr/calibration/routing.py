"""Which tokens each expert of a layer gets, and how much its outputs count."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch

from apr.runner.layer import Layer
from apr.runner.matrices import Matrix


class Routing(NamedTuple):
    """The arguments of transformers' usual module of experts. Each has a row for each token."""

    inputs: torch.Tensor
    experts: torch.Tensor  # the chosen ones
    weights: torch.Tensor  # of their outputs

    @classmethod
    def of_call(cls, arguments: Iterable[Any]) -> Self | None:
        """Return the routing in a module's arguments, or None if they are of another kind."""
        tensors = [each for each in arguments if torch.is_tensor(each) and each.ndim == 2]
        if len(tensors) != len(cls._fields):
            return None
        inputs, experts, weights = tensors
        fits = experts.shape == weights.shape and len(experts) == len(inputs)
        return cls(*tensors) if fits and not experts.is_floating_point() else None

    def share_of(self, matrix: Matrix) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tokens of this matrix's expert, in the order in which it gets them, and its weights."""
        choices, tokens = torch.where(matrix.expert == self.experts.T)
        return tokens, self.weights[tokens, choices]


def module_of_experts(layer: Layer) -> torch.nn.Module | None:
    """Return the module that holds the layer's last stack of experts."""
    last = next((matrix for matrix in reversed(layer.matrices) if matrix.expert is not None), None)
    return None if last is None else _owner(layer, last)


def routed_matrices(layer: Layer) -> set[Matrix]:
    module = module_of_experts(layer)
    return {each for each in layer.matrices if each.expert is not None and _owner(layer, each) is module}


def _owner(layer: Layer, matrix: Matrix) -> torch.nn.Module:
    return layer.module.get_submodule(matrix.name.removeprefix(f"{layer.prefix}.").rpartition(".")[0])
