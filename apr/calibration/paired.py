"""One layer run on two streams: the original model's, and that of the model as quantized so far.

The difference between them is the drift that `gptq.py` corrects. The original stream goes through first, and
what each matrix sees is kept on disk. A quantized stream then advances one group of matrices at a time, so
each group sees the errors of all before it. Products that are already final are kept too, and finished
sublayers are skipped, so every matrix multiplies each stream only once, and attention runs only once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from apr.calibration.gptq import Hessian
from apr.calibration.layer_run import LayerRun
from apr.calibration.norms import NormPlace
from apr.calibration.original import KEPT, ByBatch, OriginalPass
from apr.calibration.routing import Routing
from apr.calibration.trace import Addition, NormedAddition
from apr.runner.layer import Observer, Stop
from apr.runner.matrices import Matrix
from apr.runner.products import Precision
from apr.runner.spill import Spilled
from apr.runner.streams import State, Stream

_LEAST_TOKENS_AT_ONCE = 512
_HEAVIEST_TOKEN = 2  # No token weighs more in a Hessian than this many median tokens.
_LARGEST_DRIFT = 2  # times the median token's
_GAIN_DAMPING = 0.1  # times the median of a norm's squared gains, some of which are 0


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


class QuantizedPass(LayerRun):
    """Runs a quantized stream through a layer. Measure and round each group in turn, then call `finish`."""

    def __init__(self, original: OriginalPass, stream: Stream) -> None:
        super().__init__(original.layer, original.norms)
        self._original, self._trace = original, original.trace
        self._stream, self._spill = stream, original.layer.spill
        self._products: ByBatch = defaultdict(dict, {key: {**kept} for key, kept in original.routes.items()})
        self._last_inputs: ByBatch = defaultdict(dict)  # of each finished sublayer's last matrix
        self._waiting: dict[Matrix, dict[int, _ExpertInputs]] = {}  # of the current stage's experts

    def hessian(self, leader: Matrix) -> Hessian:
        """Return the Hessian and the drift of the group that starts with this matrix."""
        of_outputs = leader in self._trace.by_outputs
        hessian = Hessian(leader.inputs, leader.view.device, of_outputs=of_outputs)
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
        addition = self._trace.additions[writer]
        divisors = self._original.energy_after[addition.i, number]
        match addition:
            case Addition(i, factor):
                target.sub_(self.residuals[i], alpha=1 / factor)
            case NormedAddition(i, gains):
                drift = self._original.before[i, number].load() - self.residuals[i]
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
                inputs[matrix][number] = _ExpertInputs(self._spill.store(x.to(KEPT)))
            if matrix in final or matrix in self._original.routes:
                return self._product(number, matrix, x, keep=True)
            return x.new_zeros(len(x), matrix.outputs)

        for number in range(len(self._stream.batches)):
            self._replay(number, partial(keep, number))
            if self.routing and leaders[0] in self._trace.routed:
                energies, drift = self._around_experts(leaders[0], self.routing, number)
                for leader in (each for each in leaders if number in inputs[each]):
                    tokens, weights = self.routing.share_of(leader)
                    inputs[leader][number] = inputs[leader][number]._replace(
                        divisors=energies[tokens] / weights.square(),
                        residual_drift=None if drift is None else self._spill.store(drift[tokens]),
                    )
        return inputs

    def _around_experts(
        self, expert: Matrix, routing: Routing, number: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the residual's energy for each token of the batch that has just run, and its drift.

        If each of a token's experts adds that drift, their weighted sum cancels the stream's. A matrix that
        does not write to the stream gets equal energies and no drift.
        """
        if not isinstance(addition := self._trace.additions.get(expert), Addition):
            return torch.ones_like(routing.weights[:, 0]), None
        i, factor = addition
        drift = self._original.before[i, number].load() - self.residuals[i]
        drift /= factor * routing.weights.sum(1, keepdim=True)
        return self._original.energy_after[i, number], drift.nan_to_num(0, 0, 0).to(KEPT)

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
