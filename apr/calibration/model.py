"""The model that is being calibrated: its text, and how its stored tensors relate to what it runs."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch

from apr.architectures.decoder import Decoder, ResidualStream
from apr.calibration.gptq import hessian_memory
from apr.calibration.placement import Placement
from apr.constants import VERSION
from apr.dtypes import DTYPES, DType
from apr.errors import UnsupportedError, located
from apr.formats.huggingface.config import CONFIG, Files
from apr.mapping.families import family_of_config
from apr.planning.effort import NORMAL, Calibration
from apr.runner.device import Device, choose_device
from apr.runner.layer import Layer
from apr.runner.matrices import Matrix
from apr.runner.prediction import PredictingRunner
from apr.runner.products import Precision
from apr.runner.streams import Batch, Stream
from apr.tensors.fingerprints import Checksums, key_of
from apr.tensors.finite import checked_finite
from apr.tensors.job import Job
from apr.tensors.roles import Role
from apr.tensors.source import Source, Tensor
from apr.tensors.steps import Activity
from apr.tensors.team import Hardware
from apr.texts.mixture import Mixture
from apr.texts.sequences import Sequences


class EmbeddingTensor(NamedTuple):
    """A matrix outside the layers, such as the embedding or the output layer."""

    origin: str  # its tensor in the source
    stored_name: str | None  # its tensor in the output, if a single one holds all of it


class ModelInputs(NamedTuple):
    """All that a cluster's worker needs to open the model again."""

    source: Source
    stored: Source
    sequences: Sequences
    device: str | None


class CalibrationModel:
    """A model and its text, both checked on opening. `stored` is the map stage's result for `source`.

    It reads no weights until `load` is called. If the text has a sampler, `sequences` must be set from it.
    """

    text: Mixture  # A cluster's worker has none.
    sequences: Sequences

    def __init__(
        self, source: Source, stored: Source, text: Calibration | Sequences, job: Job, hardware: Hardware
    ) -> None:
        self.job, self.steps, self.hardware = Job(job.threads), job.steps, hardware
        self.runner = PredictingRunner(source, job, Precision.ROUGH)
        if isinstance(text, Sequences):
            self.sequences, self.effort = text, NORMAL
        else:
            self.text, self.effort = Mixture(self.runner, text.texts, text.tokens, own=text.own), text.effort
            if not self.text.sampler:
                self.sequences = self.text.sequences(())
        self._sources, self.stored = (source, stored), stored.tensors
        self._last_states: dict[int, Batch] = {}  # by the sequence's number
        with located(source.name):
            self.placement = Placement(stored, self.runner.source)
            self.residual_stream = _residual_stream(self.runner.source)
            matrices = (name for name, tensor in self.stored.items() if len(tensor.shape) > 1)
            if not any(map(self.placement.origins, matrices)):
                raise UnsupportedError(
                    "calibration can follow no tensor into this format; write GGUF or .apr"
                )
        self.embedding = self._embedding_tensor(self.runner.model.get_input_embeddings(), Role.EMBEDDING)
        self.output = EmbeddingTensor("", None)
        if not self.runner.pooling:
            self.output = self._embedding_tensor(self.runner.model.get_output_embeddings(), Role.OUTPUT)
        routers = (name for name, tensor in self.stored.items() if tensor.role is Role.ROUTER)
        self._routers = {origin for name in routers for origin in self.placement.origins(name)}

    @classmethod
    def on_worker(cls, inputs: ModelInputs, numbers: slice, job: Job) -> Self:
        """Open and load the model with only some of its sequences."""
        source, stored, sequences, device = inputs
        return cls(
            source, stored, sequences._replace(tokens=sequences.tokens[numbers]), job, Hardware(device)
        ).load()

    @property
    def inputs(self) -> ModelInputs:
        return ModelInputs(*self._sources, self.sequences, self.hardware.device)

    @property
    def statistics_memory(self) -> int:
        """About the most bytes that the Hessian of the widest input and its factors take."""
        inputs = (matrix.inputs for layer in self.runner.outlines for matrix in layer)
        return hessian_memory(max(inputs, default=0))

    @property
    def local_device(self) -> Device:
        """Where this machine would run the model."""
        return choose_device(self.hardware.device, self.runner.layer_memory + self.statistics_memory)

    def load(self) -> Self:
        self.runner.load(self.hardware.device, self.statistics_memory)
        return self

    @cached_property
    def digest(self) -> str:
        """Hash the weights, the config and what decides the tokens."""
        model = self.runner.source
        weights = Checksums().fingerprint(model.tensors, {CONFIG: model.files[CONFIG]}, self.job)
        return key_of(VERSION, weights, self.text.key)

    @cached_property
    def outer_tensors(self) -> dict[str, str]:
        """The stored name of each matrix outside the layers that a run should see rounded, by its origin.

        For a decoder that is the embedding. An encoder also has tables of positions, and may have a head.
        """
        found = [self.embedding]
        if self.runner.is_encoder:
            inner = {matrix.name for layer in self.runner.outlines for matrix in layer}
            found += [
                self._embedding_tensor(module, Role.MATRIX)
                for path, module in self.runner.model.named_modules()
                if isinstance(module, torch.nn.Embedding | torch.nn.Linear) and f"{path}.weight" not in inner
            ]
        return {origin: name for origin, name in found if name}

    def rounded_types(self, encoded: Mapping[str, Tensor]) -> dict[str, DType]:
        """Return the type of each tensor that the encode stage rounds to blocks."""
        return {
            name: DTYPES[tensor.dtype]
            for name, tensor in encoded.items()
            if tensor.dtype != self.stored[name].dtype and DTYPES[tensor.dtype].quantized and not tensor.alias
        }

    def check_finite(self, names: Iterable[str]) -> None:
        """Raise if a tensor holds NaN or infinity. A run would miss one in a row that no token looks up."""
        source = self.runner.source
        tensors = {
            name: checked_finite(self.stored[name], f"{source.name}: tensor {name!r}", allow_infinity=False)
            for name in names
        }
        Source(name=source.name, format="memory", tensors=tensors).verify(self.job)

    def routers(self, layer: Layer) -> list[Matrix]:
        return [matrix for matrix in layer.matrices if self._routers.issuperset(matrix.origins)]

    def run_sequences(self, numbers: Sequence[int]) -> Iterator[Stream]:
        """Yield these sequences' stream before each layer and after the last, with one sequence in a batch.

        A layer that cannot run, or overflows, fails here.
        """
        runner = self.runner
        stream = runner.start(self.sequences.tokens[numbers], batch_tokens=1)
        for index in range(runner.depth):
            yield stream
            self.steps.advance(Activity.PREPARING, index, runner.depth)
            with runner.layer(index) as layer:
                stream = layer.run(stream)
        finish = runner.vectors if runner.pooling else partial(runner.logits, kept=slice(-1, None))
        finish(stream.batches[0].tokens, stream.batches[0].hidden())
        self._last_states.update(zip(numbers, stream.batches, strict=True))
        yield stream

    def last_states(self, numbers: Sequence[int]) -> Stream:
        """Return these sequences' stream after the last layer. No sequence is run a second time."""
        if missing := [number for number in numbers if number not in self._last_states]:
            deque(self.run_sequences(missing), maxlen=0)
        return Stream(self.runner.depth, [self._last_states[number] for number in numbers])

    def _embedding_tensor(self, module: torch.nn.Module, role: Role) -> EmbeddingTensor:
        path = next(path for path, each in self.runner.model.named_modules() if each is module)
        weights, name = self.runner.weights, f"{path}.weight"
        origin = weights.origins(name)[0]
        return EmbeddingTensor(
            origin, self.placement.stored_name(origin, role) if weights.is_stored_whole(name) else None
        )


def _residual_stream(source: Source) -> ResidualStream | None:
    """Return the residual stream as the model's family states it, or None if apr knows no such family."""
    config = Files(source.files).json(CONFIG, dict[str, Any])
    try:
        family, settings = family_of_config(config)
    except UnsupportedError:
        return None
    return family.residual_stream(settings) if isinstance(family, Decoder) else None
