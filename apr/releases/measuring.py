"""Measuring a release's files against its source, and keeping out those that turn out not to work."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from apr.conversion.write import write
from apr.errors import AprError, ModelTypeError, QuantizationError, missing_extra
from apr.formats.opening import open_source
from apr.releases.folder import Contents, Folder
from apr.releases.ladder import Ladder
from apr.releases.pages import PLOT, can_plot
from apr.releases.record import Entry, Measurement
from apr.releases.settings import TextSample
from apr.tensors.job import Job
from apr.tensors.options import Access


def runtime_for(ladder: Ladder, contents: Contents) -> str | None:
    """Return the runtime that will measure, or None without a text. Raise now what would stop it later."""
    if (ladder.settings.asks_to_measure or PLOT in contents.record.pages) and not can_plot():
        raise missing_extra("plot", "the plot of a release's quality", "matplotlib")
    if (sample := ladder.settings.evaluation) is None:
        return None
    from apr.evaluation.evaluate import check_measurable

    is_gguf, needs_kl = ladder.settings.format == "gguf", ladder.settings.max_kl is not None
    job = Job(ladder.job.threads)
    return check_measurable(
        ladder.reference, is_gguf, sample.text, sample.tokens, job, ladder.hardware, needs_kl
    )


def measure_files(
    folder: Folder, names: Sequence[str], ladder: Ladder, runtime: str, on_step: Callable[[str], object]
) -> None:
    """Measure each model of this format that has no figures from this text and runtime yet.

    A calibrated file is measured beside a plain one of its recipe or size, which is then thrown away.
    """
    settings, sample = ladder.settings, ladder.settings.evaluation
    assert sample

    def lacks_figures(entry: Entry) -> bool:
        if entry.order is None or (entry.order.kind, entry.order.format) != ("model", settings.format):
            return False
        return entry.measurement is None or entry.measurement.conditions[:2] != (sample.record, runtime)

    entries = ((name, folder.entries[name]) for name in names)
    unmeasured = {folder / next(iter(entry.present)): name for name, entry in entries if lacks_figures(entry)}
    twins = {}  # the plain file's path, by that of the calibrated one
    for path, name in unmeasured.items():
        if twin := _write_twin(folder.entries[name], folder, ladder, on_step):
            twins[path] = twin
    failure: AprError | None = None
    while unmeasured:
        on_step(f"Measuring the loss in {runtime}")
        by_path = {path: folder.entries[name] for path, name in unmeasured.items()}
        try:
            _measure_together(by_path, twins, sample, ladder)
            folder.save()
            break
        except (QuantizationError, ModelTypeError) as error:  # dead logits, or other token ids
            if error.model in twins.values():  # Plain rounding can fail where calibration does not.
                twins = {path: twin for path, twin in twins.items() if twin != error.model}
                continue
            if error.model not in unmeasured or folder.entries[unmeasured[error.model]].edited:
                raise
            hidden = _withdraw(folder, unmeasured.pop(error.model))
            error.args = (f"{error}. It is taken out of the release, and is now {hidden}",)
            failure = failure or error
    if failure:
        raise failure


def _write_twin(entry: Entry, folder: Folder, ladder: Ladder, on_step: Callable[[str], object]) -> str | None:
    """Write a plain file of a calibrated entry's recipe or size into the work folder, and return its path."""
    if (order := entry.order) is None or order.calibration is None or entry.edited:
        return None
    name = f"plain-{order.label}.{order.format}"
    if (twin := ladder.plain_twin(name, order)) is None:
        return None
    on_step(f"Rounding {order.label} plainly, to compare")
    write(twin.encoded().encoded, twin.request)
    return os.path.join(folder.staging, name)


def _measure_together(
    entries: Mapping[str, Entry], twins: Mapping[str, str], sample: TextSample, ladder: Ladder
) -> None:
    from apr.evaluation.evaluate import evaluate_sources

    paths = [*entries, *(twins[path] for path in entries if path in twins)]
    with ExitStack() as stack:
        models = [stack.enter_context(closing(open_source(path, Access()))) for path in paths]
        reference, *found = evaluate_sources(
            ladder.reference, models, sample.text, sample.tokens, ladder.job, ladder.hardware
        )
    # The folder's path is private.
    public = {
        path: replace(each, name=os.path.basename(path)) for path, each in zip(paths, found, strict=True)
    }
    for path, entry in entries.items():
        plain = public[twins[path]] if path in twins else None
        entry.measurement = Measurement(
            sample.record, public[path], reference.runtime, reference.perplexity, plain
        )


def _withdraw(folder: Folder, name: str) -> str:
    """Set an entry's files aside, and return the new name of the first."""
    hidden = [folder.set_aside(path) for path in folder.entries.pop(name).files]
    folder.save()
    return hidden[0]
