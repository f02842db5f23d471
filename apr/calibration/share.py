"""One process's share of a calibration: some of the sequences, in the original stream and in each file's.

`encoder.py` calls these methods in turn, on the one share in its own process or on those of a cluster.
Each leaves the state that the later ones need:

    start
    for each layer: open_layer, run_original
        for each file: begin_file
            for each group: hessian, round_group, put
            finish_file
        close_layer
    for each file: last_hessian, begin_output, round_output
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from apr.calibration.gptq import GptqBlock, Hessian, drift_correction, gptq, gptq_blocks
from apr.calibration.imatrix import Collector
from apr.calibration.model import CalibrationModel
from apr.calibration.original import OriginalPass
from apr.calibration.paired import QuantizedPass
from apr.calibration.placement import MatrixPart, read_rows
from apr.calibration.trace import Trace
from apr.dtypes import DType
from apr.errors import located
from apr.formats.imatrix import Measured
from apr.planning.trials import ALMOST_EXACT
from apr.runner.blocks import decode, encode
from apr.runner.matrices import Matrix
from apr.runner.products import Precision, linear
from apr.runner.spill import bytes_of
from apr.runner.streams import Stream
from apr.tensors.data import Data
from apr.tensors.roles import Role
from apr.tensors.source import Tensor

_TIED_SAMPLE = 4  # A tied embedding is measured on every fourth sequence.
_PROBE_TOKENS = 32  # The trace runs the same few tokens in every share, so that all find the same groups.
# From this many bits a weight on, the noise of rough products would count beside the rounding.
_FINE_BITS = 5.5

Types = Mapping[str, DType]  # of the stored tensors that one file rounds
GroupNumbers = tuple[int, ...]  # the places of a group's matrices among the layer's


class Blocks(NamedTuple):
    """Consecutive rounded rows of a stored tensor."""

    name: str
    first: int
    rows: torch.Tensor  # of bytes


class Share:
    """Holds the streams of a model's sequences. `files` has the types of each file that is being made."""

    def __init__(self, model: CalibrationModel, files: Sequence[Types], imatrix: bool) -> None:
        self._model, self._files = model, files
        self._runner, self._tokens = model.runner, model.sequences.tokens
        self._collector = Collector(model.runner) if imatrix else None
        self._precisions = [precision_for(types, model.stored) for types in files]
        self._layer_context = ExitStack()

    def sample_hessian(self, tied: bool) -> Hessian:
        """Run a sample through the whole model, and return the Hessian of the output layer's inputs."""
        numbers = sampled_sequences(len(self._tokens), tied=tied)
        states = self._model.last_states(numbers)
        return self._output_hessian(states) if tied else Hessian(0)

    def start(self, embeddings: Sequence[Mapping[str, Tensor]]) -> None:
        """Embed the tokens for each file, with its own tables if they are rounded."""
        self._original_stream = self._runner.start(self._tokens)
        probe = np.arange(min(_PROBE_TOKENS, self._tokens.shape[1]))[None] % self._runner.vocabulary_size
        (self._probe,) = self._runner.start(probe).batches
        self._streams = [
            self._runner.start_with(tables, self._tokens) if tables else self._original_stream
            for tables in embeddings
        ]

    def open_layer(self) -> list[str]:
        """Load the next layer, and return the stored tensors that consist of its matrices."""
        self._layer = self._layer_context.enter_context(self._runner.layer(self._original_stream.layer))
        names = dict.fromkeys(name for types in self._files for name in types)
        self._parts = self._model.placement.parts(list(names), self._layer.matrices)
        return list(self._parts)

    def run_original(self, wanted: Iterable[str]) -> None:
        """Run the original stream through the layer, and keep what rounding the `wanted` tensors needs."""
        model, layer = self._model, self._layer
        matrices = {part.matrix for name in wanted for part in self._parts[name]}
        trace = Trace(layer, self._probe, model.residual_stream)
        self._probe, layer.precision = trace.probe, Precision.FINE
        self._original = OriginalPass(trace, self._original_stream, matrices, model.routers(layer))
        with ExitStack() as stack:
            watch = stack.enter_context(self._collector.watching(layer)) if self._collector else None
            self._original_stream = self._original.run(watch)

    def begin_file(self, file: int) -> list[list[GroupNumbers]]:
        """Turn to one file's stream, and return the stages of the groups that it has to round."""
        if file:
            self._layer.restore()
        self._file, self._types, self._layer.precision = file, self._files[file], self._precisions[file]
        self._quantized = QuantizedPass(self._original, self._streams[file])
        self._wanted: dict[Matrix, list[tuple[str, MatrixPart]]] = defaultdict(list)
        for name in self._parts.keys() & self._types.keys():
            for part in self._parts[name]:
                self._wanted[part.matrix].append((name, part))
        stages = self._original.trace.stages_with(self._wanted)
        used = {matrix for stage in stages for group in stage for matrix in group}
        numbers = {matrix: number for number, matrix in enumerate(self._layer.matrices)}
        stages.append([[matrix] for matrix in numbers if matrix in self._wanted and matrix not in used])
        return [[tuple(numbers[matrix] for matrix in group) for group in stage] for stage in stages]

    def hessian(self, group: GroupNumbers) -> Hessian:
        return self._quantized.hessian(self._layer.matrices[group[0]])

    def round_group(self, group: GroupNumbers, hessian: Hessian, portion: int, portions: int) -> list[Blocks]:
        """Correct a portion of each matrix's rows for the drift, and round them."""
        matrices = [self._layer.matrices[number] for number in group]
        hessian = hessian.to(self._runner.device)
        if hessian.of_outputs:
            hessian.subtract_outputs(matrices[0].weight)
        correction, found = drift_correction(hessian), []
        factored: dict[tuple[int, bytes], list[GptqBlock]] = {}  # Q, K and V share one factorization.
        for matrix in matrices:
            weight = matrix.weight
            for name, whole in self._wanted[matrix]:
                if (part := whole.portion(portion, portions)) is None:
                    continue
                dtype, threads = self._types[name], self._model.job.threads
                with located(f"tensor {name!r}"):
                    if dtype.general or (rows := self._exact_blocks(name, part)) is None:
                        length = math.gcd(len(part.inputs), 32) if part.transposed else dtype.block_length
                        if (key := (length, part.inputs.numpy().tobytes())) not in factored:
                            factored[key] = gptq_blocks(hessian, part.inputs, length)
                        W = _corrected(weight, part, correction, of_outputs=hessian.of_outputs)
                        rows = gptq(W, factored[key], dtype, threads, transposed=part.transposed)
                found.append(Blocks(name, part.rows.start, rows))
        return found

    def _exact_blocks(self, name: str, part: MatrixPart) -> torch.Tensor | None:
        """Return the blocks of weights that were trained to fit their type, which a correction spoils."""
        dtype, values = self._types[name], read_rows(self._model.stored[name], part.rows, name)
        rows = encode(values, dtype, self._model.job.threads)
        error = (decode(rows, dtype)[:, : values.shape[1]] - values).square_().sum()
        return rows if error <= ALMOST_EXACT * values.square().sum() else None

    def put(self, rounded: Iterable[Blocks]) -> None:
        """Put rounded rows into the layer, so that later groups see their error."""
        for name, first, rows in rounded:
            columns = self._model.stored[name].shape[-1]
            whole = next(part for part in self._parts[name] if first < part.rows.stop)
            whole.cut(first, first + len(rows)).put(decode(rows, self._types[name])[:, :columns])

    def finish_file(self, earlier: Mapping[str, Data]) -> None:
        """Run the file's stream through the layer. `earlier` has the tensors that `put` has not brought."""
        for name, data in earlier.items():
            size = data.size // math.prod(self._model.stored[name].shape[:-1])
            for part in self._parts[name]:
                rows = torch.empty(part.rows.stop - part.rows.start, size, dtype=torch.uint8)
                data.read_into(part.rows.start * size, bytes_of(rows))
                self.put([Blocks(name, part.rows.start, rows)])
        self._streams[self._file] = self._quantized.finish()
        del self._quantized

    def close_layer(self) -> None:
        del self._original
        self._layer_context.close()

    def run_finished_layer(self, finished: Sequence[Mapping[str, Data]]) -> None:
        """Do at once what all the calls for a layer did, given each file's tensors in it."""
        self.open_layer()
        self.run_original(())
        for file, tensors in enumerate(finished):
            self.begin_file(file)
            self.finish_file(tensors)
        self.close_layer()

    def last_hessian(self, file: int) -> Hessian:
        """Return the Hessian of the output layer's inputs in a file's stream, with their drift."""
        return self._output_hessian(self._streams[file], self._original_stream)

    def begin_output(self, file: int, hessian: Hessian) -> None:
        name, hessian = self._model.output.stored_name, hessian.to(self._runner.device)
        assert name
        dtype = self._files[file][name]
        blocks = gptq_blocks(hessian, torch.arange(len(hessian.H)), dtype.block_length)
        self._output = name, dtype, drift_correction(hessian), blocks

    def round_output(self, rows: slice) -> Blocks:
        name, dtype, correction, blocks = self._output
        with located(f"tensor {name!r}"):
            weight = read_rows(self._model.stored[name], rows, name).to(self._runner.device)
            if correction is not None:
                weight += linear(weight, correction.T, None, Precision.ROUGH)
            return Blocks(name, rows.start, gptq(weight, blocks, dtype, self._model.job.threads))

    def importance(self) -> dict[str, Measured]:
        assert self._collector
        return self._collector.entries

    def _output_hessian(self, stream: Stream, original: Stream | None = None) -> Hessian:
        def inputs(stream: Stream) -> Iterator[torch.Tensor]:
            for batch in stream.batches:
                yield self._runner.output_inputs(batch.tokens, batch.hidden()).flatten(0, -2)

        width = self._runner.model.get_output_embeddings().weight.shape[1]
        hessian = Hessian(width, self._runner.device)
        targets = inputs(original) if original else None
        for x in inputs(stream):
            hessian.add(x, next(targets) - x if targets else None)
        return hessian


def sampled_sequences(count: int, *, tied: bool) -> Sequence[int]:
    """Return the sequences that go through the whole model before the first layer is rounded."""
    return range(0, count, _TIED_SAMPLE) if tied else [0]


def precision_for(types: Types, stored: Mapping[str, Tensor]) -> Precision:
    """Return how precise a file's stream must be, by the type of most of its layers' weights."""
    votes = [
        stored[name].elements * (1 if dtype.nbytes([256]) >= _FINE_BITS * 256 / 8 else -1)
        for name, dtype in types.items()
        if stored[name].role not in (Role.EMBEDDING, Role.OUTPUT)
    ]
    return Precision.FINE if sum(votes) >= 0 else Precision.ROUGH


def _corrected(
    weight: torch.Tensor, part: MatrixPart, correction: torch.Tensor | None, *, of_outputs: bool
) -> torch.Tensor:
    """Return a part of a weight, moved to give about the original outputs from the drifted inputs."""
    rows = part.outputs_of(weight)
    if correction is not None:
        rows = rows + (
            part.outputs_of(correction) if of_outputs else linear(rows, correction.T, None, Precision.ROUGH)
        )
    return part.inputs_of(rows)
