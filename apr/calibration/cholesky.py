"""The Cholesky factorization and its solution, in panels, so that nearly all of the work is fast products.

Their noise would ruin a matrix that is nearly singular. Those here have a unit diagonal, plus a damping of at
least 0.2, which is 100 times what the noise moves an eigenvalue.
"""

import torch

from apr.runner.products import Precision, add_product, linear

_PANEL = 256
_DIRECT_SIZE = 64  # A triangle up to this size is inverted by torch alone.


def cholesky_(H: torch.Tensor) -> torch.Tensor:
    """Overwrite H with the lower triangular L for which H = L Lᵀ, and return it."""
    if not H.is_cpu:
        return H.copy_(torch.linalg.cholesky(H))
    for first in range(0, len(H), _PANEL):
        own, below = slice(first, first + _PANEL), slice(first + _PANEL, None)
        add_product(H[first:, own], H[first:, :first], -H[own, :first], Precision.FINE)
        H[own, own], H[own, below] = torch.linalg.cholesky(H[own, own]), 0
        H[below, own] = linear(H[below, own], triangular_inverse(H[own, own]), None, Precision.FINE)
    return H


def cholesky_solve_(B: torch.Tensor, L: torch.Tensor) -> torch.Tensor:
    """Overwrite B with the X for which X L Lᵀ = B, and return it."""
    panels = [slice(first, first + _PANEL) for first in range(0, len(L), _PANEL)]
    inverses = [triangular_inverse(L[own, own]) for own in panels]
    for own, inverse in zip(panels, inverses, strict=True):
        add_product(B[:, own], B[:, : own.start], -L[own, : own.start], Precision.FINE)
        B[:, own] = linear(B[:, own], inverse, None, Precision.FINE)
    for own, inverse in zip(panels[::-1], inverses[::-1], strict=True):
        add_product(B[:, own], B[:, own.stop :], -L[own.stop :, own].T, Precision.FINE)
        B[:, own] = linear(B[:, own], inverse.T, None, Precision.FINE)
    return B


def triangular_inverse(lower: torch.Tensor) -> torch.Tensor:
    """Invert a lower triangular matrix by halves, since torch's products are much faster than its solver."""
    if len(lower) <= _DIRECT_SIZE or not lower.is_cpu:
        return torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)
    half = len(lower) // 2
    first, second = triangular_inverse(lower[:half, :half]), triangular_inverse(lower[half:, half:])
    inverse = torch.block_diag(first, second)
    inverse[half:, :half] = -(second @ lower[half:, :half] @ first)
    return inverse
