"""Estimate how much each tensor's error raises the KL divergence, from the gradients of a few sequences.

This is a Fisher estimate. To second order, an error E in a matrix raises the divergence by half the sum over
tokens of (g·Ex)². There x is the matrix's input, and g is the gradient at its output of the log-probability
of a label that the model itself has drawn. That sum is factored: each token's x counts by |g|² in the
Hessian, and each row counts by its share of all g². An error in x is costed in the same way.
An embedding model or a reranker has another loss, which `pooled.py` describes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Generator
from torch.nn import functional

from apr.calibration.gptq import Hessian, column_importance
from apr.calibration.model import CalibrationModel
from apr.calibration.placement import MatrixPart
from apr.calibration.pooled import pooled_gradient, pooled_inputs
from apr.planning.effort import Effort
from apr.planning.losses import Sensitivity
from apr.planning.padding import SUPER_BLOCK
from apr.runner.layer import Layer
from apr.runner.matrices import Matrix
from apr.runner.pretrained import translating_errors
from apr.runner.products import Precision, linear
from apr.runner.spill import Spilled
from apr.runner.streams import Batch, Stream
from apr.tensors.steps import Activity

_LABELS = 16  # how many are drawn for each token
_ROWS_AT_ONCE = 8  # so few rows of logits that their probabilities stay in the cache

_Place = tuple[object, ...]  # the keys and indices that lead to a tensor in a layer's state
_Gradients = dict[_Place, Spilled]  # of the hidden states, and of any keys and values that layers share
_HIDDEN: _Place = (0,)


def measure_sensitivities(model: CalibrationModel, names: list[str]) -> dict[str, Sensitivity]:
    """Estimate how much the error of each stored tensor in `names` raises the KL divergence.

    The result omits tensors that the model does not run.
    """
    runner = model.runner
    streams = list(model.run_sequences(measured_sequences(len(model.sequences.tokens), model.effort)))
    gradients, output = _output_gradients(model, streams.pop())

    found: dict[str, Sensitivity] = {}
    for done, index in enumerate(reversed(range(runner.depth))):
        model.steps.advance(Activity.MEASURING, done, runner.depth)
        stream = streams.pop()
        with runner.layer(index) as layer:
            fisher = _LayerFisher(layer, is_pooled=bool(runner.pooling))
            pairs = zip(stream.batches, gradients, strict=True)
            gradients = [fisher.backward(batch, after) for batch, after in pairs]
            parts = model.placement.parts(names, layer.matrices)
            found |= {name: fisher.sensitivity(own) for name, own in parts.items()}

    if model.output.stored_name:
        found[model.output.stored_name] = output
    if name := model.embedding.stored_name:
        found[name] = _with_look_ups(found.get(name, Sensitivity(0)), stream, gradients)
    # An encoder's other outer tensors are small, so they count as much as the most sensitive tensor.
    most = Sensitivity(max((each.scale for each in found.values()), default=0))
    found = dict.fromkeys(model.outer_tensors.values(), most) | found
    return {name: each for name, each in found.items() if name in names}


def measured_sequences(count: int, effort: Effort) -> range:
    return range(0, count, -(-count // effort.measured))


def _with_look_ups(as_output: Sensitivity, embedded: Stream, gradients: list[_Gradients]) -> Sensitivity:
    """Return an embedding's sensitivity, given what it has as the output layer if it is tied to that."""
    look_ups = sum(
        float((gradient[_HIDDEN].load().square().sum(-1) * batch.hidden().square().mean(-1)).sum())
        for batch, gradient in zip(embedded.batches, gradients, strict=True)
    )
    scale, importance, rounding, _ = as_output
    if importance is not None:
        importance = importance * scale / importance.mean() + look_ups
        importance /= importance.max()
    return Sensitivity(scale + look_ups, importance, rounding)


def _output_gradients(model: CalibrationModel, stream: Stream) -> tuple[list[_Gradients], Sensitivity]:
    """Return the gradient at the last layer's output for each batch, and the output layer's sensitivity.

    Labels drawn in pairs, with opposite signs, give the logits' gradient its usual covariance. So only
    their rows of the output matrix are needed.
    """
    runner, gradients = model.runner, []
    if runner.pooling:
        signs = Generator(runner.device).manual_seed(0)
        pooled = (pooled_gradient(runner, batch, signs) for batch in stream.batches)
        return [{_HIDDEN: runner.spill.store(each)} for each in pooled], Sensitivity(0)
    module = runner.model.get_output_embeddings()
    hessian, squares = Hessian(module.weight.shape[1], runner.device), 0.0
    generator, total, rounding = Generator(runner.device).manual_seed(0), 1e-30, 0.0
    for batch in stream.batches:
        with torch.no_grad():
            labels, energy = _drawn_labels(
                runner.logits(batch.tokens, batch.hidden()).flatten(0, -2), generator
            )
        rows = runner.look_up(labels, module.weight)
        hidden = batch.hidden().requires_grad_()
        x = runner.output_inputs(batch.tokens, hidden).flatten(0, -2)
        x.backward((rows[:, ::2] - rows[:, 1::2]).sum(1) / _LABELS**0.5)
        gradients.append({_HIDDEN: runner.spill.store(hidden.grad)})
        weighted = x.detach() * energy.sqrt()[:, None]
        hessian.add(weighted, None, Precision.COARSE)
        rounding += float(_input_rounding_error(weighted).sum())
        squares += float(rows.square().mean((1, 2)) @ energy)
        total += float(energy.sum())
    importance, mean_square = column_importance(hessian, SUPER_BLOCK), squares / total
    scale = float(importance.sum()) * mean_square
    return gradients, Sensitivity(scale, _normalized(importance), rounding * mean_square)


def _drawn_labels(logits: torch.Tensor, generator: Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's labels, and the mean of |g|² at its logits."""
    labels, energies = [], []
    for rows in logits.split(_ROWS_AT_ONCE):
        probs = rows.softmax(-1)
        labels.append(probs.multinomial(_LABELS, replacement=True, generator=generator))
        energies.append((1 - probs.square_().sum(-1)).clamp(min=0))
    return torch.cat(labels), torch.cat(energies)


class _LayerFisher:
    """Accumulates the Fisher estimate for one layer's matrices. The experts of a stack share one Hessian."""

    def __init__(self, layer: Layer, *, is_pooled: bool = False) -> None:
        self._layer, self._is_pooled = layer, is_pooled
        self._passages = 0  # in the current batch
        stacks = {matrix.name: matrix for matrix in layer.matrices}
        self._hessians = {name: Hessian(matrix.inputs, matrix.view.device) for name, matrix in stacks.items()}
        self._rounding = {name: torch.zeros(matrix.inputs) for name, matrix in stacks.items()}
        self._row_energy = {matrix: torch.zeros(matrix.outputs) for matrix in layer.matrices}
        self._waiting: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._importance: dict[str, torch.Tensor] = {}

    def backward(self, batch: Batch, after: _Gradients) -> _Gradients:
        """Measure one batch, and return the gradients at the layer's inputs, given those at its outputs."""
        state, self._passages = batch.state(), len(batch.tokens)
        leaves = {place: tensor.requires_grad_() for place, tensor in _floats_in(state)}

        def multiply(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            return _WatchedProduct.apply(x, matrix, self._add)

        with torch.enable_grad(), translating_errors(f"the gradient of its layer {self._layer.index}"):
            results = dict(_floats_in(self._layer.forward(batch, state | {0: state[0].clone()}, multiply)))
            outputs, gradients = [results[place] for place in after], [each.load() for each in after.values()]
            found = torch.autograd.grad(outputs, [*leaves.values()], gradients, allow_unused=True)
        store = self._layer.spill.store
        before = {place: store(each) for place, each in zip(leaves, found, strict=True) if each is not None}
        while self._waiting:
            name, inputs = self._waiting.popitem()
            self._hessians[name].add(torch.cat(inputs), None, Precision.COARSE)
        return before

    def _add(self, matrix: Matrix, x: torch.Tensor, gradient: torch.Tensor) -> None:
        squares = gradient.square()
        self._row_energy[matrix] += squares.sum(0).cpu()
        weighted = x * squares.sum(1, keepdim=True).sqrt()
        self._rounding[matrix.name] += _input_rounding_error(weighted)
        if self._is_pooled and matrix.expert is None:
            weighted = pooled_inputs(x, gradient, self._passages)
        self._waiting[matrix.name].append(weighted)

    def sensitivity(self, parts: list[MatrixPart]) -> Sensitivity:
        """Return the sensitivity of the stored tensor that consists of these parts."""
        totals: dict[str, float] = defaultdict(float)
        for matrix, rows in self._row_energy.items():
            totals[matrix.name] += float(rows.sum())
        scale = rounding = 0.0
        for part in parts:
            if total := totals[part.matrix.name]:
                shares = self._row_energy[part.matrix][part.outputs] / total  # each row's share of all g²
                mean_square = float(part.weights().square().mean(1).cpu() @ shares)
                scale += mean_square * float(self._importance_of(part.matrix)[part.inputs].sum())
                rounding += mean_square * float(self._rounding[part.matrix.name][part.inputs].sum())
        if any(part.transposed for part in parts):
            return Sensitivity(scale)
        importance = _normalized(self._importance_of(parts[0].matrix)[parts[0].inputs])
        return Sensitivity(scale, importance, rounding)

    def _importance_of(self, matrix: Matrix) -> torch.Tensor:
        if matrix.name not in self._importance:
            self._importance[matrix.name] = column_importance(self._hessians.pop(matrix.name), SUPER_BLOCK)
        return self._importance[matrix.name]


def _floats_in(value: Any, place: _Place = ()) -> Iterator[tuple[_Place, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        yield place, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _floats_in(item, (*place, key))


class _WatchedProduct(torch.autograd.Function):
    """A matrix's product, whose backward pass shows its inputs and its gradient to `watch`."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, matrix: Matrix, watch: Callable[..., None]) -> torch.Tensor:
        context.save_for_backward(x)
        context.matrix, context.watch = matrix, watch
        return linear(x.detach(), matrix.weight, None, Precision.ROUGH).clone()  # A bias is added to no view.

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        context.watch(context.matrix, context.saved_tensors[0].detach(), gradient)
        return linear(gradient, context.matrix.weight.T, None, Precision.ROUGH), None, None


def _input_rounding_error(x: torch.Tensor) -> torch.Tensor:
    """Return how much more squared error each column of x gets in 8-bit blocks of 256 than of 32."""
    columns, x = x.shape[1], functional.pad(x, (0, -x.shape[1] % SUPER_BLOCK))

    def squared_error(length: int) -> torch.Tensor:
        blocks = x.unflatten(1, (-1, length))
        step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return ((blocks / step).round_() * step - blocks).square_().sum(0).flatten()

    return (squared_error(SUPER_BLOCK) - squared_error(32))[:columns].cpu()


def _normalized(importance: torch.Tensor) -> Any:
    return (importance / importance.max()).numpy()
