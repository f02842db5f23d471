"""Where a layer's norms sit, which tells how to see its residual stream."""

from collections.abc import Collection
from contextlib import ExitStack
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch.nn import functional

from apr.runner.layer import Layer
from apr.runner.matrices import Matrix
from apr.runner.products import linear
from apr.runner.streams import Batch

_LARGEST_MISFIT = 1e-2  # relative to the change in the residual stream


class NormPlace(Enum):
    BEFORE_BRANCH = auto()  # x + f(norm(x)), as in Llama
    AFTER_BRANCH = auto()  # x + norm(f(x)), as in OLMo 2. Gemma has these too.
    AFTER_SUM = auto()  # norm(x + f(x)), as in BERT


class Norms(NamedTuple):
    """The norms at which a layer's residual stream is seen."""

    modules: Collection[torch.nn.Module]
    place: NormPlace = NormPlace.BEFORE_BRANCH


def guessed_norms(layer: Layer, probe: Batch) -> Norms:
    """Run a probe, and tell from the layer's result where the modules with "Norm" in their name sit."""
    norms = [module for module in layer.module.modules() if "Norm" in type(module).__name__]
    own = [child for child in layer.module.children() if child in norms]
    products: list[torch.Tensor] = []
    outputs: list[torch.Tensor] = []
    branches: dict[torch.nn.Module, torch.Tensor] = {}  # the output of each norm that reads a product

    def note_product(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
        products.append(linear(x, matrix.weight))
        return products[-1].clone()

    def note_norm(norm: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        outputs.append(output)
        if norm in own and products and inputs and fitted_factor(products[-1], inputs[0].flatten(0, -2)):
            branches[norm] = output

    with torch.no_grad(), ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(note_norm))
        result = layer.forward(probe, probe.state(), note_product)[0]
    if outputs and outputs[-1] is result:
        return Norms(norms, NormPlace.AFTER_SUM)
    if branches and _is_scaled_sum(result, [probe.hidden(), *branches.values()]):
        return Norms(list(branches), NormPlace.AFTER_BRANCH)
    return Norms(own)


def fitted_factor(product: torch.Tensor, change: torch.Tensor) -> float | None:
    """Return the factor for which change = factor * product + some bias, if one fits."""
    if product.shape != change.shape:
        return None
    product, change = product - product.mean(0), change - change.mean(0)
    factor = (product * change).sum() / product.square().sum()
    return float(factor) if (change - factor * product).norm() < _LARGEST_MISFIT * change.norm() else None


def fitted_gains(product: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """Return the gains, one for each channel, for which change = gains * product / rms(product)."""
    unit = functional.rms_norm(product, product.shape[-1:])
    return ((unit * change).sum(0) / unit.square().sum(0)).nan_to_num(0)


def _is_scaled_sum(result: torch.Tensor, terms: list[torch.Tensor]) -> bool:
    """Return whether the result is the sum of the terms, up to a factor such as Gemma 4's layers end with."""
    if any(term.shape != result.shape for term in terms):
        return False
    found, expected = (functional.normalize(each, dim=-1) for each in (result, torch.stack(terms).sum(0)))
    return bool(torch.allclose(found, expected, atol=1e-6))
