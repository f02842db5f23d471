"""A text that the model writes itself: it continues each seed for a few hundred tokens."""

import hashlib
import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from apr.constants import GIB
from apr.runner.generating import TokenGenerator, packed_size
from apr.runner.model import ModelRunner
from apr.runner.step_cache import cache_keyword, cache_size
from apr.storage.machine import memory_limit
from apr.tensors.job import Job
from apr.tensors.source import Source
from apr.tensors.team import Hardware, Team, team_for
from apr.tensors.work_folder import WorkFolder
from apr.texts.prompts import Prompt, is_chat_model, prompts
from apr.texts.sequences import Sample, Sequences, check_known, repeated_share, start_for_model

SAMPLE_LENGTH = 256
OWN_TEXT = "the model's own samples"

_PROMPT_SHARE = 0.7  # of a sample, at most
_SPARE_SHARE = 1 / 16  # So many more samples are written, to take the place of those that are dropped.
_LEAST_LIKELY = 1e-4  # A token is drawn only if it is this likely beside the likeliest (min-p sampling).
_MOST_REPEATED = 0.5  # of a sample that is no loop
_MOST_SURPRISE = 0.6  # of a sample that is no noise, as a share of that of uniformly random tokens
_LOOP_TOKENS = 8
_CACHE_SIZE, _MOST_IN_A_BATCH = GIB, 256
_FEWEST_FOR_SPEED = 48  # rows; with fewer, a step mostly waits for the matrices to come from memory
_MEMORY_SHARE = 1 / 4  # of the machine's memory, for the matrices; the cache may take half as much
_LOGITS_AT_ONCE = 1 << 19  # They stay in the second-level cache.


class _Batch(NamedTuple):
    """Prompts that are continued side by side. Its numbers among all prompts seed the random draws."""

    numbers: range
    prompts: list[Prompt]

    @property
    def label(self) -> str:
        return f"samples {self.numbers.start} to {self.numbers.stop}"


class _Written(NamedTuple):
    tokens: NDArray[np.int64]  # a row for each prompt
    surprise: NDArray[np.float32]  # each row's mean negative log-probability


class Sampler:
    """Plans `count` samples of `length` tokens from the seeds of a `purpose`. Only `write` reads weights."""

    def __init__(self, runner: ModelRunner, purpose: str, count: int, length: int) -> None:
        self._runner, self.count, self.length = runner, count, length
        self._start = start_for_model(runner)
        cache_keyword(runner)  # A model that takes no cache is refused now, and in a dry run.
        self.has_chat = is_chat_model(runner.tokenizer, runner.end_tokens)
        most = max(1, int(_PROMPT_SHARE * length))
        self._prompts = prompts(purpose, runner.tokenizer, self._start, most, has_chat=self.has_chat)
        self._taken = 0
        self._room = _room()
        per_row = cache_size(runner, length)
        cache = min(self._room // 2, max(_CACHE_SIZE, _FEWEST_FOR_SPEED * per_row))
        self._most_rows = max(1, min(_MOST_IN_A_BATCH, cache // per_row))
        self.batches = self._next_batches(count + math.ceil(count * _SPARE_SHARE))
        self.labels: list[str] = []  # of what it has saved in a work folder

    @property
    def memory(self) -> int:
        """About the most bytes that writing takes."""
        rows, runner = len(self.batches[0].prompts), self._runner
        per_row = cache_size(runner, self.length) + 8 * runner.vocabulary_size
        return min(self._room, packed_size(runner)) + max(runner.layer_memory, rows * per_row)

    @property
    def spilled(self) -> int:
        return max(0, packed_size(self._runner) - self._room)

    def write(
        self, hardware: Hardware, advance: Callable[[float], object], work: WorkFolder | None = None
    ) -> list[Sample]:
        """Return the samples, sorted by kind. `advance` hears the share of the work that was just done.

        Loops and noise are replaced once. A model that writes little else keeps the mildest of them.
        """
        rows = sum(len(batch.prompts) for batch in self.batches)
        writer = _Writer(self._runner, hardware.device, lambda done: advance(done / rows))
        there = partial(_open_writer, self._runner.source, hardware.device)
        with closing(writer), team_for(hardware.client, len(self.batches), lambda: writer, there) as team:
            rated = list(self._rated(team, self.batches, work))
            if (lacking := self.count - sum(fault <= 1 for fault, _ in rated)) > 0:
                rated += self._rated(team, self._next_batches(min(self.count, 2 * lacking)), work)
        return sorted(_best_first(rated)[: self.count], key=lambda sample: sample.kind)

    def sequences(self, samples: Sequence[Sample], length: int) -> Sequences:
        """Join the samples into sequences. No tokenizer made them, so they have no text to compare ids on."""
        tokens = np.array([sample.tokens for sample in samples], np.int64).reshape(-1, length)
        return Sequences(tokens, hashlib.sha256(tokens.data).hexdigest(), OWN_TEXT, "", self._start, samples)

    def _next_batches(self, count: int) -> list[_Batch]:
        parts = math.ceil(count / self._most_rows)
        cuts = [self._taken + math.ceil(count * part / parts) for part in range(parts + 1)]
        self._taken += count
        batches = [
            _Batch(numbers, list(itertools.islice(self._prompts, len(numbers))))
            for numbers in itertools.starmap(range, itertools.pairwise(cuts))
        ]
        check_known(self._runner, max(max(each.tokens) for batch in batches for each in batch.prompts))
        return batches

    def _rated(
        self, team: Team["_Writer"], batches: Sequence[_Batch], work: WorkFolder | None
    ) -> Iterator[tuple[float, Sample]]:
        """Yield each sample with its fault, which is above 1 for a loop or for noise."""
        self.labels += [batch.label for batch in batches]
        done = {
            batch.label: _read(saved.read())
            for batch in batches
            if work and (saved := work.find(batch.label))
        }
        waiting = [batch for batch in batches if batch.label not in done]
        for first in range(0, len(waiting), team.size):
            some = waiting[first : first + team.size]
            results = team.ask_each(_Writer.write, [(batch, self.length) for batch in some])
            for batch, written in zip(some, results, strict=True):
                done[batch.label] = written
                if work:
                    work.save(batch.label, _as_bytes(written))
        most_surprise = _MOST_SURPRISE * math.log(self._runner.vocabulary_size)
        for batch in batches:
            tokens, surprises = done[batch.label]
            for prompt, row, surprise in zip(batch.prompts, tokens.tolist(), surprises, strict=True):
                repeated = repeated_share(row[len(prompt.tokens) :], set(), _LOOP_TOKENS)
                yield max(repeated / _MOST_REPEATED, surprise / most_surprise), Sample(prompt.kind, row)


def _room() -> int:
    return int(_MEMORY_SHARE * memory_limit())


def _best_first(rated: Sequence[tuple[float, Sample]]) -> list[Sample]:
    """Put the faulty samples last. Both before and among those, the kinds of text take turns."""
    turns, ranked = Counter[str](), []
    for fault, sample in sorted(rated, key=lambda pair: max(1, pair[0])):
        turns[sample.kind] += 1
        ranked.append((fault > 1, turns[sample.kind], sample))
    return [sample for *_, sample in sorted(ranked, key=lambda each: each[:2])]


def _as_bytes(written: _Written) -> bytes:
    np.savez(file := io.BytesIO(), *written)
    return file.getvalue()


def _read(saved: bytes) -> _Written:
    return _Written(*np.load(io.BytesIO(saved)).values())


class _Writer:
    """Continues batches of prompts. It loads the model only once there is a batch to write."""

    def __init__(self, runner: ModelRunner, device: str | None, advance: Callable[[float], object]) -> None:
        self._runner, self._device, self._advance = runner, device, advance
        self._generator = TokenGenerator(runner, _room())

    def write(self, batch: _Batch, length: int) -> _Written:
        """All rows advance together, and a row's prompt overrides its draws. So no row needs padding."""
        rows, runner = len(batch.prompts), self._runner.load(self._device)
        tokens, surprise = torch.full((rows, length), -1), torch.zeros(rows)
        for row, prompt in zip(tokens, batch.prompts, strict=True):
            row[: len(prompt.tokens)] = torch.tensor(prompt.tokens)
        is_drawn = tokens < 0
        draws = torch.rand(rows, length, generator=torch.Generator().manual_seed(batch.numbers.start))
        # A document must stay of its kind, so it never ends. A chat goes on with turns of the model's own.
        documents = torch.tensor([[not prompt.is_chat] for prompt in batch.prompts]).nonzero()[:, :1]
        ends = torch.tensor([each for each in runner.end_tokens if each < runner.vocabulary_size]).long()
        step = self._generator.start(length)
        for position in range(1, length):
            logits = step(tokens[:, position - 1])
            logits[documents, ends] = -math.inf
            drawn, log_probs = _draw(logits, draws[:, position].to(logits.device))
            tokens[:, position] = torch.where(is_drawn[:, position], drawn.cpu(), tokens[:, position])
            surprise -= log_probs.cpu() * is_drawn[:, position]
            self._advance(rows / (length - 1))
        return _Written(tokens.numpy(), (surprise / is_drawn.sum(1).clamp(min=1)).numpy())

    def close(self) -> None:
        self._generator.close()


def _open_writer(source: Source, device: str | None, _: slice, job: Job) -> _Writer:
    return _Writer(ModelRunner(source, job), device, lambda _: None)


def _draw(logits: torch.Tensor, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a token for each row of logits, and its log-probability. `draws` are uniform in [0, 1)."""
    rows = max(1, _LOGITS_AT_ONCE // logits.shape[1]) if logits.is_cpu else len(logits)
    tokens, probs = [], []
    for part, draw in zip(logits.split(rows), draws.split(rows), strict=True):
        weights = torch.threshold_(part.sub_(part.amax(1, keepdim=True)).exp_(), _LEAST_LIKELY, 0)
        sums = weights.cumsum(1)
        tokens.append(torch.searchsorted(sums, (1 - draw[:, None]) * sums[:, -1:]))
        probs.append(weights.gather(1, tokens[-1]) / sums[:, -1:])
    return torch.cat(tokens)[:, 0], torch.cat(probs)[:, 0].log()
