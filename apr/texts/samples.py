"""A text that the model writes itself: it continues each seed for a few hundred tokens."""

import hashlib
import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from apr.constants import GIB
from apr.runner.generating import packed_size
from apr.runner.model import ModelRunner
from apr.runner.step_cache import cache_keyword, cache_size
from apr.tensors.team import Hardware, Team, team_for
from apr.tensors.work_folder import WorkFolder
from apr.texts.prompts import is_chat_model, prompts
from apr.texts.sequences import Sample, Sequences, check_known, repeated_share, start_for_model
from apr.texts.writer import Batch, Writer, Written, room_for_matrices, row_memory

SAMPLE_LENGTH = 256
OWN_TEXT = "the model's own samples"

_PROMPT_SHARE = 0.7  # of a sample, at most
_SPARE_SHARE = 1 / 16  # So many more samples are written, to take the place of those that are dropped.
_MOST_REPEATED = 0.5  # of a sample that is no loop
_MOST_SURPRISE = 0.6  # of a sample that is no noise, as a share of that of uniformly random tokens
_LOOP_TOKENS = 8
_CACHE_SIZE, _MOST_IN_A_BATCH = GIB, 256
_FEWEST_FOR_SPEED = 48  # rows; with fewer, a step mostly waits for the matrices to come from memory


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
        self._room = room_for_matrices()
        per_row = cache_size(runner, length)
        cache = min(self._room // 2, max(_CACHE_SIZE, _FEWEST_FOR_SPEED * per_row))
        self._most_rows = max(1, min(_MOST_IN_A_BATCH, cache // per_row))
        self.batches = self._next_batches(count + math.ceil(count * _SPARE_SHARE))
        self.labels: list[str] = []  # of what it has saved in a work folder

    @property
    def memory(self) -> int:
        """About the most bytes that writing takes."""
        rows, runner = len(self.batches[0].prompts), self._runner
        per_row = row_memory(runner, self.length)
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
        writer = Writer(self._runner, hardware.device, lambda done: advance(done / rows))
        there = partial(Writer.on_worker, self._runner.source, hardware.device)
        with closing(writer), team_for(hardware.client, len(self.batches), lambda: writer, there) as team:
            rated = list(self._rated(team, self.batches, work))
            if (lacking := self.count - sum(fault <= 1 for fault, _ in rated)) > 0:
                rated += self._rated(team, self._next_batches(min(self.count, 2 * lacking)), work)
        return sorted(_best_first(rated)[: self.count], key=lambda sample: sample.kind)

    def sequences(self, samples: Sequence[Sample], length: int) -> Sequences:
        """Join the samples into sequences. No tokenizer made them, so they have no text to compare ids on."""
        tokens = np.array([sample.tokens for sample in samples], np.int64).reshape(-1, length)
        return Sequences(tokens, hashlib.sha256(tokens.data).hexdigest(), OWN_TEXT, "", self._start, samples)

    def _next_batches(self, count: int) -> list[Batch]:
        parts = math.ceil(count / self._most_rows)
        cuts = [self._taken + math.ceil(count * part / parts) for part in range(parts + 1)]
        self._taken += count
        batches = [
            Batch(numbers, list(itertools.islice(self._prompts, len(numbers))))
            for numbers in itertools.starmap(range, itertools.pairwise(cuts))
        ]
        check_known(self._runner, max(max(each.tokens) for batch in batches for each in batch.prompts))
        return batches

    def _rated(
        self, team: Team[Writer], batches: Sequence[Batch], work: WorkFolder | None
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
            results = team.ask_each(Writer.write, [(batch, self.length) for batch in some])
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


def _best_first(rated: Sequence[tuple[float, Sample]]) -> list[Sample]:
    """Put the faulty samples last. Both before and among those, the kinds of text take turns."""
    turns, ranked = Counter[str](), []
    for fault, sample in sorted(rated, key=lambda pair: max(1, pair[0])):
        turns[sample.kind] += 1
        ranked.append((fault > 1, turns[sample.kind], sample))
    return [sample for *_, sample in sorted(ranked, key=lambda each: each[:2])]


def _as_bytes(written: Written) -> bytes:
    np.savez(file := io.BytesIO(), *written)
    return file.getvalue()


def _read(saved: bytes) -> Written:
    return Written(*np.load(io.BytesIO(saved)).values())
