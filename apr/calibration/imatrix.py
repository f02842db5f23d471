"""Making llama.cpp's importance matrix: the diagonal of each matrix's Hessian XᵀX, summed over a text."""

import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from apr.calibration.columns import GgufColumns
from apr.calibration.latent import LatentInputs
from apr.errors import UnsupportedError, UsageError, located
from apr.formats.imatrix import Measured, imatrix_parts
from apr.planning.effort import NORMAL
from apr.runner.layer import Layer, Observer, check_finite
from apr.runner.matrices import Matrix, RowGroup, matrices_by_origin
from apr.runner.model import ModelRunner
from apr.runner.prediction import PredictingRunner
from apr.runner.products import Precision
from apr.runner.threads import torch_threads
from apr.storage.output import Output
from apr.storage.sinks import AtomicFile, Sink
from apr.storage.watch import watching
from apr.tensors.job import Job
from apr.tensors.source import Source
from apr.tensors.steps import Activity
from apr.tensors.target import write_parts
from apr.tensors.team import Hardware, team_for
from apr.texts.excerpts import PlainText
from apr.texts.files import files_in, is_folder, name_of
from apr.texts.mixture import Mixture
from apr.texts.sequences import Sequences, Text, read_for_model

DEFAULT_TOKENS = 131_072  # of a given text


class Summary(NamedTuple):
    size: int
    tokens: int
    sequences: int
    entries: int
    unreached: dict[str, int]  # by entry, the number of experts that got no token
    notes: Sequence[str]
    own_text: bool  # whether the model wrote the text


@watching()
def write_imatrix(
    source: Source,
    text: Text | None,
    plain: PlainText,
    output: Output,
    tokens: int | None,
    job: Job,
    hardware: Hardware,
) -> Summary:
    """Measure the model on a text, or else on its own samples."""
    texts = files_in(name_of(text))[0] if text and is_folder(text) else [text]
    for name in (*(storage.name for storage in source.storages), *texts):
        if isinstance(name, str | os.PathLike) and _same_file(name, output.path):
            raise UsageError(f"{output.name} is an input; give the importance matrix another name")
    source.watch()
    # The file is opened first, so that a bad path does not show only after the work.
    with AtomicFile(output, sync=True) as sink, torch_threads(job):
        runner = PredictingRunner(source, job, Precision.FINE)
        collector = Collector(runner)
        sequences = _sequences(runner, text, plain, tokens, job, hardware)
        here = partial(_Share, runner, collector, sequences.tokens, hardware.device)
        there = partial(_open_share, source, sequences.tokens, hardware.device)
        with team_for(hardware.client, len(sequences.tokens), here, there) as team:
            for index in range(runner.depth):
                job.steps.advance(Activity.MEASURING, index, runner.depth)
                team.tell(_Share.run_layer)
            for _ in runner.prediction_layers:
                team.tell(_Share.run_layer)
            job.steps.advance(Activity.MEASURING, runner.depth, runner.depth)
            entries = total_importance(team.ask(_Share.importance))
        return write_importance(entries, runner.name, sequences, sink, job)


def _sequences(
    runner: ModelRunner, text: Text | None, plain: PlainText, tokens: int | None, job: Job, hardware: Hardware
) -> Sequences:
    if text is not None:
        job.steps.expect({Activity.MEASURING: 1})
        return read_for_model(runner, text, DEFAULT_TOKENS if tokens is None else tokens, plain=plain)
    mixture = Mixture(runner, (), NORMAL.tokens if tokens is None else tokens, own=True)
    sampler = mixture.sampler
    job.steps.expect({Activity.SAMPLING: 1 if sampler else 0, Activity.MEASURING: 1})
    samples = sampler.write(hardware, job.steps.counter(Activity.SAMPLING)) if sampler else []
    return mixture.sequences(samples)._replace(notes=mixture.notes)


def write_importance(
    entries: Mapping[str, Measured], model_name: str, sequences: Sequences, sink: Sink, job: Job
) -> Summary:
    if not entries:
        raise UnsupportedError(f"{model_name}: no matrix of its layers has a place in GGUF")
    count, length = sequences.tokens.shape
    dataset = os.fsencode(PurePath(sequences.name).name).decode(errors="replace")
    size = write_parts(imatrix_parts(entries, dataset, count, length), sink, Job(job.threads))
    unreached = {name: entry.counts.count(0) for name, entry in entries.items() if 0 in entry.counts}
    return Summary(
        size, count * length, count, len(entries), unreached, sequences.notes, bool(sequences.samples)
    )


def total_importance(shares: Iterable[Mapping[str, Measured]]) -> dict[str, Measured]:
    """Add up the entries that were measured on each share of the sequences."""

    def added(one: bytes, other: bytes) -> bytes:
        return (np.frombuffer(one, np.float32) + np.frombuffer(other, np.float32)).tobytes()

    total: dict[str, Measured] = {}
    for entries in shares:
        for name, new in entries.items():
            if (old := total.setdefault(name, new)) is not new:
                counts = list(map(operator.add, old.counts, new.counts))
                total[name] = Measured(
                    added(old.input_sums, new.input_sums), added(old.square_sums, new.square_sums), counts
                )
    return total


class Collector:
    """Collects an importance matrix's `entries`, a layer at a time."""

    def __init__(self, runner: ModelRunner) -> None:
        self.entries: dict[str, Measured] = {}
        with located(runner.name):
            self._columns = GgufColumns(runner.source)

    @contextmanager
    def watching(self, layer: Layer) -> Iterator[Observer]:
        """Yield an observer. The caller runs the whole text through the layer with it, inside the context."""
        sums = _InputSums(layer.matrices, self._columns)
        layer.on_attention = sums.add_attention
        yield sums.add
        layer.on_attention = None
        self.entries |= sums.entries()


class _Share:
    """Runs some of the sequences through the model."""

    def __init__(
        self, runner: ModelRunner, collector: Collector, tokens: NDArray[np.int64], device: str | None
    ) -> None:
        self._runner, self._collector = runner.load(device), collector
        self._stream = runner.start(tokens)

    def run_layer(self) -> None:
        with self._runner.layer(self._stream.layer) as layer, self._collector.watching(layer) as watch:
            self._stream = layer.run(self._stream, watch)

    def importance(self) -> dict[str, Measured]:
        return self._collector.entries


def _open_share(
    source: Source, tokens: NDArray[np.int64], device: str | None, numbers: slice, job: Job
) -> _Share:
    runner = PredictingRunner(source, job, Precision.FINE)
    return _Share(runner, Collector(runner), tokens[numbers], device)


def _same_file(one: str | os.PathLike[str], other: str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


class _InputSums:
    """Counts the tokens of each matrix of a layer, and sums its inputs and their squares."""

    def __init__(self, matrices: list[Matrix], columns: GgufColumns) -> None:
        self._columns = columns
        self._latent = LatentInputs(columns.tensors, matrices)
        self._by_origin = matrices_by_origin(matrices)
        # The keys are matrices, or the GGUF names of those that only llama.cpp has.
        self._counts: dict[Matrix | str, int] = defaultdict(int)
        self._sums: dict[Matrix | str, torch.Tensor] = {
            matrix: torch.zeros(2, matrix.inputs) for matrix in matrices
        }
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None

    def add(self, matrix: Matrix, x: torch.Tensor) -> None:
        self._latent.observe(matrix, x)
        # llama-quantize takes one vector for all the groups of a matrix.
        self._add(self._by_origin[matrix.origins[0]][0] if isinstance(matrix, RowGroup) else matrix, x)

    def add_attention(self, queries: torch.Tensor, keys: torch.Tensor, options: dict[str, Any]) -> None:
        for name, x in self._latent.inputs(queries, keys, options):
            self._add(name, x)

    def _add(self, key: Matrix | str, x: torch.Tensor) -> None:
        # Q, K and V share their inputs, as do gate and up.
        if self._latest is None or not x.is_set_to(self._latest[0]):
            self._latest = x, _column_sums(x).double()
        self._sums[key] = self._sums.get(key, 0) + self._latest[1]
        self._counts[key] += len(x)

    def entries(self) -> Iterator[tuple[str, Measured]]:
        for name, tensor in self._columns.tensors.items():
            matrices = [matrix for origin in tensor.origins for matrix in self._by_origin.get(origin, ())]
            if name in self._latent.names:
                if self._counts[name]:
                    yield name, self._entry(name, [name], slice(None))
            elif any(self._counts[matrix] for matrix in matrices):
                order = self._columns.order(name, matrices[0].inputs)
                stacked = math.prod(tensor.shape[:-2])
                if len(matrices) != stacked:  # Joined matrices have one input, and so have the parts of one.
                    matrices = matrices[:1] * stacked
                if order is not None:
                    yield name, self._entry(name, matrices, order)

    def _entry(self, name: str, keys: Sequence[Matrix | str], order: Any) -> Measured:
        sums = torch.stack([self._sums[key].float() for key in keys], dim=1)
        check_finite(sums, f"the input of {name!r}")
        plain, squared = (part.numpy()[:, order].tobytes() for part in sums)
        return Measured(plain, squared, [self._counts[key] for key in keys])


def _column_sums(x: torch.Tensor) -> torch.Tensor:
    """Sum each column's values and squares. A few rows are squared at a time, to stay in the cache."""
    rows = max(1, (1 << 16) // x.shape[1]) if x.is_cpu else len(x)
    parts = [torch.stack((part.sum(0), part.square().sum(0))) for part in x.split(rows)]
    return torch.stack(parts).sum(0).cpu()
