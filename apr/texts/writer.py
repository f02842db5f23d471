"""Having a model continue a batch of prompts, with seeded draws."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from apr.runner.device import CPU, choose_device
from apr.runner.generating import Step, TokenGenerator
from apr.runner.model import ModelRunner
from apr.runner.step_cache import cache_size
from apr.storage.machine import memory_limit
from apr.tensors.job import Job
from apr.tensors.source import Source
from apr.texts.prompts import Prompt

_LEAST_LIKELY = 1e-4  # A token is drawn only if it is this likely beside the likeliest (min-p sampling).
_MEMORY_SHARE = 1 / 4  # of the machine's memory, for the matrices
_LOGITS_AT_ONCE = 1 << 19  # They stay in the second-level cache.


class Batch(NamedTuple):
    """Prompts that are continued side by side. Its numbers among all prompts seed the random draws."""

    numbers: range
    prompts: list[Prompt]

    @property
    def label(self) -> str:
        return f"samples {self.numbers.start} to {self.numbers.stop}"


class Written(NamedTuple):
    tokens: NDArray[np.int64]  # a row for each prompt
    surprise: NDArray[np.float32]  # each row's mean negative log-probability


def room_for_matrices() -> int:
    return int(_MEMORY_SHARE * memory_limit())


def row_memory(runner: ModelRunner, length: int) -> int:
    """Return about the bytes that each row of a batch takes: its keys and values, and its logits."""
    return cache_size(runner, length) + 8 * runner.vocabulary_size


class Writer:
    """Continues batches of prompts. It loads the model only once there is a batch to write."""

    def __init__(self, runner: ModelRunner, device: str | None, advance: Callable[[float], object]) -> None:
        self._runner, self._device, self._advance = runner, device, advance
        self._generator: TokenGenerator | None = None
        self._rows_on_gpu = 0  # at once

    @classmethod
    def on_worker(cls, source: Source, device: str | None, _: slice, job: Job) -> "Writer":
        return cls(ModelRunner(source, job), device, lambda _: None)

    def write(self, batch: Batch, length: int) -> Written:
        rows = len(batch.prompts)
        self._generator = generator = self._generator or self._open(rows, length)
        tokens = torch.full((rows, length), -1)
        for row, prompt in zip(tokens, batch.prompts, strict=True):
            row[: len(prompt.tokens)] = torch.tensor(prompt.tokens)
        draws = torch.rand(rows, length, generator=torch.Generator().manual_seed(batch.numbers.start))
        is_chat = torch.tensor([prompt.is_chat for prompt in batch.prompts])
        at_once = self._rows_on_gpu or rows
        parts = zip(tokens.split(at_once), draws.split(at_once), is_chat.split(at_once), strict=True)
        surprise = torch.cat([self._fill(generator.start(length), *part) for part in parts])
        return Written(tokens.numpy(), surprise.numpy())

    def close(self) -> None:
        if self._generator:
            self._generator.close()

    def _open(self, rows: int, length: int) -> TokenGenerator:
        """Load the model. On a GPU, the rows get up to half of the room, and the matrices what is left."""
        runner, gpu_room = self._runner.load(self._device), 0
        if runner.device != CPU:
            usable, per_row = choose_device(runner.device.type, 0).room, row_memory(runner, length)
            self._rows_on_gpu = max(1, min(rows, usable // 2 // per_row))
            gpu_room = usable - self._rows_on_gpu * per_row - runner.layer_memory
        return TokenGenerator(runner, room_for_matrices(), gpu_room)

    def _fill(
        self, step: Step, tokens: torch.Tensor, draws: torch.Tensor, is_chat: torch.Tensor
    ) -> torch.Tensor:
        """Draw each token that is -1, and return each row's surprise.

        All rows advance together, and a row's prompt overrides its draws. So no row needs padding.
        """
        runner, (rows, length) = self._runner, tokens.shape
        is_drawn, surprise = tokens < 0, torch.zeros(rows)
        # A document must stay of its kind, so it never ends. A chat goes on with turns of the model's own.
        documents = (~is_chat).nonzero()
        ends = torch.tensor([each for each in runner.end_tokens if each < runner.vocabulary_size]).long()
        for position in range(1, length):
            logits = step(tokens[:, position - 1])
            logits[documents, ends] = -math.inf
            drawn, log_probs = _draw(logits, draws[:, position].to(logits.device))
            tokens[:, position] = torch.where(is_drawn[:, position], drawn.cpu(), tokens[:, position])
            surprise -= log_probs.cpu() * is_drawn[:, position]
            self._advance(rows / (length - 1))
        return surprise / is_drawn.sum(1).clamp(min=1)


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
