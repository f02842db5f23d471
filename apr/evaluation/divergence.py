"""KL divergence, top-token agreement and perplexity of models beside a reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from apr.calibration.decoder import Decoder
from apr.calibration.streams import Batch
from apr.calibration.text import Text
from apr.calibration.work import Steps, torch_threads
from apr.checkpoints import unpack
from apr.errors import ModelTypeError
from apr.evaluation.result import Evaluation
from apr.storage.watch import watching
from apr.tensors.job import Job
from apr.tensors.source import Source

DEFAULT_TOKENS = 32_768
_ROWS_AT_ONCE = 8  # of logits, so that what is computed from them stays small


class _Scores(NamedTuple):
    """Each is [sequences, scored positions], or one sequence's part of that."""

    kl: NDArray[np.float64]
    same_top: NDArray[np.float64]
    surprise: NDArray[np.float64]  # the negative log probability of the text's next token


@watching()
def evaluate_sources(
    reference: Source, candidates: Sequence[Source], text: Text, tokens: int | None, job: Job
) -> list[Evaluation]:
    """The reference's own Evaluation, and then each candidate's.

    Each model's layers run once, and leave their last hidden states on disk. Logits are made from those, for
    one sequence at a time.
    """
    sources = (reference, *candidates)
    for source in sources:
        source.watch()
    with torch_threads(job), torch.no_grad():
        decoders = [Decoder(reference, job)]
        sequences = decoders[0].read(text, DEFAULT_TOKENS if tokens is None else tokens).tokens
        for candidate in candidates:
            decoders.append(Decoder(candidate, job))
            _check_vocabulary(decoders[0], decoders[-1])
            decoders[-1].tokenizer = None  # It is large, and has no further use.

        streams = [decoder.start(sequences) for decoder in decoders]
        steps = Steps(
            job, len(streams[0].batches) * sum(each.depth + _output_steps(each) for each in decoders)
        )
        for at, decoder in enumerate(decoders):
            for index in range(decoder.depth):
                with decoder.layer(index) as layer:
                    streams[at] = layer.run(streams[at], advance=steps.advance)
        scores = []
        for batches in zip(*(stream.batches for stream in streams), strict=True):
            scores += [_score_sequence(decoders, batches, index) for index in range(len(batches[0].tokens))]
            steps.advance(sum(map(_output_steps, decoders)))
    by_model = np.array(scores, np.float64).transpose(1, 2, 0, 3)
    return [_summary(source, _Scores(*own)) for source, own in zip(sources, by_model, strict=True)]


def _check_vocabulary(reference: Decoder, candidate: Decoder) -> None:
    def refuse(difference: str) -> ModelTypeError:
        return ModelTypeError(
            f"{candidate.name}: its vocabulary is not that of {reference.name}, so their predictions cannot "
            f"be compared: {difference}"
        )

    if candidate.vocabulary_size != reference.vocabulary_size:
        raise refuse(f"it has {candidate.vocabulary_size:,} tokens, not {reference.vocabulary_size:,}")
    if reference.tokenizer is None or candidate.tokenizer is None:
        return
    # Converters respell added tokens, and make up names for unused ones.
    added, theirs = reference.tokenizer.get_added_vocab(), candidate.tokenizer.get_vocab()
    ours = reference.tokenizer.get_vocab()
    if moved := [(at, token) for token, at in ours.items() if token not in added and theirs.get(token) != at]:
        at, token = min(moved)
        raise refuse(
            f"token {at} is {candidate.tokenizer.convert_ids_to_tokens(at)!r:.40}, not {token!r:.40}"
        )


def _output_steps(decoder: Decoder) -> int:
    """The output layer's work on half a sequence, in layers, taking a layer as 12 x width x width weights."""
    width: int = decoder.model.get_output_embeddings().weight.shape[1]
    return 1 + decoder.vocabulary_size // (24 * width)


def _score_sequence(
    decoders: Sequence[Decoder], batches: Sequence[Batch], index: int
) -> list[NDArray[np.float32]]:
    """For each model, the three rows of _Scores.

    As in llama-perplexity, only the second half counts, where each prediction has some context.
    """
    tokens = batches[0].tokens[index : index + 1]
    half = tokens.shape[1] // 2
    following, expected, found = tokens[0, half + 1 :], None, []
    for decoder, batch in zip(decoders, batches, strict=True):
        (logits,) = decoder.logits(tokens, batch.hidden()[index : index + 1], slice(half, -1))
        expected = logits if expected is None else expected
        parts = zip(*(rows.split(_ROWS_AT_ONCE) for rows in (expected, logits, following)), strict=True)
        found.append(torch.cat([_compare(*part) for part in parts], dim=1).cpu().numpy())
        del logits, parts
    return found


def _compare(expected: torch.Tensor, found: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    same_top = expected.argmax(-1) == found.argmax(-1)
    expected, found = expected.log_softmax(-1), found.log_softmax(-1)
    kl = (expected - found).mul_(expected.exp()).sum(-1).clamp(min=0)
    return torch.stack((kl, same_top.float(), -found.gather(-1, following[:, None])[:, 0]))


def _summary(source: Source, scores: _Scores) -> Evaluation:
    stored = [tensor for tensor in source.tensors.values() if not tensor.alias]
    # Neighbouring tokens are not independent, so the error is that of the sequences' means.
    means = scores.kl.mean(axis=1)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(scores.surprise.mean()))
    return Evaluation(
        name=source.name,
        size=source.size,
        bits_per_weight=8 * sum(each.data.size for each in stored) / unpack(source).info().parameters,
        tokens=scores.kl.size,
        kl=float(means.mean()),
        kl_error=float(means.std(ddof=1)) / math.sqrt(len(means)) if len(means) > 1 else math.nan,
        kl_median=float(np.median(scores.kl)),
        kl_99=float(np.percentile(scores.kl, 99)),
        same_top=float(scores.same_top.mean()),
        perplexity=perplexity,
    )
