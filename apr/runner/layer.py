"""One decoder layer with its weights in memory: running it, and watching or replacing its matrices."""

from collections.abc import Callable
from typing import Any

import torch

from apr.errors import QuantizationError
from apr.runner.matrices import Matrix, SpilledMatrix, find_matrices
from apr.runner.pretrained import translating_errors
from apr.runner.products import AttentionObserver, Intercept, LookUp, Precision, linear
from apr.runner.spill import Spill
from apr.runner.streams import Batch, State, Stream
from apr.runner.weights import Weights


class Stop(BaseException):
    """An observer raises this to skip the rest of the layer. Handlers of errors let it pass."""


Observer = Callable[[Matrix, torch.Tensor], object]
"""An observer gets a matrix and its inputs, [tokens, inputs], before their product, and changes neither.

If it returns a tensor, that stands for the product, [tokens, outputs], to which any bias is still added.
"""


class Layer:
    """A layer with its weights loaded. `ModelRunner.layer` makes it, and it is valid inside that context."""

    def __init__(
        self,
        index: int,
        module: Any,
        prefix: str,
        weights: Weights,
        spill: Spill,
        precision: Precision,
        look_up: LookUp,
    ) -> None:
        self.index, self._look_up = index, look_up
        self.spill, self._weights, self.precision = spill, weights, precision
        self.module, self.prefix = module, prefix
        self.matrices = list(find_matrices(module, prefix, weights, spill))
        self.on_attention: AttentionObserver | None = None
        self._by_view = {view_of(matrix.view): matrix for matrix in self.matrices}

    def product(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        """Multiply at the layer's precision, but finely for a router, whose choice noise would change."""
        precision = min(self.precision, Precision.FINE) if matrix.is_small else self.precision
        return linear(x, matrix.weight, None, precision)

    def release(self) -> None:
        """Let go of the weights, even if a caller still holds this layer or one of its matrices."""
        for matrix in self.matrices:
            matrix.release()

    def restore(self) -> None:
        """Undo any change to the matrices."""
        for matrix in self.matrices:
            if isinstance(matrix, SpilledMatrix):
                matrix.changed = None
            elif not matrix.expert:  # The first of a stack stands for all.
                parameter = self.module.get_parameter(matrix.name.removeprefix(f"{self.prefix}."))
                parameter.copy_(self._weights.load(matrix.name))

    def run(
        self,
        stream: Stream,
        observe: Observer | None = None,
        advance: Callable[[], object] | None = None,
    ) -> Stream:
        """Return the stream after this layer. `advance` is called after each batch."""
        if stream.layer != self.index:
            raise ValueError(f"the stream is at layer {stream.layer}, not {self.index}")
        batches = []
        for batch in stream.batches:
            with torch.no_grad():
                batches.append(batch.with_state(self.forward(batch, batch.state(), observe), self.spill))
            if advance:
                advance()
        return Stream(self.index + 1, batches)

    def forward(self, batch: Batch, state: State, observe: Observer | None = None) -> State:
        """Run one batch in memory. `state[0]` is the hidden states, which may require gradients."""

        def multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if (matrix := self._by_view.get(view_of(weight))) is None:
                return linear(x, weight, bias, self.precision)
            rows = x.reshape(-1, x.shape[-1])
            replacement = observe(matrix, rows) if observe else None
            product = replacement if isinstance(replacement, torch.Tensor) else self.product(rows, matrix)
            product = product.view(*x.shape[:-1], len(weight))
            return product if bias is None else product.add_(bias)

        call = batch.calls[self.index].filled(state)
        with (
            translating_errors(f"its layer {self.index}"),
            Intercept(multiply, self._look_up, self.on_attention),
        ):
            result = self.module(*call.args, **call.kwargs)
        results = result if isinstance(result, tuple | list) else (result,)
        check_finite(results[0], f"the output of layer {self.index}")
        return {**state, **dict(enumerate(results))}


def check_finite(values: torch.Tensor, what: str) -> None:
    if not all(bound.isfinite() for bound in torch.aminmax(values.detach())):
        raise QuantizationError(f"{what} is not finite: the weights hold NaN or infinity, or overflow")


def view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what tells a matrix from every other one that is in memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()
