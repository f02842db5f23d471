"""GPTQ and drift correction, as functions of a weight and its Hessian. Nothing here knows of models.

GPTQ (Frantar et al., arXiv:2210.17323) rounds the columns of a weight W one at a time, and moves the columns
that are left so as to cancel the error in the outputs X Wᵀ. With H = XᵀX, and Hinv the upper Cholesky factor
of H⁻¹, the step for column i is

    err = W[:, i] - round(W[:, i])
    W[:, i + 1:] -= err * Hinv[i, i + 1:] / Hinv[i, i]

The kernels take these steps inside a block, where they also choose the scales. Between blocks, the steps add
up to one matrix product. Unlike the paper's, the damping is strong, and act-order keeps each block together.

Drift correction comes first. X is from the model as quantized so far, so it has drifted from the original
inputs, and W is moved to give about the original outputs all the same. GPTAQ and Qronos (arXiv:2505.11695)
correct that while they round. Here it is a damped least-squares step beforehand, as in QEP
(arXiv:2504.09629).
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional

from apr.calibration.cholesky import cholesky_, cholesky_solve_, triangular_inverse
from apr.calibration.clipping import clipped
from apr.dtypes import DType
from apr.runner.blocks import decode, encode
from apr.runner.device import CPU
from apr.runner.layer import check_finite
from apr.runner.products import Precision, add_product, linear

_LEAST_DAMP = 0.2  # of the diagonal, since the model will meet other text than H was measured on
_DAMP_PER_COLUMN = 0.5  # times columns / tokens, which is how noisy the measured correlations are
# Each column gets this share of the median's energy on top of its own. One that the text leaves quiet
# would otherwise take the others' errors, and another text may use it.
_ENERGY_FLOOR = 0.75
# Where most columns are almost silent, the median's energy counts as at least this share of a loud one's.
# Else they would take errors so large that their groups' scales are lost.
_QUIETEST = 1e-3
_DRIFT_DAMP = 3  # times GPTQ's damping
_DRIFT_SHARE = 0.75  # how much of the least-squares correction is applied
_ROWS_AT_ONCE = 256  # rows of H that are mirrored or reordered at once, which stay in the cache
_NESTED_RUNS = (32, 16, 8, 4, 1)  # the lengths of the kernels' groups and codewords


class Hessian:
    """Accumulates H = XᵀX for a matrix's inputs X, and DᵀX for the drift D of the inputs, or `of_outputs`."""

    def __init__(self, columns: int, device: torch.device = CPU, *, of_outputs: bool = False) -> None:
        self.tokens, self.of_outputs = 0, of_outputs
        self.H = torch.zeros(columns, columns, device=device)  # Only the upper triangle is valid.
        self.DtX: torch.Tensor | None = None

    def to(self, device: torch.device) -> "Hessian":
        moved = Hessian(0, of_outputs=self.of_outputs)
        moved.tokens, moved.H = self.tokens, self.H.to(device)
        moved.DtX = None if self.DtX is None else self.DtX.to(device)
        return moved

    def padded(self, columns: int) -> "Hessian":
        wider = Hessian(0)
        wider.tokens, wider.H = self.tokens, functional.pad(self.H, (0, columns, 0, columns))
        return wider

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.to(CPU))  # The process that adds up a cluster's Hessians may have no GPU.

    def merged(self, other: "Hessian") -> Self:
        """Add the tokens of another share, and return this Hessian."""
        self.tokens += other.tokens
        self.H += other.H
        if other.DtX is not None:
            self.DtX = other.DtX if self.DtX is None else self.DtX.add_(other.DtX)
        return self

    def add(
        self, X: torch.Tensor, D: torch.Tensor | None = None, precision: Precision = Precision.FINE
    ) -> None:
        """Add some tokens. X and D have a row for each."""
        self.tokens += len(X)
        add_product(self.H, X.T, X.T, precision, upper=True)
        if D is not None:
            if self.DtX is None:
                self.DtX = X.new_zeros(D.shape[1], X.shape[1])
            add_product(self.DtX, D.T, X.T, precision)

    def subtract_outputs(self, W: torch.Tensor) -> None:
        """Turn TᵀX, for target outputs T, into DᵀX for their drift D = T - X Wᵀ, without a pass over X."""
        if self.DtX is not None:
            self.DtX = self.DtX - linear(W, self.symmetric)

    @cached_property
    def symmetric(self) -> torch.Tensor:
        """H, once all tokens are in, with its lower triangle filled in."""
        check_finite(self.H, "the input of a matrix")
        for first in range(0, len(self.H), _ROWS_AT_ONCE):
            own, later = slice(first, first + _ROWS_AT_ONCE), slice(first + _ROWS_AT_ONCE, None)
            self.H[own, own] = self.H[own, own].triu() + self.H[own, own].triu(1).T
            self.H[later, own] = self.H[own, later].T
        return self.H

    @cached_property
    def column_norms(self) -> torch.Tensor:
        energy = self.symmetric.diagonal()
        live = energy[energy > torch.finfo(energy.dtype).eps ** 4]
        if not len(live):
            return (energy + _ENERGY_FLOOR).sqrt()
        loud = live.quantile(0.99, interpolation="lower")
        return (energy + float(max(live.median(), _QUIETEST * loud)) * _ENERGY_FLOOR).sqrt()

    def damped(self, strength: float = 1, order: torch.Tensor | None = None) -> torch.Tensor:
        """Return H, or these columns of it, divided by the column norms and then damped.

        Each column is thus damped in proportion to its own energy, not to the mean: some have millions of
        times the median's. With few tokens the damping grows, so GPTQ fades into importance weighting, and
        with none into plain rounding. The result is never singular.
        """
        H, norms = self.symmetric, self.column_norms
        if order is None:
            H = H / norms
        else:
            H, norms = _reordered(H, order), norms[order]
            H /= norms
        damp = strength * (_LEAST_DAMP + _DAMP_PER_COLUMN * len(self.H) / max(1, self.tokens))
        return H.div_(norms[:, None]).fill_diagonal_(1 + damp)


def _reordered(H: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    result = H.new_empty(len(order), len(order))
    for rows, out in zip(order.split(_ROWS_AT_ONCE), result.split(_ROWS_AT_ONCE), strict=True):
        torch.gather(H.index_select(0, rows), 1, order.expand(out.shape), out=out)
    return result


def hessian_memory(columns: int) -> int:
    """Return about the most bytes that a Hessian and its factors take at once: 3.5 float32 matrices."""
    return 14 * columns**2


def drift_correction(hessian: Hessian) -> torch.Tensor | None:
    """Return C for which X Cᵀ predicts most of the drift D, by ridge regression, or None if there is no D.

    If D is the drift of the inputs, the corrected weight is W + W C. If it is that of the outputs, W + C.
    """
    if hessian.DtX is None:
        return None
    check_finite(hessian.DtX, "the input of a matrix")
    factor = cholesky_(hessian.damped(_DRIFT_DAMP))
    solution = cholesky_solve_(hessian.DtX / hessian.column_norms, factor)
    return solution.mul_(_DRIFT_SHARE / hessian.column_norms)


class GptqBlock(NamedTuple):
    """All that GPTQ needs from H to round one block. Its columns are in their stored order.

    `error_update` is on H's device. The rest is for the kernels, and so on the CPU.
    """

    columns: slice
    error_update: torch.Tensor  # [columns, columns of the blocks before]: how their errors move this block
    importance: torch.Tensor  # 1 / Hinv[i, i]², which is what column i's squared error costs
    order: torch.Tensor  # act-order inside the block
    shares: torch.Tensor  # -Hinv[i, j] / Hinv[i, i], the share of column i's error that column j receives


def gptq(
    W: torch.Tensor, blocks: Sequence[GptqBlock], dtype: DType, threads: int, *, transposed: bool = False
) -> torch.Tensor:
    """Round W, [outputs, inputs], and return each stored row's bytes. With `transposed`, Wᵀ is stored."""
    if padding := sum(len(block.order) for block in blocks) - W.shape[1]:
        W = functional.pad(W, (0, padding))
    rows, columns = W.T.shape if transposed else W.shape
    result = torch.empty(rows, dtype.nbytes([columns]), dtype=torch.uint8)
    err, done = W.new_empty(W.shape), 0  # W - Q, with its blocks in the order of rounding
    for block in blocks:
        w = W[:, block.columns]
        updated = w.clone(memory_format=torch.contiguous_format)
        add_product(updated, err[:, :done], block.error_update, Precision.FINE)
        updated = updated.cpu()
        if transposed:
            result[block.columns] = _round_columns(updated.T.contiguous(), block, dtype)
            q = decode(result[block.columns], dtype).T
        else:
            encoded = _round_block(updated, block, dtype, threads)
            result.view(rows, -1, dtype.block_bytes)[:, block.columns.start // dtype.block_length] = encoded
            q = decode(encoded, dtype)
        torch.sub(w, q.to(w.device), out=err[:, done : done + w.shape[1]])
        done += w.shape[1]
    return result


def _round_block(w: torch.Tensor, block: GptqBlock, dtype: DType, threads: int) -> torch.Tensor:
    if dtype.general:
        feedback = block.order.numpy(), block.shares.numpy()
        return encode(w, dtype, threads, importance=block.importance.numpy(), feedback=feedback)
    w = clipped(w, block.importance, dtype, lambda trial: decode(encode(trial, dtype, threads), dtype))
    return encode(w, dtype, threads)


def _round_columns(columns: torch.Tensor, block: GptqBlock, dtype: DType) -> torch.Tensor:
    """Take GPTQ's steps here, for a type whose blocks run along the outputs: each column is encoded whole."""
    result = torch.empty(len(columns), dtype.nbytes(columns.shape[1:]), dtype=torch.uint8)
    for i in block.order.tolist():
        result[i : i + 1] = encode(columns[i : i + 1], dtype, 1)
        err = columns[i] - decode(result[i : i + 1], dtype)[0]
        columns.addr_(block.shares[i], err)
    return result


def gptq_blocks(hessian: Hessian, inputs: torch.Tensor, length: int) -> list[GptqBlock]:
    """Return the blocks, in the order of rounding, of a weight whose columns are these `inputs` of H.

    H is never inverted. With H = R Rᵀ and R upper triangular, Hinv is R⁻¹, so a block's part of Hinv is the
    inverse of its part of R. The loss is |(W - Q) R|², so R also says how earlier errors move a block.
    A last block that is not full is padded with columns that no token uses.
    """
    device = hessian.H.device
    if padding := -len(inputs) % length:
        inputs = torch.cat([inputs, torch.arange(padding) + len(hessian.H)])
        hessian = hessian.padded(padding)
    perm, R = _cholesky(hessian, inputs.to(device), length)
    # For each block in turn, the step at which each of its columns is rounded.
    firsts = torch.arange(0, len(perm), length, device=device)
    steps = firsts[:, None] + (perm % length).view(-1, length).argsort()
    blocks = []
    for first in range(0, len(perm), length):
        own = slice(first, first + length)
        Hinv = triangular_inverse(R[own, own].T).T
        shares = (-Hinv / Hinv.diagonal()[:, None]).triu(1)
        invperm = steps[first // length] - first
        start = int(perm[first]) // length * length
        blocks.append(
            GptqBlock(
                columns=slice(start, start + length),
                error_update=linear(R[steps.flatten()[:first], own], Hinv.T[invperm], None, Precision.FINE).T,
                importance=R[own, own].diagonal().square()[invperm].cpu(),
                order=(perm[own] - start).to(torch.uint8).cpu(),
                shares=_reordered(shares, invperm).cpu(),
            )
        )
    return blocks


def column_importance(hessian: Hessian, length: int) -> torch.Tensor:
    """Return 1 / Hinv[i, i]²: what column i's squared error costs, after GPTQ has cancelled what it can."""
    columns = torch.arange(len(hessian.H), device=hessian.H.device)
    perm, R = _cholesky(hessian, columns, math.gcd(len(columns), length))
    return (R.diagonal()[perm.argsort()] * hessian.column_norms.max()).square().cpu()


def _cholesky(hessian: Hessian, inputs: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the act-order, and the factor R of the damped H in that order, over the largest column norm."""
    norms = hessian.column_norms[inputs]
    perm = _act_order(norms.square(), length)
    R = cholesky_(hessian.damped(order=inputs[perm].flip(0))).flip(0, 1)
    return perm, R.mul_((norms[perm] / hessian.column_norms.max())[:, None])


def _act_order(energy: torch.Tensor, length: int) -> torch.Tensor:
    """Sort the blocks by falling energy, then the runs inside each block, and so on down to columns."""
    perm, outer = torch.arange(len(energy), device=energy.device), len(energy)
    for size in (length, *(size for size in _NESTED_RUNS if size < length)):
        runs = perm.view(-1, outer // size, size)
        ranks = energy[runs].sum(-1).argsort(descending=True, stable=True)
        perm, outer = runs.take_along_dim(ranks[..., None], 1).flatten(), size
    return perm
