"""The calibrated encoder: the embedding, then each layer in turn, then the output layer."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from apr import _kernels
from apr.calibration.decoder import Decoder
from apr.calibration.layer import Layer, Matrix
from apr.calibration.paired import PairedLayer, Sample
from apr.calibration.placement import Part, Placement, read_rows
from apr.calibration.products import linear
from apr.calibration.rounding import decode, encode, feedback_length, round_matrix
from apr.calibration.statistics import BlockFeedback, Statistics
from apr.calibration.streams import Stream
from apr.calibration.text import Text
from apr.calibration.work_folder import WorkFolder
from apr.constants import VERSION
from apr.dtypes import DTYPES
from apr.errors import UnsupportedError, located
from apr.formats.huggingface.config import CONFIG
from apr.tensors.data import Data
from apr.tensors.job import Job, Progress, Task
from apr.tensors.roles import Role
from apr.tensors.source import Source, Tensor

_TIED_SAMPLE = 4  # A tied embedding is measured on every fourth sequence.
_LOOK_UP_SHARE = 0.5  # how much a tied embedding's plain error counts, beside its error as the output layer
_HEAVIEST_TOKEN = 2  # times the median token's weight
_OUTPUT_ELEMENTS = 1 << 22  # of the output layer, rounded at once


class CalibratedEncoder:
    """Opening one checks the model and the text.

    `stored` is the map stage's result for `source`, and `encoded` has its tensors in their planned types.
    """

    def __init__(
        self, source: Source, stored: Source, encoded: Mapping[str, Tensor], text: Text, tokens: int, job: Job
    ) -> None:
        self._job = Job(job.threads)
        self._decoder = Decoder(source, self._job)
        self.sequences = self._decoder.read(text, tokens)
        self._stored, self._encoded = stored.tensors, encoded
        self._types = {
            name: DTYPES[tensor.dtype]
            for name, tensor in encoded.items()
            if tensor.dtype != stored.tensors[name].dtype
            and DTYPES[tensor.dtype].quantized
            and not tensor.alias
        }
        with located(source.name):
            self._placement = Placement(stored, self._decoder.source)
            if not any(map(self._placement.origins, self._types)):
                raise UnsupportedError(
                    "calibration can follow no tensor into this format; write GGUF or .apr"
                )
        self._routers = {
            origin
            for name, tensor in stored.tensors.items()
            if tensor.role is Role.ROUTER
            for origin in self._placement.origins(name)
        }
        self.finished: dict[str, Data] = {}
        self.resumed_layers = 0
        self.idle_matrices = 0  # that no token reached, among the layers calibrated in this run

    def key(self) -> str:
        """A digest of everything that decides the blocks."""
        model = self._decoder.source
        types = [(name, dtype.name) for name, dtype in self._types.items()]
        shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in model.tensors.items()]
        digest = hashlib.sha256(repr((VERSION, types, shapes)).encode())
        digest.update(model.files[CONFIG].read() + self.sequences.tokens.tobytes())

        def checksum(task: Task) -> bytes:
            with task.subject.borrow(task.start, task.stop) as piece:
                return _kernels.crc32(piece).to_bytes(4, "little")

        contents = [tensor.data for tensor in model.tensors.values()]
        tasks = (Task(data, *span) for data in contents for span in data.pieces())
        self._job.run(tasks, sum(data.size for data in contents), checksum, lambda _, crc: digest.update(crc))
        return digest.hexdigest()

    def unreached(self) -> list[str]:
        """The tensors that were rounded without calibration, although they multiply activations."""
        return [
            name
            for name, dtype in self._types.items()
            if dtype.calibrated
            and name not in self.finished
            and self._stored[name].role is not Role.EMBEDDING
        ]

    def run(self, work: WorkFolder, progress: Progress | None) -> None:
        """Fill `finished`. `progress` gets the layers done and the layers in all."""
        decoder, tokens = self._decoder, self.sequences.tokens
        report = progress or (lambda *_: None)
        embedding_origin, embedding = self._outer(decoder.model.get_input_embeddings(), Role.EMBEDDING)
        _, output = self._outer(decoder.model.get_output_embeddings(), Role.OUTPUT)
        if output and not self._types[output].calibrated:
            output = None

        # A tied embedding comes first, so that the layers can correct its error as a look-up table.
        if output is None or output != embedding:
            self._try_whole_model(decoder.start(tokens[:1]))
        elif not self._resume(work, [output]):
            statistics = self._output_statistics(self._try_whole_model(decoder.start(tokens[::_TIED_SAMPLE])))
            statistics.also_count_plain_error(_LOOK_UP_SHARE)
            self._round_output(work, output, statistics)
        quantized_decoder = decoder
        if embedding:
            table = self._encoded[embedding]
            table = table._replace(data=self.finished.get(embedding, table.data))
            quantized_decoder = decoder.with_tensors({embedding_origin: table})

        streams = decoder.start(tokens), quantized_decoder.start(tokens)
        for index in range(decoder.depth):
            report(index, decoder.depth)
            with decoder.layer(index) as layer:
                streams = self._calibrate_layer(work, layer, *streams)
        report(decoder.depth, decoder.depth)
        if output and output != embedding and not self._resume(work, [output]):
            self._round_output(work, output, self._output_statistics(streams[1], streams[0]))

    def _outer(self, module: torch.nn.Module, role: Role) -> tuple[str, str | None]:
        """A module's tensor in the source, and the stored tensor that holds it, if that gets quantized."""
        path = next(path for path, each in self._decoder.model.named_modules() if each is module)
        weights, name = self._decoder.weights, f"{path}.weight"
        origin = weights.origins(name)[0]
        holder = self._placement.holder(origin, role) if weights.is_stored_whole(name) else None
        return origin, holder if holder in self._types else None

    def _resume(self, work: WorkFolder, names: Iterable[str]) -> bool:
        found = {name: work.find(name, self._encoded[name].data.size) for name in names}
        if all(found.values()):
            self.finished |= {name: data for name, data in found.items() if data}
        return all(found.values())

    def _try_whole_model(self, stream: Stream) -> Stream:
        """Any layer that cannot run, or overflows, then fails before the long work."""
        for index in range(self._decoder.depth):
            with self._decoder.layer(index) as layer:
                stream = layer.run(stream)
        self._decoder.logits(stream.batches[0].tokens, stream.batches[0].hidden(), slice(-1, None))
        return stream

    def _output_statistics(self, stream: Stream, original: Stream | None = None) -> Statistics:
        def inputs(stream: Stream, number: int) -> torch.Tensor:
            batch = stream.batches[number]
            return self._decoder.output_inputs(batch.tokens, batch.hidden()).flatten(0, -2)

        statistics = Statistics(self._decoder.model.get_output_embeddings().weight.shape[1])
        for number in range(len(stream.batches)):
            x = inputs(stream, number)
            statistics.add(x, inputs(original, number) - x if original else None)
        return statistics

    def _round_output(self, work: WorkFolder, name: str, statistics: Statistics) -> None:
        (height, width), dtype = self._stored[name].shape, self._types[name]
        correction, blocks = (
            statistics.correction(),
            statistics.feedback(torch.arange(width), dtype.block_length),
        )
        step = max(1, _OUTPUT_ELEMENTS // width)

        def pieces() -> Iterator[memoryview]:
            for first in range(0, height, step):
                weight = read_rows(self._stored[name], slice(first, min(first + step, height)), name)
                if correction is not None:
                    weight += linear(weight, correction.T)
                yield _bytes_of(round_matrix(weight, blocks, dtype, self._job.threads))

        with located(f"tensor {name!r}"):
            self.finished[name] = work.save(name, pieces())

    def _calibrate_layer(
        self, work: WorkFolder, layer: Layer, original: Stream, quantized: Stream
    ) -> tuple[Stream, Stream]:
        """Both streams after the layer. Its matrices take their rounded values one by one."""
        parts = self._placement.parts(list(self._types), layer.matrices)
        blocks = {name: self._empty_rows(name) for name in parts}
        resumed = bool(parts) and self._resume(work, parts)
        waiting: dict[Matrix, list[tuple[str, Part]]] = defaultdict(list)
        for name in parts:
            for part in parts[name]:
                waiting[part.matrix].append((name, part))

        paired = PairedLayer(
            layer, {each for each in layer.matrices if self._routers.issuperset(each.origins)}
        )
        original = paired.run_original(original, () if resumed else set(waiting))
        if resumed:
            self.resumed_layers += 1
            for name in parts:
                self.finished[name].read_into(0, _bytes_of(blocks[name]))
                for part in parts[name]:
                    part.put(decode(blocks[name][part.rows], self._types[name]))
            return original, paired.run_quantized(quantized)

        for group, samples in paired.groups(quantized):
            self._round_group({matrix: waiting.pop(matrix, []) for matrix in group}, samples, blocks)
        for matrix, own in waiting.items():
            self._round_group({matrix: own}, (), blocks)
        self.finished |= {name: work.save(name, [_bytes_of(rows)]) for name, rows in blocks.items()}
        return original, paired.run_quantized(quantized)

    def _empty_rows(self, name: str) -> torch.Tensor:
        tensor = self._encoded[name]
        return torch.empty(tensor.data.size, dtype=torch.uint8).view(tensor.elements // tensor.shape[-1], -1)

    def _round_group(
        self,
        group: Mapping[Matrix, list[tuple[str, Part]]],
        samples: Iterable[Sample],
        blocks: Mapping[str, torch.Tensor],
    ) -> None:
        statistics, targets = _corrected_weights(list(group), samples)
        self.idle_matrices += 0 if statistics.tokens else len(group)
        feedbacks: dict[tuple[int, bytes], list[BlockFeedback]] = {}
        for matrix, target in zip(group, targets, strict=True):
            for name, part in group[matrix]:
                dtype, threads = self._types[name], self._job.threads
                with located(f"tensor {name!r}"):
                    if dtype.calibrated:
                        length = feedback_length(dtype, len(part.inputs), transposed=part.transposed)
                        if (key := (length, part.inputs.numpy().tobytes())) not in feedbacks:
                            feedbacks[key] = statistics.feedback(part.inputs, length)
                        weight = part.take(target)
                        rows = round_matrix(
                            weight, feedbacks[key], dtype, threads, transposed=part.transposed
                        )
                    else:
                        rows = encode(read_rows(self._stored[name], part.rows, name), dtype, threads)
                blocks[name][part.rows] = rows
                part.put(decode(rows, dtype))


def _corrected_weights(
    group: list[Matrix], samples: Iterable[Sample]
) -> tuple[Statistics, list[torch.Tensor]]:
    """Weights that give about the original outputs from the quantized model's inputs."""
    weight = group[0].weight
    statistics = Statistics(weight.shape[1])
    # Drift is measured in the outputs where it includes the residual's, or where that is cheaper.
    in_outputs = len(group) == 1 and 2 * len(weight) < weight.shape[1]
    for original, x, residual_drift, residual_energy in samples:
        in_outputs |= residual_drift is not None
        drift = linear(original - x, weight) if in_outputs else original - x
        if residual_drift is not None and residual_energy is not None:
            # The next norm divides each token's error by the size of its residual.
            relative = (residual_energy.median() / residual_energy).nan_to_num(1)
            scale = relative.clamp(max=_HEAVIEST_TOKEN).sqrt()[:, None]
            x, drift = x * scale, (drift + residual_drift) * scale
        statistics.add(x, drift)
    weights, correction = [matrix.weight.cpu() for matrix in group], statistics.correction()
    if correction is None:
        return statistics, weights
    return statistics, [each + (correction if in_outputs else linear(each, correction.T)) for each in weights]


def _bytes_of(rows: torch.Tensor) -> memoryview:
    return memoryview(rows.numpy().reshape(-1))
