"""Matrix products, exact or fast, and a way to take over those that a model's own code asks for."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from apr import _kernels
from apr.runner.openmp import OpenMpPool

_LEAST_FOR_KERNELS = 1 << 22  # multiplications; a smaller product does not repay preparing it
_PANEL = 512  # rows of a sum of products that are updated at once
_MATMULS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()

_Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
LookUp = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

AttentionObserver = Callable[[torch.Tensor, torch.Tensor, dict[str, Any]], object]
"""It gets the queries, the keys and the keyword arguments of a call of torch's attention."""


class Precision(IntEnum):
    """How much noise a product may add to each of its matrices. On x86, integers then multiply faster."""

    EXACT = -1
    FINE = 0  # 0.014%
    ROUGH = 1  # 0.7%
    COARSE = 2  # 3%


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    precision: Precision = Precision.EXACT,
) -> torch.Tensor:
    """Return `x @ weight.T + bias` in float32, with gradients. Either matrix may be a transposed view."""
    if _suits_integers(x, weight, precision):
        return _linear_by(partial(_integer_product, precision), x, weight, bias)
    # On x86, torch multiplies with MKL, which leaves half of an AMD CPU's speed unused. oneDNN does not.
    if _HAS_ONEDNN and _is_large_on_cpu(x, weight):
        return _linear_by(_onednn_product, x, weight, bias)
    return functional.linear(x, weight, bias)


def add_product(
    total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, precision: Precision, *, upper: bool = False
) -> None:
    """Add `a @ b.T` to `total`, whose rows are contiguous. With `upper`, only that triangle is right."""
    if _suits_integers(a, b, precision):
        _kernels.multiply_rounded(
            a.numpy(), b.numpy(), total.numpy(), precision, True, upper, *kernel_threads()
        )
        return
    a, b = a.contiguous(), b.contiguous()
    for first in range(0, len(a), _PANEL):
        rows, columns = slice(first, first + _PANEL), slice(first if upper else 0, None)
        total[rows, columns] += linear(a[rows], b[columns])


def _is_large_on_cpu(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return bool(
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= _LEAST_FOR_KERNELS
        and not weight.requires_grad
    )


def _suits_integers(x: torch.Tensor, weight: torch.Tensor, precision: Precision) -> bool:
    return precision is not Precision.EXACT and _kernels.has_rounded_product() and _is_large_on_cpu(x, weight)


def _linear_by(kernel: _Kernel, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    result = _Product.apply(kernel, x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


def _onednn_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")


def _integer_product(precision: Precision, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result = torch.empty(len(x), len(weight))
    _kernels.multiply_rounded(
        x.detach().numpy(), weight.numpy(), result.numpy(), precision, False, False, *kernel_threads()
    )
    return result


def kernel_threads() -> tuple[int, int]:
    """Return the arguments that make a kernel run on torch's threads."""
    return torch.get_num_threads(), OpenMpPool.address


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: _Kernel, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.kernel, context.weight = kernel, weight
        return kernel(x, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        return None, context.kernel(gradient, context.weight.T), None


def _is_plain_causal(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether `_causal_attention` can stand in for this call of torch's attention."""
    return bool(
        len(args) == 3
        and kwargs.get("is_causal")
        and kwargs.get("attn_mask") is None
        and not kwargs.get("dropout_p")
        and all(x.is_cpu and x.dtype == torch.float32 and x.ndim == 4 and not x.requires_grad for x in args)
        and args[0].shape[::2] == args[1].shape[::2]
        and args[1].shape[:3] == args[2].shape[:3]
        and _kernels.can_attend(args[0].shape[2], args[0].shape[3], args[2].shape[3])
    )


def _causal_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Attend as torch does, but faster. Inputs and result are [batch, heads, positions, size]."""
    queries = queries.transpose(1, 2)
    result = torch.empty(*queries.shape[:3], values.shape[3])
    q, k, v = (each.contiguous().numpy() for each in (queries, keys, values))
    scale = keys.shape[3] ** -0.5 if scale is None else scale
    _kernels.attend(q, k, v, result.numpy(), scale, *kernel_threads())
    return result.transpose(1, 2)


class Intercept(TorchFunctionMode):
    """Inside this context, products with a matrix go to `multiply`, in the form that `linear` takes.

    That covers Linear, GPT-2's Conv1D, routers, experts and grouped Linears alike.
    Embeddings go to `look_up`.
    """

    def __init__(
        self,
        multiply: Linear,
        look_up: LookUp = functional.embedding,
        on_attention: AttentionObserver | None = None,
    ) -> None:
        super().__init__()
        self._multiply = multiply
        self._look_up = look_up
        self._on_attention = on_attention

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and len(args) > 1 and args[1].ndim == 2:
            return self._multiply(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
        if function in _MATMULS and not kwargs and args[1].ndim == 2:
            return self._multiply(args[0], args[1].T, None)
        if function is torch.bmm and not kwargs and isinstance(args[1]._base, torch.nn.Parameter):
            return torch.stack([self._multiply(x, weight.T, None) for x, weight in zip(*args, strict=True)])
        if function is torch.addmm and not kwargs:
            return self._multiply(args[1], args[2].T, args[0])
        if function is functional.scaled_dot_product_attention:
            return self.attend(*args, **kwargs)
        if function is functional.embedding:
            return self._look_up(args[0], args[1])
        return function(*args, **kwargs)

    def attend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Stand in for torch's attention."""
        if self._on_attention:
            self._on_attention(args[0], args[1], kwargs)
        if _is_plain_causal(args, kwargs):
            return _causal_attention(args[0], args[1], args[2], kwargs.get("scale"))
        return functional.scaled_dot_product_attention(*args, **kwargs)
