"""Calibration as the stages see it: a model with its text, and the folder in which finished work waits."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from apr.byte_sizes import format_size
from apr.constants import CALIBRATION_SUFFIX
from apr.conversion.destination import ModelOutput
from apr.conversion.labels import label_calibration
from apr.conversion.report import Estimate
from apr.conversion.request import Request
from apr.dtypes import DTYPES
from apr.errors import QuantizationError, needs_extra, some_of
from apr.planning.plan import Plan
from apr.storage.machine import check_space, memory_limit
from apr.storage.sinks import Sink
from apr.storage.system import memory_in_use
from apr.tensors.source import Source
from apr.tensors.steps import Activity
from apr.tensors.work_folder import WorkFolder

if TYPE_CHECKING:
    from apr.calibration.cost import Cost
    from apr.calibration.encoder import CalibratedEncoder
    from apr.calibration.model import CalibrationModel
    from apr.planning.losses import Sensitivity
    from apr.texts.sequences import Sequences

_SURE_SHARE = 0.8  # A job is refused only if even this share of its estimate would not fit.


class Scope(NamedTuple):
    """How much a calibration serves. The default is one conversion."""

    work_path: str | None = None
    files: int = 1
    evaluated_tokens: int = 0  # on which the files are measured afterwards
    earlier_samples: bytes = b""  # what `samples_file` gave for earlier files, to be used again if it suits


def can_calibrate(mapped: Source, plan: Plan) -> bool:
    """Tell whether the plan rounds any tensor to blocks."""
    changed = (choice.dtype for name, choice in plan.items() if choice.dtype != mapped.tensors[name].dtype)
    return any(DTYPES[dtype].quantized for dtype in changed)


class Calibrator(ExitStack):
    """Measures and rounds one mapped model. It opens nothing, and imports no torch, until it is first used.

    What it finishes waits in a work folder, until the context ends. The folder outlives an interruption or a
    failure to write, so that the same call can resume, unless the output is encrypted.
    """

    def __init__(
        self, unpacked: Source, mapped: Source, request: Request, scope: Scope, measured: list[str]
    ) -> None:
        super().__init__()
        self._source = replace(unpacked, confidential=request.confidential)
        self._mapped, self._request, self._scope, self._measured = mapped, request, scope, measured
        self._work: WorkFolder | None = None
        self._created = time.perf_counter()

    def sensitivities(self) -> dict[str, "Sensitivity"]:
        """Measure what a target size needs. A resumed job reads them back, and so keeps its plan."""
        size = self._request.policy.target_size
        work = self._start(self._mapped, size.in_bytes(self._mapped, self._request.target) if size else 0)
        from apr.calibration.sensitivity import measure_sensitivities
        from apr.planning.losses import read_sensitivities, sensitivities_as_bytes

        earlier = work.find(self._sensitivities_label)
        if earlier and (found := read_sensitivities(earlier.read(), self._measured)) is not None:
            return found
        found = measure_sensitivities(self._model.load(), self._measured)
        work.save(self._sensitivities_label, sensitivities_as_bytes(found, self._measured))
        return found

    def encode(self, plain: Sequence[Source], imatrix: Sink | None = None) -> list[Source]:
        """Give plainly encoded models calibrated blocks, and write the importance matrix to `imatrix`."""
        work = self._start(plain[0] if plain else self._mapped, sum(map(_quantized_size, plain)))
        from apr.calibration.encoder import CalibratedEncoder, calibrate
        from apr.calibration.imatrix import write_importance

        model = self._model if self._request.hardware.client else self._model.load()
        encoders = [CalibratedEncoder(model, each.tensors, work) for each in plain]
        rounded = (label for each in encoders for label in each.labels.values())
        sampled = model.text.sampler.labels if model.text.sampler else ()
        work.keep_only([self._sensitivities_label, *sampled, *rounded])
        importance = calibrate(model, encoders, imatrix=imatrix is not None)
        if imatrix:
            write_importance(importance, model.runner.name, model.sequences, imatrix, self._request.job)
        return list(map(self._with_blocks, plain, encoders))

    def samples_file(self) -> bytes:
        """Return the text that the model wrote for `encode`, as JSON Lines, or nothing if it wrote none."""
        from apr.texts.sample_file import samples_as_bytes

        model = self._model
        return samples_as_bytes(model.sequences.samples, model.runner.tokenizer, model.digest)

    def rehearse(self, plain: Source) -> Source:
        """Make the checks of `encode` for a dry run, and return the model with its labels."""
        request = self._request
        assert request.policy.calibration
        self._check(plain, _quantized_size(plain))
        if request.policy.target_size:
            plain = plain.noting("calibration will choose other types, for the same size")
        return label_calibration(plain, request.target.naming, request.policy.calibration.tokens)

    def estimate(self, encoded: Source) -> Estimate:
        """Time this machine, and return what calibrating to these types would take."""
        from apr.calibration.timing import measure_rates
        from apr.runner.threads import torch_threads

        memory, types = self._memory, self._model.rounded_types(encoded.tensors)
        seconds = time.perf_counter() - self._created  # The real job also imports torch, opens and plans.
        with torch_threads(self._request.job):
            seconds += sum(self._cost.seconds(measure_rates(self._model, types)).values())
        return Estimate(seconds, memory, self._cost.spilled + _quantized_size(encoded))

    @cached_property
    def _model(self) -> "CalibrationModel":
        """The model and the text. Opening refuses a model that cannot run, and a text that is too short."""
        with needs_extra("torch", "calibration"):
            from apr.calibration.model import CalibrationModel

        request = self._request
        assert request.policy.calibration
        return CalibrationModel(
            self._source, self._mapped, request.policy.calibration, request.job, request.hardware
        )

    @property
    def _sensitivities_label(self) -> str:
        return f"sensitivities {self._model.effort.measured} {self._model.sequences.sha256}"

    @cached_property
    def _cost(self) -> "Cost":
        model = self._model
        from apr.calibration.cost import Cost

        return Cost(model, self._scope.files, measuring=bool(self._measured))

    @cached_property
    def _memory(self) -> int:
        return self._cost.memory + memory_in_use()

    def _check(self, model: Source, size: int) -> None:
        """Raise now if the destination is bad, or if this machine lacks room. The files have this `size`."""
        import tempfile

        request = self._request
        request.check_destination(model)
        if request.hardware.client:
            return
        is_on_cpu = self._model.local_device.torch.type == "cpu"
        if is_on_cpu and _SURE_SHARE * self._memory > (limit := memory_limit()):
            sizes = f"{format_size(self._memory)}, and this machine has {format_size(limit)}"
            raise MemoryError(f"calibrating needs about {sizes}; use a larger machine, or --imatrix")
        needs = [(tempfile.gettempdir(), int(_SURE_SHARE * self._cost.spilled))]
        if isinstance(request.output, ModelOutput):
            needs.append((os.path.dirname(request.output.path), size))
        check_space(needs, "calibrating", "make room, set TMPDIR, or lower --effort")

    def _start(self, model: Source, size: int) -> WorkFolder:
        if self._work is None:
            self._check(model, size)
            from apr.calibration.cost import Rates
            from apr.runner.threads import torch_threads

            request = self._request
            self.enter_context(torch_threads(request.job))
            key = None if request.target.options.protection.encrypts else self._model.digest
            self._work = WorkFolder(self._work_path(), key)
            self.push(self._close_work)
            request.job.steps.expect(self._cost.seconds(Rates(), self._scope.evaluated_tokens))
            self._write_text(self._work)
        return self._work

    def _write_text(self, work: WorkFolder) -> None:
        from apr.texts.sample_file import read_samples

        model, earlier = self._model, self._scope.earlier_samples
        if (sampler := model.text.sampler) is None:
            return
        if not (samples := read_samples(earlier, model.digest) if earlier else []):
            if not model.hardware.client:
                model.load()
            samples = sampler.write(model.hardware, model.steps.counter(Activity.SAMPLING), work)
        model.sequences = model.text.sequences(samples)

    def _work_path(self) -> str:
        import tempfile

        if self._scope.work_path:
            return self._scope.work_path
        if isinstance(self._request.output, ModelOutput):
            return os.path.abspath(self._request.output.name) + CALIBRATION_SUFFIX
        return self.enter_context(tempfile.TemporaryDirectory(prefix="apr-"))

    def _close_work(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._work
        # Resuming would only meet a QuantizationError again.
        self._work.close(keep=error is not None and not isinstance(error, QuantizationError))

    def _with_blocks(self, plain: Source, encoder: "CalibratedEncoder") -> Source:
        tensors = {name: encoder.result(name) for name in plain.tensors}
        text, device_note = self._model.sequences, self._model.runner.device_note
        notes = *_notes(text, encoder), *self._model.text.notes, *filter(None, [device_note])
        encoded = replace(plain, tensors=tensors).noting(*notes)
        return label_calibration(encoded, self._request.target.naming, text.tokens.size, text.sha256)


def _quantized_size(model: Source) -> int:
    tensors = (tensor for tensor in model.tensors.values() if not tensor.alias and tensor.dtype in DTYPES)
    return sum(tensor.data.size for tensor in tensors if DTYPES[tensor.dtype].quantized)


def _notes(text: "Sequences", encoder: "CalibratedEncoder") -> Iterator[str]:
    note = f"calibrated on {text.tokens.size:,} tokens"
    if written := sum(len(sample.tokens) for sample in text.samples):
        note += " that the model wrote" if written == text.tokens.size else f", of which it wrote {written:,}"
    resumed = encoder.resumed_layers
    yield f"{note}; an earlier run had finished {resumed} of the layers" if resumed else note
    if idle := encoder.idle_matrices:
        yield f"no token reached {idle:,} of the matrices or experts, so they were rounded plainly"
    if unreached := encoder.unreached():
        yield f"rounded plainly, since calibration does not reach them: {some_of(unreached)}"
