"""A model that transformers runs in float32, a layer at a time, from its decoded weights."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from apr.evaluation.result import TORCH
from apr.evaluation.running import Advance, Logits, RunningModel, Vectors, scored_positions
from apr.evaluation.same_tokens import english_seeds
from apr.runner.model import BATCH_TOKENS, ModelRunner
from apr.runner.streams import Stream
from apr.runner.threads import torch_threads
from apr.tensors.job import Job
from apr.tensors.source import Source
from apr.tensors.team import Hardware
from apr.texts.excerpts import FROM_START
from apr.texts.passages import Tokens
from apr.texts.prompts import EVALUATION
from apr.texts.samples import SAMPLE_LENGTH, Sampler
from apr.texts.sequences import (
    Sequences,
    Text,
    check_known,
    check_token_limit,
    length_for_model,
    read_for_model,
)


class TorchModel(RunningModel):
    """A model whose layers run once and leave their last hidden states on disk, to make logits from."""

    runtime = TORCH

    def __init__(self, source: Source, job: Job, device: str | None) -> None:
        self.source, self._job = source, job
        with torch_threads(job), torch.no_grad():
            self._runner = ModelRunner(source, job).load(device)
        self.vocabulary_size, self.tokenizer = self._runner.vocabulary_size, self._runner.tokenizer
        if pooling := self._runner.pooling:
            self.task, self.longest_passage = pooling.task, pooling.longest
        self._last_states: Stream | None = None

    def ordinary_tokens(self) -> dict[int, str]:
        if self.tokenizer is None:
            return {}
        added = self.tokenizer.get_added_vocab()
        return {number: token for token, number in self.tokenizer.get_vocab().items() if token not in added}

    def read(self, text: Text, limit: int, length: int) -> Sequences:
        return read_for_model(self._runner, text, limit, length, FROM_START)

    def sampler(self, limit: int, length: int) -> Sampler:
        length = length_for_model(self._runner, min(length, SAMPLE_LENGTH))
        check_token_limit(limit, length)
        return Sampler(self._runner, EVALUATION, limit // length, length)

    def write(self, sampler: Sampler, hardware: Hardware, advance: Advance) -> Sequences:
        """Have the model write a text. Tokenizers are compared on its seeds, since samples may be garbled."""
        with torch_threads(self._job):
            sequences = sampler.sequences(sampler.write(hardware, advance), sampler.length)
        return sequences._replace(text=english_seeds())

    def drop_tokenizer(self) -> None:
        self.tokenizer = self._runner.tokenizer = None

    def logits(self, sequences: NDArray[np.int64], advance: Advance) -> Iterator[Logits]:
        """Yield each sequence's logits. Every call must pass the same sequences."""
        output_share = 1.0
        if self._last_states is None:
            output_share = 1 / (self._runner.depth + 1)  # The progress counts it as one more layer.
            start = partial(self._runner.start, sequences)
            self._last_states = self._run_layers(start, 1 - output_share, advance)
        for batch in self._last_states.batches:
            for tokens, hidden in zip(batch.tokens.split(1), batch.hidden().split(1), strict=True):
                advance(output_share / len(sequences))
                with torch_threads(self._job), torch.no_grad():
                    (logits,) = self._runner.logits(tokens, hidden, scored_positions(tokens.shape[1]))
                yield logits.cpu().numpy()

    def vectors(self, inputs: list[Tokens], advance: Advance) -> Vectors:
        """Run inputs of equal length together, so that none needs padding."""
        check_known(self._runner, max(map(max, inputs)))
        order = np.argsort(list(map(len, inputs)))
        batches = [
            batch
            for length, same in groupby((inputs[number] for number in order), len)
            for batch in torch.tensor(list(same)).split(max(1, BATCH_TOKENS // length))
        ]
        stream = self._run_layers(partial(self._runner.start_batches, batches), 1, advance)
        with torch_threads(self._job), torch.no_grad():
            vectors = [self._runner.vectors(batch.tokens, batch.hidden()) for batch in stream.batches]
        return np.asarray(torch.cat(vectors).cpu())[order.argsort()]

    def _run_layers(self, start: Callable[[], Stream], share: float, advance: Advance) -> Stream:
        with torch_threads(self._job), torch.no_grad():
            stream = start()
            step = share / (self._runner.depth * len(stream.batches))
            for index in range(self._runner.depth):
                with self._runner.layer(index) as layer:
                    stream = layer.run(stream, advance=partial(advance, step))
        return stream

    def close(self) -> None:
        self._last_states = None
