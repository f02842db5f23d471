"""One layer run on two streams: the original model's, and that of the model as quantized so far.

The difference between them is the drift that `gptq.py` corrects. The original stream goes through first, and
what each matrix sees is kept on disk. A quantized stream then advances one group of matrices at a time, so
each group sees the errors of all before it. Products that are already final are kept too, and finished
sublayers are skipped, so every matrix multiplies each stream only once, and attention runs only once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from apr.calibration.gptq import Damping, Hessian
from apr.calibration.norms import NormPlace
from apr.calibration.trace import Addition, LayerRun, NormedAddition, Trace
from apr.runner.layer import Observer, Stop
from apr.runner.matrices import Matrix
from apr.runner.products import Precision
from apr.runner.spill import Spilled
from apr.runner.streams import Batch, State, Stream

_LEAST_TOKENS_AT_ONCE = 512
_KEPT = torch.bfloat16  # for what only the statistics will read, where its noise averages out
_HEAVIEST_TOKEN = 2  # No token weighs more in a Hessian than this many median tokens.
_LARGEST_DRIFT = 2  # times the median token's
_GAIN_DAMPING = 0.1  # times the median of a norm's squared gains, some of which are 0

_ByBatch = dict[Matrix, dict[int, Spilled]]


class PairedInputs(NamedTuple):
    """Some tokens' inputs to a group of matrices, and what the original model had in their place."""

    inputs: torch.Tensor  # in the quantized stream
    # The original inputs or, for a matrix in the trace's `by_outputs`, the outputs that would bring the
    # quantized stream back to the original.
    target: torch.Tensor
    # What each token's squared error is divided by, up to a constant: by the norms after a residual writer,
    # and by an expert's routing weight.
    divisors: torch.Tensor | None = None


class _ExpertInputs(NamedTuple):
    """What an expert's matrix got from one batch of a quantized stream."""

    inputs: Spilled
    divisors: torch.Tensor | None = None
    residual_drift: Spilled | None = None  # what its outputs would have to make up for


class OriginalPass(LayerRun):
    """Runs the original stream through a layer. Any number of quantized streams can then be paired with it.

    It keeps what the groups with a `wanted` matrix need. `routers` repeat their original choices in the
    quantized streams, so that an expert's tokens pair up.
    """

    def __init__(
        self, trace: Trace, stream: Stream, wanted: Collection[Matrix], routers: Collection[Matrix]
    ) -> None:
        super().__init__(trace.layer, trace.norms)
        self.trace, self._stream, self._spill = trace, stream, trace.layer.spill
        self.seen: _ByBatch = defaultdict(dict)  # inputs or outputs, by each group's first matrix
        self.added_to: _ByBatch = defaultdict(dict)  # the residual stream, for a normed addition
        self.energies: dict[Matrix, dict[int, torch.Tensor]] = defaultdict(dict)
        # If the experts write to the residual stream, its values before them and its energy after them.
        self.around_experts: dict[int, tuple[Spilled, torch.Tensor]] = {}
        self.routes: _ByBatch = {router: {} for router in routers}
        self._leaders = {group[0] for stage in trace.stages_with(wanted) for group in stage}

    def run(self, watch: Observer | None = None) -> Stream:
        """Return the original stream after the layer."""
        batches = [self._keep(number, batch, watch) for number, batch in enumerate(self._stream.batches)]
        return Stream(self._stream.layer + 1, batches)

    def _keep(self, number: int, batch: Batch, watch: Observer | None) -> Batch:
        def keep(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            product = self.layer.product(x, matrix)
            if matrix in self.routes:
                self.routes[matrix][number] = self._spill.store(product)
            if matrix in self._leaders:
                match self.trace.additions.get(matrix):
                    case Addition(i, factor):
                        kept = product.add(self.residuals[i], alpha=1 / factor)
                    case NormedAddition(i):
                        kept = product.to(_KEPT)
                        self.added_to[matrix][number] = self._spill.store(self.residuals[i])
                    case _:
                        kept = (product if matrix in self.trace.by_outputs else x).to(_KEPT)
                self.seen[matrix][number] = self._spill.store(kept)
            return product

        state = self.run_batch(batch, keep, watch)
        for matrix, (i, _) in self.trace.additions.items():
            if matrix in self._leaders:
                self.energies[matrix][number] = self.residuals[i + 1].norm(dim=-1).square()
        if (addition := self.trace.experts.addition) and self._leaders.intersection(
            self.trace.experts.writers
        ):
            before, after = self.residuals[addition.i : addition.i + 2]
            self.around_experts[number] = self._spill.store(before), after.norm(dim=-1).square()
        return batch.with_state(state, self._spill)


class QuantizedPass(LayerRun):
    """Runs a quantized stream through a layer. Measure and round each group in turn, then call `finish`."""

    def __init__(self, original: OriginalPass, stream: Stream) -> None:
        super().__init__(original.layer, original.norms)
        self._original, self._trace = original, original.trace
        self._stream, self._spill = stream, original.layer.spill
        self._products: _ByBatch = defaultdict(dict, {key: {**kept} for key, kept in original.routes.items()})
        self._last_inputs: _ByBatch = defaultdict(dict)  # of each finished sublayer's last matrix
        self._waiting: dict[Matrix, dict[int, _ExpertInputs]] = {}  # of the current stage's experts

    def hessian(self, leader: Matrix, damping: Damping) -> Hessian:
        """Return the Hessian and the drift of the group that starts with this matrix."""
        of_outputs = leader in self._trace.by_outputs
        hessian = Hessian(leader.inputs, leader.view.device, damping, of_outputs=of_outputs)
        for x, target, divisors in self.samples(leader):
            if self.norms.place is NormPlace.AFTER_SUM:
                target = _with_capped_drift(target, self.layer.product(x, leader) if of_outputs else x)
            if divisors is not None:
                relative = (divisors.median() / divisors).nan_to_num(1)
                scale = relative.clamp(max=_HEAVIEST_TOKEN).sqrt()[:, None]
                x, target = x * scale, target.mul_(scale)
            if hessian.of_outputs:  # The drift is a small difference of these sums, so they must be precise.
                hessian.add(x, target, self.layer.precision)
            else:  # The noise averages out over the tokens, and is far below the damping.
                hessian.add(x, target.sub_(x), Precision.COARSE)
        return hessian

    def samples(self, leader: Matrix) -> Iterator[PairedInputs]:
        """Yield a group's inputs. All earlier stages must be final."""
        stage = self._trace.leaders_beside(leader)
        if leader.expert is None:
            return self._dense_samples(leader) if stage else iter(())
        if stage and leader not in self._waiting:
            self._waiting = self._expert_inputs(stage)
        inputs = self._waiting.pop(leader, {})
        return _merged(self._expert_sample(leader, number, each) for number, each in inputs.items())

    def finish(self) -> Stream:
        """Return the quantized stream after the layer."""
        batches = [
            batch.with_state(self._replay(number, partial(self._product, number)), self._spill)
            for number, batch in enumerate(self._stream.batches)
        ]
        return Stream(self._stream.layer + 1, batches)

    def _dense_samples(self, leader: Matrix) -> Iterator[PairedInputs]:
        """Run each batch as far as a group's first matrix, and yield that matrix's inputs."""
        seen: list[torch.Tensor] = []
        ended = self._trace.sublayers.get(leader)

        def stop_at_leader(number: int, matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            if matrix is leader:
                seen.append(x)
                raise Stop
            return self._product(number, matrix, x, keep=not (ended and matrix in ended.matrices))

        for number in range(len(self._stream.batches)):
            with suppress(Stop):
                self._replay(number, partial(stop_at_leader, number))
            if not seen:
                continue
            sample = self._paired(leader, number, seen.pop())
            if ended:
                self._last_inputs[leader][number] = self._spill.store(sample.inputs)
            yield self._with_residual(sample, leader, number) if leader in self._trace.additions else sample

    def _with_residual(self, sample: PairedInputs, writer: Matrix, number: int) -> PairedInputs:
        """Make a residual writer's target cancel the drift of the stream that it adds to."""
        x, target, _ = sample
        divisors = self._original.energies[writer][number]
        match self._trace.additions[writer]:
            case Addition(i, factor):
                target.sub_(self.residuals[i], alpha=1 / factor)
            case NormedAddition(i, gains):
                drift = self._original.added_to[writer][number].load() - self.residuals[i]
                mean_squares = target.square().mean(1)
                target += _before_norm(drift, gains) * mean_squares.sqrt()[:, None]
                divisors = divisors * mean_squares
        return PairedInputs(x, target, divisors)

    def _expert_inputs(self, leaders: list[Matrix]) -> dict[Matrix, dict[int, _ExpertInputs]]:
        """Collect each expert's inputs. The layer must run to its end, so unfinished matrices give zeros."""
        inputs: dict[Matrix, dict[int, _ExpertInputs]] = {leader: {} for leader in leaders}
        final = self._trace.before(leaders[0])

        def keep(number: int, matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            if matrix in inputs:
                inputs[matrix][number] = _ExpertInputs(self._spill.store(x.to(_KEPT)))
            if matrix in final or matrix in self._original.routes:
                return self._product(number, matrix, x, keep=True)
            return x.new_zeros(len(x), matrix.outputs)

        for number in range(len(self._stream.batches)):
            self._replay(number, partial(keep, number))
            if leaders[0] in self._trace.experts.matrices:
                reached = [leader for leader in leaders if number in inputs[leader]]
                for leader, routed in zip(reached, self._routed(reached, number), strict=True):
                    inputs[leader][number] = _ExpertInputs(inputs[leader][number].inputs, *routed)
        return inputs

    def _routed(self, leaders: list[Matrix], number: int) -> Iterator[tuple[torch.Tensor, Spilled | None]]:
        """Yield each expert's divisors and residual drift, for the batch that has just run."""
        routing, (_, addition, writers) = self.routing, self._trace.experts
        assert routing
        drift, energies = None, torch.ones_like(routing.weights[:, 0])
        if addition and any(leader in writers for leader in leaders):
            before, energies = self._original.around_experts[number]
            # If each of a token's experts adds this, their weighted sum cancels the drift.
            gain = addition.factor * routing.weights.sum(1, keepdim=True)
            drift = ((before.load() - self.residuals[addition.i]) / gain).nan_to_num(0, 0, 0).to(_KEPT)
        for leader in leaders:
            tokens, weights = routing.share_of(leader.expert or 0)
            yield (
                energies[tokens] / weights.square(),
                None if drift is None else self._spill.store(drift[tokens]),
            )

    def _expert_sample(self, leader: Matrix, number: int, kept: _ExpertInputs) -> PairedInputs:
        x, target, _ = self._paired(leader, number, kept.inputs.load().float())
        if kept.residual_drift:
            target += kept.residual_drift.load()
        return PairedInputs(x, target, kept.divisors)

    def _replay(self, number: int, observe: Observer) -> State:
        """Run a batch, and skip each sublayer up to its last matrix if that one's inputs are known."""
        with ExitStack() as restore:
            for last, inputs in self._last_inputs.items():
                if number in inputs:
                    sublayer = self._trace.sublayers[last]
                    stand_ins = {
                        sublayer.module: partial(self._sublayer_result, last, number),
                        sublayer.norm: _unchanged,
                    }
                    for module in filter(None, stand_ins):
                        module.forward = stand_ins[module]
                        restore.callback(delattr, module, "forward")
            return self.run_batch(self._stream.batches[number], observe)

    def _sublayer_result(self, last: Matrix, number: int, /, *_args: object, **_kwargs: object) -> Any:
        *_, bias, padding = self._trace.sublayers[last]
        if kept := self._products[last].get(number):
            output = kept.load() if bias is None else kept.load().add_(bias)
        else:
            output = functional.linear(self._last_inputs[last][number].load(), last.weight, bias)
        output = output.view(*self._stream.batches[number].tokens.shape, -1)
        return output if padding is None else (output, *[None] * padding)

    def _paired(self, leader: Matrix, number: int, x: torch.Tensor) -> PairedInputs:
        """Pair inputs with the original stream's. Tokens that it routed elsewhere get no drift."""
        kept = self._original.seen[leader].get(number)
        if kept is None or len(target := kept.load().float()) != len(x):
            target = self.layer.product(x, leader) if leader in self._trace.by_outputs else x.clone()
        return PairedInputs(x, target)

    def _product(self, number: int, matrix: Matrix, x: torch.Tensor, *, keep: bool = False) -> torch.Tensor:
        if kept := self._products[matrix].get(number):
            return kept.load()
        product = self.layer.product(x, matrix)
        if keep:
            self._products[matrix][number] = self._spill.store(product)
        return product


def _with_capped_drift(target: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """Move the target towards what was found, for each token that has drifted far more than most.

    In a post-norm model, a small error can give a token massive activations or take them away. Least squares
    would answer that rare drift by spoiling every token that has them.
    """
    drift = target - found
    sizes = drift.norm(dim=1, keepdim=True)
    return found + drift * (_LARGEST_DRIFT * sizes.median() / sizes).nan_to_num(1).clamp(max=1)


def _before_norm(change: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Return what to add to a norm's input, in units of its rms, for about this change in its output.

    A norm's output has a fixed size, so a step that is larger than the input itself would only crowd it out.
    """
    squares = gains.square()
    step = change * (gains / (squares + _GAIN_DAMPING * squares.median())).nan_to_num(0)
    return step / step.square().mean(1, keepdim=True).sqrt().clamp(min=1)


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def _merged(samples: Iterable[PairedInputs]) -> Iterator[PairedInputs]:
    """Join small samples, since each costs a pass over the Hessian."""
    waiting: list[PairedInputs] = []

    def joined() -> PairedInputs:
        inputs, targets, divisors = zip(*waiting, strict=True)
        waiting.clear()
        return PairedInputs(
            torch.cat(inputs), torch.cat(targets), None if divisors[0] is None else torch.cat(divisors)
        )

    for sample in samples:
        waiting.append(sample)
        if sum(len(each.inputs) for each in waiting) >= _LEAST_TOKENS_AT_ONCE:
            yield joined()
    if waiting:
        yield joined()
