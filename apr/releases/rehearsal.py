"""A release's dry run: the files that it would write, and what that would take."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from apr.conversion.calibrate import Scope
from apr.conversion.estimate import estimate
from apr.conversion.measure import Measurements, measure
from apr.conversion.plan import Planner
from apr.conversion.report import Estimate
from apr.releases.folder import Contents, check_room
from apr.releases.ladder import Item, Ladder
from apr.releases.measuring import runtime_for
from apr.releases.survey import Survey
from apr.storage.sinks import MemorySink


class PlannedFile(NamedTuple):
    name: str  # without shard numbers
    size: int | None  # a calibrated target size has its limit, and an importance matrix None
    kept: bool  # whether the folder has it already


class Rehearsal(NamedTuple):
    files: list[PlannedFile]
    estimate: Estimate  # of making the files, without measuring them
    notes: list[str]


def rehearse(ladder: Ladder) -> Rehearsal:
    """Refuse what `make_release` would, short of faults in the weights' values, and change nothing."""
    contents = Contents(ladder.path)
    notes = (
        ["measuring the files takes more time than is given here"] if runtime_for(ladder, contents) else []
    )
    survey = Survey(contents, ladder)
    files = []
    for name, item in ladder.items.items():
        if name in survey.kept:
            files.append(
                PlannedFile(name, sum(f.size for f in contents.entries[name].present.values()), True)
            )
        else:
            files.append(PlannedFile(name, None if item.kind == "imatrix" else item.size(), False))
    size, path = sum(file.size or 0 for file in files if not file.kept), Path(ladder.path).absolute()
    check_room(str(next(each for each in (path, *path.parents) if each.exists())), size)

    items = [ladder.items[name] for name in survey.missing if ladder.items[name].kind != "imatrix"]
    jobs = [_plain_estimate(item) for item in items if not item.calibrated]
    if calibrated := [item for item in items if item.calibrated]:
        jobs.append(_calibrated_estimate(calibrated))
    memory, disk = max((job.memory for job in jobs), default=0), max([size, *(job.disk for job in jobs)])
    total = Estimate(sum(job.seconds for job in jobs), memory, disk)
    return Rehearsal(files, total, [*ladder.notes, *survey.notes, *notes])


def _plain_estimate(item: Item) -> Estimate:
    mapped, plan, encoded, importance = item.encoded()
    return estimate(mapped, plan, encoded, Measurements(importance), item.request.job.threads)


def _calibrated_estimate(items: Sequence[Item]) -> Estimate:
    """Estimate one calibration for all the items, with the types of the middle one."""
    item = items[len(items) // 2]
    model, request = item.model, replace(item.request, output=MemorySink())  # The folder may not exist.
    others = (each.request for each in items if each.model is model)
    with measure(model.unpacked, model.mapped, request, *others, scope=Scope(files=len(items))) as measured:
        assert measured.calibrator
        encoded = item.encoded(Planner(model.mapped, measured)).encoded
        return measured.calibrator.estimate(measured.calibrator.rehearse(encoded))
