"""The `apr eval` command."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace

import click

from apr.byte_sizes import format_size
from apr.cli.cluster import connected
from apr.cli.flags import device_flag, text_option, threads_flag
from apr.cli.gate import above_limit, exit_if_failed, max_kl_flag, verdict_as_json
from apr.cli.output import printable, say, say_json, say_table
from apr.cli.progress import progress_bar
from apr.cli.reading import Reading, json_flag, reading_flags
from apr.errors import needs_extra
from apr.evaluation.result import RUNTIMES, Evaluation
from apr.storage.sinks import AtomicFile
from apr.storage.urls import public_name
from apr.tensors.job import Job
from apr.tensors.team import Hardware

_AGREEMENTS = {  # Each column has its field of Evaluation, and its format.
    "Cosine": ("cosine", ".5f"),
    "Lowest": ("cosine_lowest", ".5f"),
    "Same neighbours": ("same_neighbours", ".1%"),
    "Rank agreement": ("rank_agreement", ".1%"),
}


@click.command(short_help="Measure how much quantized models lose.")
@click.argument("reference")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@text_option(help="A text file, a data set or a folder of them. By default REFERENCE writes one.")
@click.option(
    "--tokens", metavar="N", type=int, help="At most this many; by default 32,768 of a TEXT, or else 10,240."
)
@click.option(
    "--runtime",
    type=click.Choice(RUNTIMES, False),
    help="What runs the models. By default llama.cpp runs GGUF files, if apr's llama extra is installed.",
)
@click.option("--plot", metavar="FILE", help="Draw the loss against size, as .png, .svg or .pdf.")
@max_kl_flag
@device_flag
@click.option("--cluster", metavar="ADDRESS", help="Have a Dask cluster run the models.")
@threads_flag
@reading_flags
@json_flag
def eval(
    reference: str,
    models: tuple[str, ...],
    *,
    text: str | None,
    tokens: int | None,
    runtime: str | None,
    plot: str | None,
    max_kl: float | None,
    device: str | None,
    cluster: str | None,
    threads: int | None,
    reading: Reading,
    as_json: bool,
) -> None:
    """Compare each MODEL's predictions with those of REFERENCE, usually the unquantized model.

    Each is an .apr or GGUF file, a Hugging Face folder or hf://owner/name. Gives the KL divergence, how
    often the most likely token is the same, and the perplexity. For an embedding model it gives the cosine
    and the agreement of neighbours, and for a reranker that of its ranks. Give no TEXT that calibration has
    seen.
    """
    with ExitStack() as stack:
        if plot is not None:  # A bad path or a missing package should not show only after the work.
            with needs_extra("plot", "--plot"):
                from apr.evaluation.plot import draw, format_of

            kind, sink = format_of(plot), stack.enter_context(AtomicFile(plot, sync=False))
        sources = []
        for path in (reference, *models):
            source, _ = reading.open(path, needs_key=True, only_if_encrypted=True)
            sources.append(replace(stack.enter_context(closing(source)), name=public_name(path)))
        with connected(cluster) as executor, progress_bar("Evaluating", in_bytes=False) as progress:
            from apr.evaluation.evaluate import evaluate_sources

            job, hardware = Job(threads, progress), Hardware.of(device, executor)
            baseline, *results = evaluate_sources(
                sources[0], sources[1:], text, tokens, job, hardware, runtime, needs_kl=max_kl is not None
            )
        if plot is not None:
            names = [source.name for source in sources]
            sink.write_at(0, draw(results, _short_names(names[1:]), _short_names(names[:1])[0], kind))
    failed = above_limit(results, max_kl)
    if as_json:
        say_json({"models": list(map(evaluation_as_json, results))} | verdict_as_json(failed, max_kl))
    elif baseline.kl is None:
        _show_agreement(baseline, results, has_text=text is not None)
    else:
        _show(baseline, results)
    exit_if_failed(failed, max_kl)


def _short_names(paths: Sequence[str]) -> list[str]:
    """Return the last part of each path, or the whole paths if those parts are not distinct."""
    names = [os.path.basename(path.rstrip("/" + os.sep)) for path in paths]
    return list(map(printable, names if len(set(names)) == len(set(paths)) else paths))


def evaluation_as_json(result: Evaluation) -> dict[str, object]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in (asdict(result) | {"quality": result.quality}).items()
    }


def _show_agreement(reference: Evaluation, results: Sequence[Evaluation], *, has_text: bool) -> None:
    columns = {title: each for title, each in _AGREEMENTS.items() if getattr(reference, each[0]) is not None}

    def row(result: Evaluation) -> list[str]:
        figures = [format(getattr(result, name), spec) for name, spec in columns.values()]
        return _row(result, reference, [""] * len(figures) if result is reference else figures)

    titles = "Size", "Bits", *columns
    say_table((*titles, "Runtime", "Model"), map(row, (reference, *results)), ">" * len(titles) + "<")
    say(f"Scored {reference.tokens:,} tokens.")
    if not has_text:
        say("The text was short lines that ship with apr. Real text can give other figures: try --text.")


def _row(result: Evaluation, reference: Evaluation, figures: Sequence[str]) -> list[str]:
    name = f"{result.name} (reference)" if result is reference else result.name
    return [format_size(result.size), f"{result.bits_per_weight:.2f}", *figures, result.runtime, name]


def _show(reference: Evaluation, results: Sequence[Evaluation]) -> None:
    def row(result: Evaluation) -> list[str]:
        divergences = (result.kl, result.kl_error, result.kl_median, result.kl_99)
        losses = ["-" if value is None or math.isnan(value) else f"{value:.5f}" for value in divergences]
        losses += f"{result.same_top:.1%}", str(result.quality)
        losses = [""] * len(losses) if result is reference else losses
        return _row(result, reference, [*losses, f"{result.perplexity:.3f}"])

    titles = "Size", "Bits", "Mean KL", "+/-", "Median", "99%", "Same top", "Quality", "Perplexity"
    say_table((*titles, "Runtime", "Model"), map(row, (reference, *results)), ">" * len(titles) + "<")
    if kinds := list(reference.kl_by_kind):
        say()
        say("Mean KL for each kind of text:")
        rows = ([*(f"{each.kl_by_kind[kind]:.5f}" for kind in kinds), each.name] for each in results)
        say_table((*map(str.capitalize, kinds), "Model"), rows, ">" * len(kinds))
    say(f"Scored {reference.tokens:,} tokens: the second half of each sequence.")
    if reference.own_text:
        say("The text was the model's own. Real text can give other figures: --text measures on yours.")
