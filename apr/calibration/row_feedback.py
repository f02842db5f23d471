"""Error feedback between rows, for the matrices that give attention its queries, keys and values.

GPTQ counts the errors of all outputs alike. But an error in a query matters only along the directions in
which its head's keys differ, and those are few; the same holds for a key. So the rows are rounded in steps,
and each step's errors move the rows that are left, as a column's error moves the later columns. The Hessian
on this side is GᵀG, for the gradients G at the matrix's outputs, as in YAQA (arXiv:2505.22988).

Here the gradients are those of random noise at the attention's own output, so no other layer has to run.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional

from apr.dtypes import DType
from apr.runner.blocks import decode
from apr.runner.layer import Layer, Stop, check_finite
from apr.runner.matrices import Matrix
from apr.runner.pretrained import translating_errors
from apr.runner.streams import Batch

LOSS_LEFT = 0.45  # of a query's or a key's loss with GPTQ alone, as measured on granite-4.0-350m

_BLOCK = 256  # consecutive rows whose correlations count, which is enough for a head
_STEPS = 16
_DAMP = 0.2
_ENERGY_FLOOR = 0.25  # a share of the median's, so that a quiet row does not take all the others' errors
_BATCH_STRIDE = 8  # One batch in so many is measured.
_MOST_BATCHES = 8


def attention_gradients(
    layer: Layer, batches: Sequence[Batch], matrices: Collection[Matrix]
) -> dict[Matrix, torch.Tensor]:
    """Return the gradients at the outputs of these matrices of the attention, with a row for each token."""
    if not matrices:
        return {}
    generator = torch.Generator().manual_seed(layer.index)
    measured = batches[:: max(_BATCH_STRIDE, -(-len(batches) // _MOST_BATCHES))]
    found = [_gradients(layer, batch, matrices, generator) for batch in measured]
    return {matrix: torch.cat([each[matrix] for each in found]) for matrix in found[0]}


def _gradients(
    layer: Layer, batch: Batch, matrices: Collection[Matrix], generator: torch.Generator
) -> dict[Matrix, torch.Tensor]:
    products: dict[Matrix, torch.Tensor] = {}
    outputs: list[torch.Tensor] = []

    def multiply(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
        product = layer.product(x, matrix)
        if matrix in matrices:
            products[matrix] = product.requires_grad_()
        return product.clone()  # The layer may add a bias in place.

    def stop(_: object, __: object, result: Any) -> None:
        outputs.append(result[0] if isinstance(result, tuple) else result)
        raise Stop

    child = layer.module_path(next(iter(matrices))).partition(".")[0]
    with torch.enable_grad(), translating_errors(f"the gradient of its layer {layer.index}"):
        with layer.module.get_submodule(child).register_forward_hook(stop), suppress(Stop):
            layer.forward(batch, batch.state(), multiply)
        if not (outputs and outputs[0].requires_grad):
            return {}
        noise = torch.randn(outputs[0].shape, generator=generator).to(outputs[0].device)
        found = torch.autograd.grad(outputs, [*products.values()], [noise], allow_unused=True)
    return {matrix: each for matrix, each in zip(products, found, strict=True) if each is not None}


def round_with_row_feedback(
    W: torch.Tensor, gradients: torch.Tensor, round_rows: Callable[[torch.Tensor], torch.Tensor], dtype: DType
) -> torch.Tensor:
    """Return the bytes of each row of W, which `round_rows` gives for some rows at a time.

    `gradients` has a column for each row of W. All blocks of rows take their steps together.
    """
    order, R = _factors(gradients)
    count, length = order.shape
    places = order + length * torch.arange(count, device=W.device)[:, None]
    blocks = functional.pad(W, (0, 0, 0, count * length - len(W)))[places]
    err, rounded, step = torch.empty_like(blocks), [], -(-length // _STEPS)
    for first in range(0, length, step):
        own = slice(first, first + step)
        shares = torch.linalg.solve_triangular(R[:, own, own].mT, R[:, :first, own].mT, upper=False)
        rows = round_rows((blocks[:, own] + shares @ err[:, :first]).flatten(0, 1))
        q = decode(rows, dtype)[:, : W.shape[1]].to(W.device)
        err[:, own] = blocks[:, own] - q.unflatten(0, (count, -1))
        rounded.append(rows.unflatten(0, (count, -1)))
    return torch.cat(rounded, 1).flatten(0, 1)[places.flatten().argsort()[: len(W)].cpu()]


def _factors(gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each block's rows by falling energy, and the upper triangular R whose R Rᵀ is their Hessian."""
    check_finite(gradients, "the gradient of attention")
    tokens, rows = gradients.shape
    length = min(_BLOCK, rows)
    # Each token counts the same, since a few have far larger gradients than the rest.
    G = functional.pad(functional.normalize(gradients, eps=1e-30), (0, -rows % length))
    G = G.view(tokens, -1, length).transpose(0, 1)
    energy = G.square().sum(1)
    energy += _ENERGY_FLOOR * energy.flatten()[:rows].median() + 1e-12
    energy, order = energy.sort(descending=True, stable=True)
    G = G.take_along_dim(order[:, None], 2)
    H = G.mT @ G
    H.diagonal(dim1=1, dim2=2).copy_(energy * (1 + _DAMP + length / tokens))
    return order, torch.linalg.cholesky(H.flip(1, 2)).flip(1, 2)
