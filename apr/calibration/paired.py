"""One layer run on two streams: the original model's, and that of the model as quantized so far.

The original stream goes through first, and each matrix's inputs are kept on disk. The quantized stream then
advances one group of matrices at a time, so each group sees the errors of all before it. Products that are
already final are kept too, so every matrix multiplies each stream only once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch

from apr.calibration.layer import Layer, Matrix, Observer, Stop
from apr.calibration.products import linear
from apr.calibration.spill import Spill, Spilled
from apr.calibration.streams import Batch, Stream

_LEAST_TOKENS_AT_ONCE = 512
_LARGEST_MISFIT = 1e-2


class Sample(NamedTuple):
    """Some tokens' inputs to a group of matrices. The rest is for one that adds to the residual stream."""

    original: torch.Tensor
    quantized: torch.Tensor
    residual_drift: torch.Tensor | None = None  # the difference of the streams, in the units of its outputs
    residual_energy: torch.Tensor | None = None  # each token's squared norm, after the sum


class _Addition(NamedTuple):
    """The residual stream is seen at each norm. The one after `before` has factor * product added."""

    before: int
    factor: float


class PairedLayer:
    """Call `run_original`, change the weights of each of the `groups` in place, and call `run_quantized`.

    `routers` repeat their original choices in the quantized stream, so that an expert's tokens pair up.
    """

    def __init__(self, layer: Layer, routers: Collection[Matrix]) -> None:
        self._layer = layer
        self._routers = routers
        self._spill = Spill()
        self._residuals: list[torch.Tensor] = []  # of the latest batch
        self._stages: list[list[list[Matrix]]] = []
        self._additions: dict[Matrix, _Addition] = {}
        # By matrix, and then by the number of the batch.
        self._inputs: dict[Matrix, dict[int, Spilled]] = defaultdict(dict)
        self._products: dict[Matrix, dict[int, Spilled]] = defaultdict(dict)
        self._sums: dict[Matrix, dict[int, tuple[Spilled, torch.Tensor]]] = defaultdict(dict)

    def run_original(self, stream: Stream, wanted: Collection[Matrix]) -> Stream:
        """The original stream after the layer. `groups` will have those with a `wanted` matrix."""
        if wanted:
            self._trace(stream.batches[0], wanted)
        leaders = {group[0] for stage in self._stages for group in stage}
        spill, batches = Spill(), []
        for number, batch in enumerate(stream.batches):

            def keep(matrix: Matrix, x: torch.Tensor, number: int = number) -> torch.Tensor | None:
                if matrix in leaders:
                    self._inputs[matrix][number] = self._spill.store(x)
                return self._product(matrix, number, x, keep=True) if matrix in self._routers else None

            batches.append(self._run(batch, keep, spill))
            for matrix, (index, _) in self._additions.items():
                before, after = self._residuals[index : index + 2]
                self._sums[matrix][number] = self._spill.store(before), after.square().sum(-1)
        return Stream(stream.layer + 1, batches)

    def groups(self, stream: Stream) -> Iterator[tuple[list[Matrix], Iterator[Sample]]]:
        """Matrices that share their inputs, with samples of those. Each expert is a group of its own."""
        for position, stage in enumerate(self._stages):
            if len(stage) == 1:
                yield stage[0], self._dense_samples(stream, stage[0][0])
                continue
            later = {matrix for each in self._stages[position:] for group in each for matrix in group}
            inputs = self._expert_inputs(stream, [group[0] for group in stage], later)
            for group in stage:
                originals = self._inputs[group[0]]
                pairs = ((originals.get(number), x) for number, x in inputs[group[0]].items())
                yield group, _merged(_paired(original, x.load()) for original, x in pairs)

    def run_quantized(self, stream: Stream) -> Stream:
        spill, batches = Spill(), []
        for number, batch in enumerate(stream.batches):

            def multiply(matrix: Matrix, x: torch.Tensor, number: int = number) -> torch.Tensor:
                return self._product(matrix, number, x, keep=False)

            batches.append(self._run(batch, multiply, spill))
        return Stream(stream.layer + 1, batches)

    def _dense_samples(self, stream: Stream, leader: Matrix) -> Iterator[Sample]:
        seen: list[torch.Tensor] = []
        for number, batch in enumerate(stream.batches):

            def stop_at_leader(matrix: Matrix, x: torch.Tensor, number: int = number) -> torch.Tensor:
                if matrix is leader:
                    seen.append(x)
                    raise Stop
                return self._product(matrix, number, x, keep=True)

            with suppress(Stop):
                self._run(batch, stop_at_leader)
            if not seen:
                continue
            sample = _paired(self._inputs[leader].get(number), seen.pop())
            if addition := self._additions.get(leader):
                before, energy = self._sums[leader][number]
                drift = (before.load() - self._residuals[addition.before]) / addition.factor
                sample = sample._replace(residual_drift=drift, residual_energy=energy)
            yield sample

    def _expert_inputs(
        self, stream: Stream, leaders: list[Matrix], unfinished: Collection[Matrix]
    ) -> dict[Matrix, dict[int, Spilled]]:
        """Experts take turns, so the layer runs to its end, with zeros for the products that can wait."""
        inputs: dict[Matrix, dict[int, Spilled]] = {leader: {} for leader in leaders}
        for number, batch in enumerate(stream.batches):

            def keep(matrix: Matrix, x: torch.Tensor, number: int = number) -> torch.Tensor:
                if matrix in inputs:
                    inputs[matrix][number] = self._spill.store(x)
                if matrix in unfinished and matrix not in self._routers:
                    return x.new_zeros(len(x), len(matrix.weight))
                return self._product(matrix, number, x, keep=matrix in self._inputs)

            self._run(batch, keep)
        return inputs

    def _product(self, matrix: Matrix, number: int, x: torch.Tensor, *, keep: bool) -> torch.Tensor:
        if kept := self._products[matrix].get(number):
            return kept.load()
        product = linear(x, matrix.weight)
        if keep:
            self._products[matrix][number] = self._spill.store(product)
        return product

    def _run(self, batch: Batch, observe: Observer, spill: Spill | None = None) -> Batch:
        """`observe` gets only the first use of each matrix. With a `spill`, returns the next state."""
        state, used = batch.state(), set()
        shape, self._residuals = state[0].shape, []

        def at_first_use(matrix: Matrix, x: torch.Tensor) -> object:
            is_first = matrix not in used
            used.add(matrix)
            return observe(matrix, x) if is_first else None

        def note_residual(_: object, inputs: tuple[torch.Tensor, ...]) -> None:
            if inputs and inputs[0].shape == shape:
                self._residuals.append(inputs[0].reshape(-1, shape[-1]))

        with torch.no_grad(), ExitStack() as hooks:
            for module in self._layer.module.children():
                if "Norm" in type(module).__name__:
                    hooks.enter_context(module.register_forward_pre_hook(note_residual))
            state = self._layer.forward(batch, state, at_first_use)
        note_residual(None, (state[0],))
        return batch.with_state(state, spill) if spill else batch

    def _trace(self, batch: Batch, wanted: Collection[Matrix]) -> None:
        """Find the order of the matrices, which share their inputs, and which add to the residual stream."""
        calls: list[tuple[Matrix, torch.Tensor, torch.Tensor, int]] = []

        def note(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            calls.append((matrix, x, linear(x, matrix.weight), len(self._residuals) - 1))
            return calls[-1][2].clone()

        self._run(batch, note)
        stages: list[tuple[torch.Tensor, list[str]]] = []
        for matrix, x, product, index in calls:
            if not any(matrix.name in names for _, names in stages):
                shared = [names for inputs, names in stages if matrix.expert is None and inputs.is_set_to(x)]
                shared[0].append(matrix.name) if shared else stages.append((x, [matrix.name]))
            if matrix in wanted and matrix.expert is None and 0 <= index < len(self._residuals) - 1:
                before, after = self._residuals[index : index + 2]
                if factor := _factor_between(product, after - before):
                    self._additions[matrix] = _Addition(index, factor)

        for _, names in stages:
            by_expert = defaultdict(list)
            for name in names:
                for matrix in self._layer.matrices:
                    if matrix.name == name:
                        by_expert[matrix.expert].append(matrix)
            if groups := [group for group in by_expert.values() if any(each in wanted for each in group)]:
                self._stages.append(groups)
        alone = {group[0] for stage in self._stages for group in stage if len(group) == 1}
        self._additions = {matrix: found for matrix, found in self._additions.items() if matrix in alone}


def _factor_between(product: torch.Tensor, change: torch.Tensor) -> float | None:
    """The factor for which change = factor * product + some bias, if there is one."""
    if product.shape != change.shape:
        return None
    product, change = product - product.mean(0), change - change.mean(0)
    factor = (product * change).sum() / product.square().sum()
    return float(factor) if (change - factor * product).norm() < _LARGEST_MISFIT * change.norm() else None


def _paired(original: Spilled | None, quantized: torch.Tensor) -> Sample:
    """Tokens that a router sent elsewhere in the original stream count as having no drift."""
    loaded = original.load() if original else quantized
    return Sample(loaded if loaded.shape == quantized.shape else quantized, quantized)


def _merged(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Fewer and larger samples, since each costs a pass over the Hessian."""
    waiting: list[Sample] = []

    def joined() -> Sample:
        originals, quantized, *_ = zip(*waiting, strict=True)
        waiting.clear()
        return Sample(torch.cat(originals), torch.cat(quantized))

    for sample in samples:
        waiting.append(sample)
        if sum(len(each.original) for each in waiting) >= _LEAST_TOKENS_AT_ONCE:
            yield joined()
    if waiting:
        yield joined()
