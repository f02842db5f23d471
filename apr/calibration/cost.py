"""The time, memory and temporary disk that a calibration takes, counted from the shapes of its matrices."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from apr.calibration.model import CalibrationModel
from apr.calibration.sensitivity import measured_sequences
from apr.calibration.share import sampled_sequences
from apr.constants import MIB
from apr.runner.generating import packed_size
from apr.runner.matrices import Matrix, RowGroup, SpilledMatrix
from apr.runner.model import BATCH_TOKENS
from apr.runner.step_cache import cache_size
from apr.tensors.steps import Activity

_FLOAT = 4
_LIBRARIES = 150 * MIB  # the code and buffers that torch touches once it computes
_READING = 0.05  # the time to read a byte from memory, over that to move a value through the spill
_DRAWING = 0.2  # the time to draw a token from logits, over that of a softmax with its page faults
_TOP_K_SETTINGS = ("num_experts_per_tok", "top_k_experts", "moe_topk")


class Rates(NamedTuple):
    """The seconds that each kind of work takes. The defaults are typical, and serve only to weigh them."""

    product: float = 6e-12  # for each multiplication
    coarse: float = 3.5e-12  # the same, in a coarse product
    factoring: float = 2e-11  # the same, in a Cholesky factorization or its solution
    moving: float = 1e-9  # for each value that goes to the spill and comes back
    between: float = 3e-8  # for each token and unit of width in a layer, apart from its products
    rounding: float = 2e-8  # for each weight, of the mix of types
    softmax: float = 1e-8  # for each logit, most of it in page faults
    call: float = 2e-4  # for torch's overhead around one group of matrices


class _Group(NamedTuple):
    """Matrices that share their inputs."""

    inputs: int
    outputs: int
    used: float  # the share of the tokens that reach it
    is_last: bool  # whether it ends its sublayer or expert
    is_spilled: bool
    by_outputs: bool = False  # whether its drift is measured in its outputs


class Cost:
    """The cost of making `files` files from a model, after `measuring` it for a target size or not."""

    def __init__(self, model: CalibrationModel, files: int, *, measuring: bool) -> None:
        self._model, self._files = model, files
        runner = model.runner
        count, self._length = model.text.shape
        self._vocabulary, self._width = 0 if runner.pooling else runner.vocabulary_size, runner.width
        self._layers = [list(self._groups(matrices)) for matrices in runner.outlines]
        self._tokens: int = count * self._length
        measured = measured_sequences(count, model.effort) if measuring else ()
        sample = sampled_sequences(count, tied=model.output.stored_name == model.embedding.stored_name)
        self._measured: int = len(measured) * self._length
        self._prepared: int = len({*measured, *sample}) * self._length

    @property
    def memory(self) -> int:
        """The most bytes that the job adds to a process that has opened the model."""
        logits = _FLOAT * self._length * self._vocabulary * (2 if self._measured else 0)
        model, sampler = self._model, self._model.text.sampler
        calibrating = model.runner.layer_memory + model.statistics_memory
        return _LIBRARIES + max(logits, calibrating, sampler.memory if sampler else 0)

    @property
    def spilled(self) -> int:
        """The most bytes that wait in the temporary folder. Most inputs take half, as bfloat16."""

        def values(group: _Group) -> float:
            inputs, outputs, used, is_last, is_spilled, by_outputs = group
            if used == 1:
                return self._tokens * (inputs + 1.5 * outputs if is_last else inputs / 2)
            # Both streams' inputs are kept. Then the first matrix's products take the place of its inputs.
            kept = inputs if is_last else inputs / 2 + max(inputs / 2, outputs)
            if by_outputs:  # The original outputs and the residual's drift replace the original inputs.
                kept += outputs - inputs / 2
            return self._tokens * used * kept + 2 * inputs * outputs * is_spilled

        streams = self._width * ((3 + self._files) * self._tokens + self._prepared)
        calibrating = streams + max(sum(map(values, layer)) for layer in self._layers)
        measuring, sampler = self._width * self._measured * (len(self._layers) + 3), self._model.text.sampler
        most = max(int(_FLOAT * max(calibrating, measuring)), sampler.spilled if sampler else 0)
        return max(0, most - self._model.local_device.room)

    def seconds(self, rates: Rates, evaluated_tokens: int = 0) -> dict[Activity, float]:
        """Return the time of each activity. Evaluating runs every file and the original."""
        groups = [group for layer in self._layers for group in layer]
        weights = sum(group.inputs * group.outputs for group in groups)
        output = self._vocabulary * self._width
        running = sum(group.used * group.inputs * group.outputs for group in groups) * rates.product
        running += len(self._layers) * self._width * rates.between
        # Each batch reads every expert again, and rounds it for its few tokens.
        spilled = sum(group.inputs * group.outputs for group in groups if group.is_spilled)
        running += 2 * spilled * rates.moving / BATCH_TOKENS
        statistics = sum(self._statistics_seconds(group, rates) for group in groups)
        # Collecting the experts' inputs runs their layer twice more, without most of its products.
        with_experts = sum(any(group.used < 1 for group in layer) for layer in self._layers)
        statistics += 2 * with_experts * self._width * rates.between
        factoring = sum(self._factoring_seconds(group, rates) for group in groups)
        rounding = weights * rates.rounding + output * (rates.rounding + self._width * rates.product)
        loading, logits = weights * rates.moving, output * rates.product + self._vocabulary * rates.softmax
        # Going back through a layer runs it again, and torch's gradient of attention is slow.
        measuring = self._measured * (4 * running + 2 * statistics + logits) + 2 * loading + factoring
        each_file = self._tokens * (running + statistics) + factoring + rounding
        return {
            Activity.SAMPLING: self._sampling_seconds(groups, rates),
            Activity.PREPARING: self._prepared * running + loading,
            Activity.MEASURING: measuring if self._measured else 0,
            Activity.CALIBRATING: self._tokens * running + self._files * each_file + 2 * loading,
            Activity.EVALUATING: evaluated_tokens * (1 + self._files) * (running + logits),
        }

    def _sampling_seconds(self, groups: Sequence[_Group], rates: Rates) -> float:
        """Each step reads all the matrices, and on average half of a full cache for each row."""
        if (sampler := self._model.text.sampler) is None:
            return 0
        runner, rows = self._model.runner, sum(len(batch.prompts) for batch in sampler.batches)
        used = self._vocabulary * self._width + sum(g.used * g.inputs * g.outputs for g in groups)
        each_row = used * rates.coarse + self._vocabulary * rates.softmax * _DRAWING
        each_row += cache_size(runner, sampler.length) / 2 * rates.moving * _READING
        each_step = packed_size(runner) * rates.moving * _READING + len(groups) * rates.call
        return sampler.length * (rows * each_row + len(sampler.batches) * each_step)

    def _statistics_seconds(self, group: _Group, rates: Rates) -> float:
        """Return the time of one token's part in a group's Hessian and drift."""
        if group.by_outputs:
            products = group.inputs * (group.inputs / 2 + group.outputs) * rates.product
        else:
            products = 1.5 * group.inputs**2 * rates.coarse
        return group.used * (products + 2 * (group.inputs + group.outputs) * rates.moving)

    def _factoring_seconds(self, group: _Group, rates: Rates) -> float:
        """Return the time of a group's factors, and of the products that correct and update its weights."""
        drifts = group.outputs if group.by_outputs else group.inputs
        solving = (group.inputs / 3 + drifts) * rates.factoring + 10 * rates.moving
        return group.inputs**2 * (solving + 1.5 * group.outputs * rates.product)

    def _groups(self, matrices: Sequence[Matrix]) -> Iterator[_Group]:
        """Guess the groups: one matrix of a sublayer or expert gives its result; the rest share inputs."""
        config = self._model.runner.model.config.get_text_config()
        top_k = next(filter(None, (getattr(config, name, None) for name in _TOP_K_SETTINGS)), 1)
        experts = Counter(matrix.name for matrix in matrices)
        sublayers: Mapping[tuple[str, int | None], list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            sublayers[matrix.name.removesuffix(".weight").rpartition(".")[0], matrix.expert].append(matrix)
        has_shared_expert = any("shared" in matrix.name for matrix in matrices)
        for own in sublayers.values():
            is_routed = own[0].expert is not None and not isinstance(own[0], RowGroup)
            used = min(1, top_k / experts[own[0].name]) if is_routed else 1
            is_spilled = isinstance(own[0], SpilledMatrix)
            writers = [matrix for matrix in own if matrix.outputs == self._width and len(own) > 1]
            last = max(reversed(writers), key=lambda matrix: matrix.inputs != self._width, default=None)
            if last:
                by_outputs = not (is_routed and has_shared_expert)
                yield _Group(last.inputs, last.outputs, used, True, is_spilled, by_outputs)
            outputs: Counter[int] = Counter()
            for matrix in own:
                outputs[matrix.inputs] += 0 if matrix is last else matrix.outputs
            yield from (
                _Group(inputs, total, used, False, is_spilled) for inputs, total in (+outputs).items()
            )
