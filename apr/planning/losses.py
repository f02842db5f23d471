"""What each tensor would lose in each type: its sensitivity, times the relative error of some of its rows."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apr.dtypes import DTYPES, DType
from apr.errors import QuantizationError
from apr.planning.budget import Option, Options
from apr.planning.plan import row_length
from apr.quant.recode import recode
from apr.tensors.data import Data
from apr.tensors.job import Job, Task
from apr.tensors.recoded import recoded
from apr.tensors.roles import Role
from apr.tensors.source import Source, Tensor

_F32 = DTYPES["F32"]
SUPER_BLOCK = 256
_SAMPLED_WEIGHTS = 1 << 16
_SAMPLED_RUNS = 16  # of consecutive rows

# The sensitivity of all of a model's tensors of one role together, as measured on SmolLM2-135M-Instruct
_BY_ROLE = {
    Role.EMBEDDING: 1.0,
    Role.OUTPUT: 7.0,
    Role.QUERY: 1.5,
    Role.KEY: 1.5,
    Role.VALUE: 5.0,
    Role.ATTENTION_OUTPUT: 1.2,
    Role.FFN_GATE: 2.2,
    Role.FFN_UP: 4.4,
    Role.FFN_DOWN: 6.0,
}
_OTHER_ROLES = 3.0
_OUTER_LAYERS = 2  # how much more the first and the last layer count

Floats = NDArray[np.float32]


class Sensitivity(NamedTuple):
    """A tensor's loss is `scale` times its squared error, by `importance`, over its squared weights."""

    scale: float
    importance: Floats | None = None  # for each column, or for each column of each matrix of a stack
    # llama.cpp rounds a product's inputs in blocks as long as the type's. Those of 256 add this loss.
    input_rounding: float = 0


def guess_sensitivities(
    source: Source, importance: Mapping[str, Data], measured: Mapping[str, Sensitivity]
) -> dict[str, Sensitivity]:
    """The `measured` ones, and for the other tensors what is typical of their role."""
    scales = _typical_scales(source)
    ratios = [each.scale / scales[name] for name, each in measured.items() if each.scale]
    factor = statistics.median(ratios) if ratios else 1
    vectors = {name: np.frombuffer(data.read(), np.float32) for name, data in importance.items()}
    guessed = {name: Sensitivity(scale * factor, vectors.get(name)) for name, scale in scales.items()}
    # A tensor that no token reached may matter on another text.
    return guessed | {name: each for name, each in measured.items() if each.scale}


def _typical_scales(source: Source) -> dict[str, float]:
    tensors = {name: tensor for name, tensor in source.tensors.items() if not tensor.alias}
    layers = source.hyperparameters.layers if source.hyperparameters else 1
    roles = {tensor.role for tensor in tensors.values()}
    experts = source.hyperparameters.experts if source.hyperparameters else 0

    def scale(tensor: Tensor) -> float:
        if tensor.role is Role.EMBEDDING and Role.OUTPUT not in roles:  # It is the output layer too.
            return _BY_ROLE[Role.EMBEDDING] + _BY_ROLE[Role.OUTPUT]
        if tensor.role in (Role.EMBEDDING, Role.OUTPUT):
            return _BY_ROLE[tensor.role]
        share = 1 / max(1, layers) / (max(1, experts) if tensor.is_one_expert else 1)
        is_outer = tensor.layer in (0, layers - 1)
        return _BY_ROLE.get(tensor.role, _OTHER_ROLES) * share * (_OUTER_LAYERS if is_outer else 1)

    return {name: scale(tensor) for name, tensor in tensors.items()}


def estimate_losses(
    source: Source,
    candidates: Mapping[str, Sequence[str]],
    sensitivities: Mapping[str, Sensitivity],
    job: Job,
    *,
    flatten: bool,
    for_llama_cpp: bool,
) -> Options:
    """For each tensor, an option for each of its candidate types."""
    options: dict[str, list[Option]] = {}

    def try_types(task: Task) -> list[Option]:
        name = task.subject
        tensor, (scale, importance, input_rounding) = source.tensors[name], sensitivities[name]
        place, columns = f"{source.name}: tensor {name!r}", row_length(tensor, flatten=flatten)
        runs = _sample(tensor, columns, importance if columns == tensor.shape[-1] else None, place)
        energy = sum(_weighted_energy(rows, None) for rows, _ in runs) or 1
        found = []
        for dtype in (DTYPES[each] for each in candidates[name]):
            error = 0 if dtype.name == tensor.dtype else sum(_error(*run, dtype) for run in runs)
            of_inputs = input_rounding if for_llama_cpp and dtype.block_length == SUPER_BLOCK else 0
            found.append(Option(dtype.nbytes(tensor.shape), scale * error / energy + of_inputs, dtype.name))
        return found

    work = _F32.block_bytes * _SAMPLED_WEIGHTS
    tasks = [Task(name, 0, work) for name in candidates]
    Job(job.threads).run(
        tasks, work * len(tasks), try_types, lambda task, found: options.update({task.subject: found})
    )
    return options


def _sample(
    tensor: Tensor, columns: int, importance: Floats | None, place: str
) -> list[tuple[Floats, Floats | None]]:
    """Rows from all over the tensor, together where they have the same importance."""
    height, data = tensor.elements // columns, recoded(tensor, "F32", place).data
    vectors = [None] if importance is None else list(importance.reshape(-1, columns))
    rows_each = height // len(vectors)
    length = max(1, min(_SAMPLED_WEIGHTS // columns, height, _SAMPLED_RUNS * rows_each) // _SAMPLED_RUNS)
    starts = np.unique(np.linspace(0, height - length, _SAMPLED_RUNS, dtype=np.int64))
    rows = np.empty((len(starts), length, columns), np.float32)
    for start, run in zip(starts.tolist(), rows, strict=True):
        data.read_into(start * run[0].nbytes, run.reshape(-1).view(np.uint8).data)
    np.nan_to_num(rows, copy=False, posinf=0, neginf=0)  # The encoder will name the place of such a value.
    matrices = starts // rows_each
    return [(rows[matrices == at].reshape(-1, columns), vectors[at]) for at in np.unique(matrices)]


def _error(rows: Floats, importance: Floats | None, dtype: DType) -> float:
    encoded, decoded = np.empty(dtype.nbytes(rows.shape), np.uint8), np.empty_like(rows)
    guide = importance if dtype.weighted else None
    try:
        recode(rows, _F32, encoded, dtype, shape=rows.shape, importance=guide)
    except QuantizationError:  # The values are too large for it.
        return _weighted_energy(rows, importance)
    recode(encoded, dtype, decoded, _F32, shape=rows.shape)
    return _weighted_energy(decoded - rows, importance)


def _weighted_energy(rows: Floats, importance: Floats | None) -> float:
    by_column = np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
    return float(np.average(by_column, weights=importance))
