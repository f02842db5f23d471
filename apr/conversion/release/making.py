"""Making a release: finding what is finished, writing the rest, measuring, and describing it all."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from apr.conversion.calibrate import calibrated_together
from apr.conversion.prepared import Prepared
from apr.conversion.release.card import Contents, model_card
from apr.conversion.release.digests import Checksums, key_of, sha256_of_files
from apr.conversion.release.folder import Entry, Folder, Quality, opened_folder
from apr.conversion.release.ladder import Item, Ladder, calibrated_groups, plan_ladder
from apr.conversion.release.pool import TensorPool
from apr.conversion.release.settings import Sample, Settings
from apr.conversion.report import Report
from apr.conversion.targets import check_local
from apr.errors import needs_extra, some_of
from apr.formats.opening import open_source
from apr.storage.sinks import AtomicFile
from apr.tensors.job import Job, LayerProgress
from apr.tensors.options import Access
from apr.tensors.source import Source

_CHECKSUMS, _README, _PLOT = "SHA256SUMS", "README.md", "quality.png"
_FILES_AT_ONCE, _ON_A_CLUSTER = 4, 16  # Writing or hashing one file keeps only one thread busy.


class Outcome(NamedTuple):
    paths: list[str]  # of every file of the release
    models: Mapping[str, Entry]  # by label, the largest first
    notes: list[str]
    warnings: list[str]


def make_release(
    source: Source,
    origin: str,
    path: str,
    settings: Settings,
    *,
    job: Job,
    executor: Executor | None,
    on_step: Callable[[str], object],
    on_layer: LayerProgress,
) -> Outcome:
    """`origin` is the source as it was given."""
    check_local(path)
    ladder = plan_ladder(source, origin, path, settings, job.threads, executor)
    if settings.evaluation:
        _check_text(source, settings.evaluation, job)
    with opened_folder(path, sync=settings.sync) as folder:
        release = _Release(source, ladder, settings, folder, job, executor, on_step)
        missing = release.find_missing()
        release.write(missing, on_layer)
        if settings.evaluation:
            release.measure(settings.evaluation)
        return release.describe()


def _check_text(source: Source, sample: Sample, job: Job) -> None:
    """What would stop the measuring should not show only after the files are made."""
    with needs_extra("plot", "the plot of a release's quality"):
        import apr.evaluation.plot  # noqa: F401
    with needs_extra("torch", "measuring a release"):
        from apr.calibration.decoder import Decoder
        from apr.evaluation.divergence import DEFAULT_TOKENS
    Decoder(source, Job(job.threads)).read(sample.text, sample.tokens or DEFAULT_TOKENS)


class _Release:
    def __init__(
        self,
        source: Source,
        ladder: Ladder,
        settings: Settings,
        folder: Folder,
        job: Job,
        executor: Executor | None,
        on_step: Callable[[str], object],
    ) -> None:
        self._source, self._ladder, self._settings, self._folder = source, ladder, settings, folder
        self._job, self._executor, self._say = job, executor, on_step
        self._names = [*ladder.items, *filter(None, [ladder.imatrix])]
        self._models = [name for name in ladder.items if name != ladder.projector]
        self._checksums = Checksums()
        self._notes = list(ladder.notes)
        self._remarks: dict[tuple[str, str], list[str]] = defaultdict(list)  # the labels that each is about

    def find_missing(self) -> list[str]:
        """The names that no earlier run has finished from this source, with these options."""
        folder = self._folder
        for name in self._names:
            folder.check_free(name)
        whole = [name for name in self._names if name in folder.entries and folder.looks_whole(name)]
        if whole:
            self._say("Checking the files that are there")
        whole = [name for name in whole if folder.entries[name].key == self._key(name)]
        files = {path: file for name in whole for path, file in folder.entries[name].files.items()}
        damaged = {
            path for path, digest in self._sha256(files, self._job).items() if digest != files[path].sha256
        }
        kept = [name for name in whole if not damaged.intersection(folder.entries[name].files)]
        if kept:
            self._notes.append(f"an earlier run had finished {some_of(kept)}")
        return [name for name in self._names if name not in kept]

    def write(self, names: Collection[str], on_layer: LayerProgress) -> None:
        items = {name: item for name, item in self._ladder.items.items() if name in names}
        plain = {name: item.prepared for name, item in items.items() if not item.calibrated}
        pool = TensorPool(os.path.join(self._folder.work, "tensors"), plain, self._checksums, self._job)
        self._folder.check_space(self._peak_size(items, pool))
        if plain:
            self._say(f"Encoding the tensors of {len(plain)} file{'s' * (len(plain) > 1)}")
            pool.encode(self._source, self._job, self._executor)
            for batch in self._batches(plain):
                self._write_models({name: plain[name]._replace(encoded=pool.encoded(name)) for name in batch})
                for name in batch:
                    pool.forget(name)
        imatrix = self._ladder.imatrix if self._ladder.imatrix in names else None
        groups = list(calibrated_groups(items))
        for group in groups or ([{}] if imatrix else []):
            self._calibrate(group, imatrix, on_layer)
            imatrix = None

    def _peak_size(self, items: Mapping[str, Item], pool: TensorPool) -> int:
        """Tensors wait in the work folder until their files are written."""
        sizes = {name: item.prepared.size() for name, item in items.items()}
        used = peak = pool.missing_size
        freed = pool.freed_sizes()
        for batch in self._batches(freed):
            used += sum(sizes[name] for name in batch)
            peak, used = max(peak, used), used - sum(freed[name] for name in batch)
        return max(peak, used + 2 * sum(sizes[name] for name, item in items.items() if item.calibrated))

    def _calibrate(
        self, models: Mapping[str, Prepared], imatrix: str | None, on_layer: LayerProgress
    ) -> None:
        folder = self._folder
        paths = {name: os.path.join(folder.work, key_of(name)) for name in models}
        with ExitStack() as stack, ExitStack() as writing:
            sink = None
            if imatrix:
                folder.begin(imatrix)
                sink = writing.enter_context(AtomicFile(folder / imatrix, sync=self._settings.sync))
            by_path = {paths[name]: model for name, model in models.items()}
            like = next(iter(models.values()), None) or self._first_calibrated().prepared
            done = stack.enter_context(calibrated_together(like, by_path, on_layer, sink))
            writing.close()
            if imatrix:
                folder.finish(imatrix, self._key(imatrix), self._sha256([imatrix], self._job))
            for batch in self._batches(models):
                self._write_models({name: done[paths[name]] for name in batch})

    def _batches(self, names: Iterable[str]) -> list[list[str]]:
        listed, size = (
            list(names),
            _ON_A_CLUSTER if self._executor else min(_FILES_AT_ONCE, self._job.threads),
        )
        return [listed[first : first + size] for first in range(0, len(listed), size)]

    def _write_models(self, models: Mapping[str, Prepared]) -> None:
        """Side by side. Each is hashed while it is still in the page cache."""
        stopped = threading.Event()

        def go_on(*_: int) -> None:
            if stopped.is_set():
                raise CancelledError

        def write(name: str) -> dict[str, str]:
            request, job = models[name].request, Job(max(1, self._job.threads // len(models)), go_on)
            request.target.write(models[name].encoded, request.output, job)
            return self._sha256(self._folder.files_of(name), job)

        for name in models:
            self._say(f"Writing {name}")
            self._folder.begin(name)
        with ThreadPoolExecutor(len(models)) as threads:
            try:
                for name, digests in zip(models, threads.map(write, models), strict=True):
                    report = models[name].report(None, 0)
                    self._folder.finish(name, self._key(name), digests, report.bits_per_weight)
                    self._remark(self._ladder.items[name].label, report)
            finally:
                stopped.set()

    def _remark(self, label: str, report: Report) -> None:
        notes = [*report.notes]
        if share := report.fallback_share:
            notes.append(f"{share:.0%} of the weights fell back to a type that fits their rows")
        for kind, lines in (("note", notes), ("warning", report.warnings)):
            for line in lines:
                self._remarks[kind, line].append(label)

    def measure(self, sample: Sample) -> None:
        from apr.evaluation.divergence import evaluate_sources

        key, entries = key_of(sample.key), (self._folder.entries[name] for name in self._models)
        lacking = [entry for entry in entries if entry.quality is None or entry.quality.key != key]
        if not lacking:
            return
        self._say("Measuring the loss")
        with ExitStack() as stack:
            paths = (self._folder / next(iter(entry.files)) for entry in lacking)
            models = [stack.enter_context(closing(open_source(path, Access()))) for path in paths]
            original, *found = evaluate_sources(self._source, models, sample.text, sample.tokens, self._job)
        for entry, own in zip(lacking, found, strict=True):
            entry.quality = Quality(key, replace(own, name=next(iter(entry.files))), original.perplexity)
        self._folder.save()

    def describe(self) -> Outcome:
        """Write the checksums, the plot and the card."""
        folder, ladder, settings = self._folder, self._ladder, self._settings
        entries = {name: folder.entries[name] for name in self._names}
        if not settings.evaluation:
            entries = {
                name: Entry(each.key, each.files, each.bits_per_weight) for name, each in entries.items()
            }
        ordered = sorted(self._models, key=lambda name: -entries[name].size)
        models = {ladder.items[name].label: entries[name] for name in ordered}
        files = {path: file for entry in entries.values() for path, file in entry.files.items()}
        sums = "".join(f"{files[path].sha256}  {path}\n" for path in sorted(files))
        pages = {_CHECKSUMS: folder.write_page(_CHECKSUMS, sums.encode())}
        if measured := [entry.quality.own for entry in models.values() if entry.quality]:
            from apr.evaluation.plot import draw

            pages[_PLOT] = folder.write_page(_PLOT, draw(measured, list(models), ladder.identity.stem, "png"))
        companions = (entries[name] if name else None for name in (ladder.projector, ladder.imatrix))
        contents = Contents(models, next(companions), next(companions), pages[_CHECKSUMS], pages.get(_PLOT))
        pages[_README] = folder.write_page(_README, model_card(ladder.identity, settings, contents).encode())
        folder.remove_pages(keep=pages.values())
        folder.save()

        notes = [*self._notes, *self._remarks_of("note")]
        notes += [f"{usual} is yours, so apr's is {name}" for usual, name in pages.items() if usual != name]
        if others := [name for name in folder.entries if name not in entries and folder.files_of(name)]:
            notes.append(
                f"left as they are, and not listed, since they were not asked for: {some_of(others)}"
            )
        paths = [folder / name for name in (*files, *pages.values())]
        return Outcome(paths, models, notes, list(self._remarks_of("warning")))

    def _remarks_of(self, wanted: str) -> Iterator[str]:
        for (kind, line), labels in self._remarks.items():
            if kind == wanted:
                yield line if set(labels) >= self._model_labels() else f"{', '.join(labels)}: {line}"

    def _model_labels(self) -> set[str]:
        return {self._ladder.items[name].label for name in self._models}

    def _key(self, name: str) -> str:
        """A digest of all that decides an entry's bytes. The first call for a source may read all of it."""
        item = self._ladder.items.get(name) or self._first_calibrated()._replace(label="imatrix")
        source = self._checksums.of_source(item.prepared.mapped, self._job)
        text = self._settings.calibration.key if item.calibrated and self._settings.calibration else None
        return key_of(source, item.label, text, self._settings.file_key if name in self._models else None)

    def _first_calibrated(self) -> Item:
        return next(item for item in self._ladder.items.values() if item.calibrated)

    def _sha256(self, names: Collection[str], job: Job) -> dict[str, str]:
        paths = [self._folder / name for name in names]
        return dict(zip(names, sha256_of_files(paths, job, self._executor, self._source), strict=True))
