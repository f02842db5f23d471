"""Float32 matrix products, and a way to take over those that a model's own code asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEAST_FOR_ONEDNN = 1 << 22  # multiplications; oneDNN takes a while to prepare for each new shape
_MATMULS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias`, with gradients. Either matrix may be a transposed view.

    On x86, torch multiplies with MKL, which leaves half of an AMD CPU's speed unused. oneDNN does not.
    """
    if not (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= _LEAST_FOR_ONEDNN
        and not weight.requires_grad
    ):
        return functional.linear(x, weight, bias)
    result = _OneDnnProduct.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.weight = weight
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return linear(gradient, context.weight.T), None


class Intercept(TorchFunctionMode):
    """Inside this context, products with a matrix go to `multiply`, in the form that `linear` takes.

    That covers Linear, GPT-2's Conv1D, routers and experts alike. Embeddings go to `look_up`.
    """

    def __init__(
        self,
        multiply: Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor],
        look_up: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = functional.embedding,
    ) -> None:
        super().__init__()
        self._multiply = multiply
        self._look_up = look_up

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and len(args) > 1 and args[1].ndim == 2:
            return self._multiply(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
        if function in _MATMULS and not kwargs and args[1].ndim == 2:
            return self._multiply(args[0], args[1].T, None)
        if function is torch.addmm and not kwargs:
            return self._multiply(args[1], args[2].T, args[0])
        if function is functional.embedding:
            return self._look_up(args[0], args[1])
        return function(*args, **kwargs)
