"""Comparing models with a reference: the text, and running language models side by side on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apr.constants import GIB
from apr.errors import UsageError, needs_extra
from apr.evaluation import in_llama_cpp
from apr.evaluation.agreement import compare_vectors
from apr.evaluation.divergence import Scores, check_alive, score, summarize
from apr.evaluation.result import LLAMA_CPP, TORCH, Evaluation, token_limit
from apr.evaluation.running import Advance, RunningModel, scored_positions
from apr.evaluation.runtimes import Choice, as_reference, naming_model_in_errors, open_model, runtime_of
from apr.evaluation.same_tokens import check_task, check_token_ids, check_vocabulary
from apr.runner.passages import Task
from apr.storage.watch import watching
from apr.tensors.job import Job
from apr.tensors.source import Source
from apr.tensors.steps import Activity
from apr.tensors.team import Hardware, team_for
from apr.texts.sequences import SEQUENCE_LENGTH, Sequences, Text

_WRITING_PASSES = 2  # Writing a text takes about as long as this many passes over it.


@watching()
def evaluate_sources(
    reference: Source,
    candidates: Sequence[Source],
    text: Text | None,
    tokens: int | None,
    job: Job,
    hardware: Hardware,
    runtime: str | None = None,
    needs_kl: bool = False,
) -> list[Evaluation]:
    """Return the reference's own Evaluation, and then each candidate's.

    Without a `text`, a language model writes one, and other models get apr's seeds. Without a `runtime`,
    llama.cpp runs the GGUF files if it is installed, and torch runs the rest. `needs_kl` refuses a model
    that has no KL divergence.
    """
    for source in (reference, *candidates):
        source.watch()
    chosen = [(candidate, runtime_of(candidate, runtime)) for candidate in candidates]
    in_llama = [candidate for candidate, runtime in chosen if runtime == LLAMA_CPP]
    groups = list(_groups(chosen, most_bytes=max(reference.size, GIB)))
    first = as_reference(reference, beside_llama_cpp=bool(in_llama))
    with closing(open_model(first, job, hardware.device)) as running:
        limit, length = token_limit(text, tokens), _length(running, in_llama)
        if needs_kl:
            _check_has_kl(running)
        if running.task is not Task.PREDICT:
            return compare_vectors(running, chosen, running.read_passages(text, limit, length), job, hardware)
        writing = _WRITING_PASSES if text is None else 0
        with _planned_text(running, text, limit, length, job, hardware) as make_text:
            advance = job.steps.counter(Activity.EVALUATING, writing + len(candidates) + len(groups))
            sequences = make_text(lambda work: advance(writing * work))
        count, kinds = len(sequences.tokens), [sample.kind for sample in sequences.samples]
        here = partial(_Share, running, sequences, sequences.tokens, job, hardware.device, advance)
        there = partial(_open_share, first, sequences, hardware.device)
        with team_for(hardware.client, count, here, there) as team:
            compared = []
            for group in groups:
                by_model = zip(*team.ask(_Share.compare, group), strict=True)
                scores = ([each for share in shares for each in share] for shares in by_model)
                models = zip((first, *group), scores, strict=True)
                compared.append([summarize(*choice, own, kinds) for choice, own in models])
                advance(1 + len(group) if hardware.client else 0)
    return [compared[0][0], *(result for _, *results in compared for result in results)]


def check_measurable(
    reference: Source,
    gguf: bool,
    text: Text | None,
    tokens: int | None,
    job: Job,
    hardware: Hardware,
    needs_kl: bool,
) -> str:
    """Return the runtime for files that are yet to be written, or raise what would stop it later."""
    beside_llama_cpp = gguf and in_llama_cpp.is_installed()
    choice = as_reference(reference, beside_llama_cpp=beside_llama_cpp)
    with closing(open_model(choice, job, hardware.device)) as running:
        limit, length = token_limit(text, tokens), _length(running, [])
        if needs_kl:
            _check_has_kl(running)
        if running.task is not Task.PREDICT:
            running.read_passages(text, limit, length)
        else:
            with _planned_text(running, text, limit, length, job, hardware):
                pass
    return LLAMA_CPP if beside_llama_cpp else TORCH


def _check_has_kl(reference: RunningModel) -> None:
    if reference.task is not Task.PREDICT:
        raise UsageError(
            "--max-kl is for language models; an embedding model or a reranker has no KL divergence"
        )


def _groups(chosen: Sequence[Choice], most_bytes: int) -> Iterator[list[Choice]]:
    """Split the models into those that run side by side. llama.cpp holds each of its models whole."""
    group: list[Choice] = []
    held = 0
    for source, runtime in chosen:
        size = source.size if runtime == LLAMA_CPP else 0
        if held and held + size > most_bytes:
            yield group
            group, held = [], 0
        group.append((source, runtime))
        held += size
    yield group


def _length(reference: RunningModel, in_llama: Sequence[Source]) -> int:
    """Return the length of sequences that fit the context of every model."""
    files = [*in_llama, reference.source] if reference.runtime == LLAMA_CPP else in_llama
    return min([SEQUENCE_LENGTH, *filter(None, map(in_llama_cpp.declared_context, files))])


@contextmanager
def _planned_text(
    reference: RunningModel, text: Text | None, limit: int, length: int, job: Job, hardware: Hardware
) -> Iterator[Callable[[Advance], Sequences]]:
    """Read the text, or check that the reference can write one. Yield the function that then gives it."""
    if text is not None:
        sequences = reference.read(text, limit, length)
        yield lambda _: sequences
        return
    with needs_extra("torch", "having the model write a text, for lack of --text,"):
        from apr.evaluation.in_torch import TorchModel

    # It writes in torch, so the text is the same whichever runtime then scores it.
    with ExitStack() as stack:
        if not isinstance(reference, TorchModel):
            reference = stack.enter_context(closing(TorchModel(reference.source, job, hardware.device)))
        yield partial(reference.write, reference.sampler(limit, length), hardware)


class _Share(NamedTuple):
    """Scores `tokens`, which are some or all of the `sequences`."""

    reference: RunningModel
    sequences: Sequences
    tokens: NDArray[np.int64]
    job: Job
    device: str | None
    advance: Advance

    def compare(self, group: Sequence[Choice]) -> list[list[Scores]]:
        """Run the reference and the group one sequence at a time, so that no logits need to be stored."""
        with ExitStack() as stack:
            models = [self.reference]
            for source, runtime in group:
                with naming_model_in_errors(source):
                    model = stack.enter_context(closing(open_model((source, runtime), self.job, self.device)))
                    check_task(self.reference, model)
                    check_vocabulary(self.reference, model)
                    if runtime == LLAMA_CPP:
                        check_token_ids(self.reference, model, self.sequences)
                model.drop_tokenizer()
                models.append(model)

            runs = [model.logits(self.tokens, self.advance) for model in models]
            scores: list[list[Scores]] = [[] for _ in models]
            for tokens in self.tokens:
                next_tokens, expected = tokens[1:][scored_positions(len(tokens))], None
                for model, run, model_scores in zip(models, runs, scores, strict=True):
                    with naming_model_in_errors(model.source):
                        logits = next(run)
                        check_alive(logits, model)
                    expected = logits if expected is None else expected
                    model_scores.append(score(expected, logits, next_tokens))
                    del logits
            return scores


def _open_share(
    reference: Choice, sequences: Sequences, device: str | None, numbers: slice, job: Job
) -> _Share:
    return _Share(
        open_model(reference, job, device), sequences, sequences.tokens[numbers], job, device, lambda _: None
    )
